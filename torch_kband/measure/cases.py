"""The cases of one task: which draws at which lengths, each with its reference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from torch_kband.measure.catalogue import Draw
from torch_kband.measure.choices import depends_on_ties
from torch_kband.measure.defined import Ties
from torch_kband.measure.draws import HARD, Drawer
from torch_kband.measure.footprint import PEAK_MARGIN, available_bytes, peak_bytes
from torch_kband.measure.loop_draws import drawer_for
from torch_kband.measure.opened import opened
from torch_kband.measure.pieces import pieces_of
from torch_kband.measure.protocol import GateError, Task
from torch_kband.measure.reference import sampled_reference, whole_reference
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.region.graph import Region

_COMPARING_BYTES = 64  # of float64 temporaries, for each element of an output
_KEPT_SHARE = 0.1  # of the memory may hold references that only a verdict needs


class Judged(Protocol):
    @property
    def informative(self) -> bool: ...

    def check(self, output: torch.Tensor) -> float: ...


@dataclass(frozen=True)
class Case:
    name: str
    region: Region
    inputs: list[torch.Tensor]
    reference: Mapping[int, Judged]
    others: tuple[Callable[[], Mapping[int, Judged]], ...] = ()  # as right, with ties in another order
    # Where a check may find the draw `Unusable`: a calmer version of it, if there is one.
    instead: Callable[[], "Case | None"] | None = None

    @property
    def informative(self) -> bool:
        """Whether writing zeros would fail."""
        return not self.reference or any(expected.informative for expected in self.reference.values())

    def check(self, outputs: Sequence[torch.Tensor]) -> float:
        """The worst relative RMS error of the outputs, or a `Fault`."""
        try:
            return _check(self.reference, outputs)
        except Fault:
            for other in self.others:
                with suppress(Fault, Unusable):
                    return _check(other(), outputs)
            raise


def _check(reference: Mapping[int, Judged], outputs: Sequence[torch.Tensor]) -> float:
    errors = []
    for number, expected in reference.items():
        try:
            errors.append(expected.check(outputs[number]))
        except Fault as fault:
            raise Fault(f"out{number} {fault}") from None
    return max(errors, default=0.0)


def tie_orders(region: Region) -> list[Ties]:
    return list(Ties) if depends_on_ties(opened(region).region) else [Ties.AS_TORCH]


@contextmanager
def unusable_if_eager_raises() -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error):
            raise
        raise Unusable(f"eager raises {type(error).__name__}: {error}") from None


class Cases:
    """Builds each case when it is first asked for."""

    def __init__(self, task: Task, memory_limit: int | None) -> None:
        self._device, self._memory_limit = task.device, memory_limit
        real = None if task.real_inputs is None else [x.to(task.device) for x in task.real_inputs]
        self._full, *self._others = (drawer_for(x, real, task.device) for x in (task.region, *task.other_lengths))
        self._built: dict[tuple[Drawer, Draw], Case | str] = {}  # a case, or why its draw was dropped
        self._too_large = {drawer for drawer in (self._full, *self._others) if not self._fits(drawer.region)}
        self._room = _KEPT_SHARE * available_bytes(task.device)

    def forget(self) -> None:
        self._built.clear()

    def quick(self) -> list[Case]:
        """One or two cases at full length. The first is the one to time."""
        first = self._first_informative(self._full, keep=True)
        if first is None:
            reasons = {built if isinstance(built, str) else "the truth is all zeros" for built in self._built.values()}
            raise GateError(f"no draw of inputs can verify a kernel: {'; '.join(sorted(reasons))}")
        second = [self._case(self._full, draw, keep=True) for draw in self._full.variations()[:1]]
        return [first, *(case for case in second if case is not None and case is not first)]

    def every(self) -> Iterator[Case]:
        quick = self.quick()
        yield from quick
        # Real inputs can be so mild that a wrong scale inside a softmax would not show.
        draws = [Draw.REAL, Draw.SYNTHETIC] if self._full.real is not None else []
        yield from self._new(self._full, draws + self._full.variations(), quick)
        others = [drawer for drawer in self._others if drawer not in self._too_large]
        longest = max(others, key=_input_bytes, default=None)
        for drawer in others:
            first = self._first_informative(drawer, keep=False)
            if first is not None:
                yield first
                if drawer is longest:
                    yield from self._new(drawer, drawer.variations(), [first])

    def prepare(self) -> None:
        """Builds the cases of a verdict ahead of it, as far as there is room to keep them."""
        for case in self.every():
            if all(case is not kept for kept in self._built.values()):
                return

    def hard(self) -> Iterator[Case]:
        """At the greatest length whose whole truth fits, since only eager can tell which of these draws are fair."""
        drawer = self._for_every_draw()
        if drawer.real is None and self.quick()[0].name == Draw.POSITIVE.value:
            # Nothing else tells the hard draws to keep their sign.
            drawer = Drawer(drawer.region, drawer.draw(Draw.POSITIVE), self._device)
        yield from self._new(drawer, drawer.hard_draws(), [])

    def _for_every_draw(self) -> Drawer:
        fitting = [drawer for drawer in (self._full, *self._others) if drawer not in self._too_large]
        if not fitting:
            raise GateError("the truth does not fit in memory at any length, and a written kernel needs all of it")
        return self._full if self._full in fitting else max(fitting, key=_input_bytes)

    def _new(self, drawer: Drawer, draws: list[Draw], seen: list[Case]) -> Iterator[Case]:
        for draw in draws:
            case = self._case(drawer, draw, keep=False)
            if case is not None and all(case.name != other.name for other in seen):
                yield case

    def _first_informative(self, drawer: Drawer, keep: bool) -> Case | None:
        fallbacks = [draw for draw in drawer.fallbacks() if draw not in HARD or drawer not in self._too_large]
        for draw in (Draw.FRESH, *drawer.variations()[:1], Draw.SYNTHETIC, *fallbacks, *drawer.variations()[1:]):
            case = self._case(drawer, draw, keep)
            if case is not None and case.informative:
                return case
        return None

    def _case(self, drawer: Drawer, draw: Draw, keep: bool) -> Case | None:
        built = self._built.get((drawer, draw))
        if built is None:
            try:
                built = self._build(drawer, draw)
            except Unusable as reason:
                built = str(reason)
            size = _input_bytes(drawer) + 12 * _output_elements(self._checked(drawer.region))
            if keep or isinstance(built, str) or size < self._room:
                self._built[drawer, draw] = built
                self._room -= 0 if isinstance(built, str) else size
        return None if isinstance(built, str) else built

    def _build(self, drawer: Drawer, draw: Draw) -> Case:
        return self._judged(drawer, draw, drawer.draw(draw), draw.value)

    def _judged(self, drawer: Drawer, draw: Draw, inputs: list[torch.Tensor], name: str) -> Case:
        region, real, name = drawer.region, draw is Draw.REAL, self._with_shapes(name, drawer)
        if drawer not in self._too_large:
            first, *others = (
                partial(whole_reference, region, inputs, drawer.roles, real, draw in HARD, ties)
                for ties in tie_orders(region)
            )
            with suppress(torch.OutOfMemoryError), unusable_if_eager_raises():
                return Case(name, region, inputs, first(), tuple(others))
            self._too_large.add(drawer)
        if draw in HARD or region.loops:
            raise GateError(f"the truth for {name} does not fit in memory")
        try:
            return Case(name, region, inputs, sampled_reference(region, inputs, drawer.roles, real))
        except Unusable:
            raise
        except Exception as error:
            raise GateError(f"the truth does not fit in memory, and rows of it cannot be sampled: {error}") from error

    def _with_shapes(self, name: str, drawer: Drawer) -> str:
        shapes = ", ".join(str(list(spec.shape)) for spec in drawer.region.inputs)
        return name if drawer.region is self._full.region else f"{name} of shapes {shapes}"

    def _checked(self, region: Region) -> Region:
        """What a kernel computes of the inputs that are drawn for this region."""
        return region

    def _bytes_for_truth(self, region: Region) -> float:
        limit = available_bytes(self._device) if self._memory_limit is None else self._memory_limit
        return (limit - _COMPARING_BYTES * _output_elements(self._checked(region))) / PEAK_MARGIN

    def _fits(self, region: Region) -> bool:
        room = self._bytes_for_truth(region)
        if peak_bytes(region, torch.float64) <= room:
            return True
        pieces = pieces_of(region, self._device) if region.loops else None
        return pieces is not None and pieces.peak_bytes(torch.float64) <= room


def _input_bytes(drawer: Drawer) -> int:
    return sum(spec.stored_bytes for spec in drawer.region.inputs)


def _output_elements(region: Region) -> int:
    return sum(torch.Size(spec.shape).numel() for spec in region.output_specs)
