"""The kernels that can be derived for a whole family of regions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import permutations, product
from typing import Any

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.derive import derive_mixer
from torch_kband.lower.schedule import RegionSpace, Schedule, Work
from torch_kband.lower.sized.fitting import Fitter
from torch_kband.lower.sized.layouts import FamilyLayouts
from torch_kband.lower.sized.literals import Numbered, Pattern
from torch_kband.lower.sized.parameters import EVEN, Trials, with_run_time_sizes
from torch_kband.lower.sized.samples import CEILINGS, LOPSIDED, Corner, corner, samples, spread
from torch_kband.region.family import Family, Sizes, Unrecorded

_MOST_ORDERS = 6
_TILES = tuple(2**power for power in range(1, 13))


class SizedSpace:
    """A `Space` whose kernels take the free sizes at run time. Raises `Unsupported` if there are none.

    `tuned` gives the sizes whose schedules it offers, from which of the free sizes are lengths.
    """

    def __init__(self, family: Family, tuned: Callable[[Sequence[int]], Sizes]) -> None:
        self.family, self._fitter = family, Fitter(family)
        self._spaces: dict[Sizes, RegionSpace | Unsupported] = {}
        self._pattern = cache(self._find_pattern)
        self._kernels: dict[Schedule, Kernel] = {}
        self.lengths = self._find_lengths()
        self.tuned = tuned(self.lengths)
        self._own = self.at(self.tuned)
        refusals = []
        for ceiling in CEILINGS:
            try:
                self._prepare(ceiling)
                return
            except Unsupported as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def at(self, sizes: Sizes) -> RegionSpace:
        if sizes not in self._spaces:
            try:
                if (region := self.family.at(sizes)) is None:
                    raise Unsupported(f"it is not the same function at the sizes {sizes}")
                self._spaces[sizes] = derive_mixer(region)
            except Unsupported as refusal:
                self._spaces[sizes] = refusal
        if isinstance(space := self._spaces[sizes], Unsupported):
            raise space
        return space

    def starts(self) -> list[Schedule]:
        return self._own.starts()

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return self._own.choices(lowering)

    def work(self, schedule: Schedule) -> Work:
        return self._own.work(schedule)

    def build(self, schedule: Schedule) -> Kernel:
        if schedule not in self._kernels:
            self._kernels[schedule] = with_run_time_sizes(self._pattern(schedule), self._trials)
        return self._kernels[schedule]

    def corners(self, schedule: Schedule) -> list[Corner]:
        """The schedule's kernel serves the sizes from `least` up to any of these."""
        pattern, found = self._pattern(schedule), [corner(self._samples[0], self.lengths)]
        for sizes in self._further:
            if not any(x.covers(sizes) for x in found) and self.layouts.holds(sizes) and pattern.holds(sizes):
                found.append(corner(sizes, self.lengths))
        return found

    def probes(self) -> set[Sizes]:
        """The further sizes that building any schedule is likely to ask the family about: where tiles end."""
        found = set(self._samples + self._further)
        for number, tile in product(self.lengths, _TILES):
            top = max(self._samples, key=lambda sizes: sizes[number])
            for shift in (0, tile - 1):
                found.update(*self._fitter.around_step(top, number, tile, shift))
        return found

    def condition(self, corners: Sequence[Corner]) -> str:
        """As a size expression."""
        names = self._fitter.names
        facts = [f"{name} >= {least}" for name, least in zip(names, self.least)]
        facts += [f"{name} % {by} == 0" for name, by in zip(names, self.family.multiples) if by > 1]
        return " and ".join([*facts, f"({' or '.join(x.condition(names) for x in corners)})"])

    def _find_lengths(self) -> list[int]:
        """The free sizes that kernels walk along, the shortest in the traced call first."""

        def walked(sizes: Sizes) -> set[int]:
            space = self.at(sizes)
            return set(space.stretched(space.length))

        family, numbers = self.family, range(len(self.family.free))
        first, second, *_ = [*samples(family, (), CEILINGS[-2]), family.traced]
        if family.at(first) is None:
            first, second = family.traced, family.near([size - by for size, by in zip(family.traced, family.multiples)])
        before, found = walked(first), []
        for number in numbers:
            with suppress(Unsupported):
                if walked((*first[:number], second[number], *first[number + 1 :])) != before:
                    found.append(number)
        return sorted(found, key=lambda number: family.traced[number])

    def _prepare(self, ceiling: tuple[int, int]) -> None:
        family = self.family
        self._samples = samples(family, self.lengths, ceiling)
        self.at(top := self._samples[0])
        self.layouts = FamilyLayouts(family, self._samples)
        self.least = tuple(self.layouts.least(number, top) for number in range(len(top)))
        if not self.layouts.holds(self.tuned):
            raise Unsupported("its shapes follow the sizes in one way when those are large, and in another when small")
        orders = list(permutations(self.lengths))[:_MOST_ORDERS]
        further = [samples(family, order, sizes)[0] for order in orders for sizes in (ceiling, *LOPSIDED)]
        # The end of a stated range is a likely size, and no prime.
        further += [family.near([x.most if x.most and x.most < 2 * own else own for x, own in zip(family.free, top)])]
        self._further = [sizes for sizes in dict.fromkeys(further) if sizes != top]
        self._trials = self._find_trials()
        self._pattern.cache_clear()
        refusals = []
        for schedule in self.starts():
            try:
                self.build(schedule)
                return
            except Unsupported as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _find_trials(self) -> Trials:
        def layouts(unit: int) -> list[Any]:
            return [*map(self.layouts.at, spread(self.family, self.least, self.lengths, unit))]

        ends = map(self.layouts.at, (self._samples[0], *self._further))
        names = [self._fitter.names[number] for number in sorted(self.lengths)]
        return Trials(names, [*ends, *layouts(1)], {unit: layouts(unit) for unit in (16, 32, 64, EVEN)})

    def _find_pattern(self, schedule: Schedule) -> Pattern:
        try:
            return Pattern(self._fitter, cache(partial(self._derived, schedule)), self._samples)
        except Unrecorded as gap:  # a rule would go unconfirmed
            raise Unsupported(str(gap)) from None

    def _derived(self, schedule: Schedule, sizes: Sizes) -> Numbered | None:
        try:
            return Numbered.of(self.at(sizes).build_alike(schedule, self._own.inner_schedules(schedule)))
        except Unsupported:
            return None
