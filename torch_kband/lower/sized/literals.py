"""Kernels that differ only in their numbers, as one kernel in which those numbers are size expressions."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.sized.fitting import Curve, Fitter
from torch_kband.region.family import Sizes
from torch_kband.tile.printer import NUMBER

_COMMENT = re.compile(r"^ *#.*$", re.MULTILINE)
_NUMBER_OUTSIDE_COMMENTS = re.compile(f"{_COMMENT.pattern}|({NUMBER.pattern})", re.MULTILINE)
_CLOSE = 1e-6  # for floats

Rule = str | Curve | None  # None for a number that stays


@dataclass(frozen=True)
class Numbered:
    """A kernel with its numbers taken out: those of the source, then those of the plan."""

    kernel: Kernel
    skeleton: Kernel
    numbers: tuple[int | float, ...]

    @staticmethod
    def of(kernel: Kernel) -> "Numbered":
        numbers: list[int | float] = []

        def take(text: str) -> str:
            numbers.append(int(text) if text.isdigit() else float(text))
            return "0" if text.isdigit() else "0.0"

        skeleton = with_numbers(kernel, take, take)
        return Numbered(kernel, replace(skeleton, source=_COMMENT.sub("", skeleton.source)), tuple(numbers))


def with_numbers(kernel: Kernel, in_source: Callable[[str], str], in_plan: Callable[[str], str]) -> Kernel:
    def changed(texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(NUMBER.sub(lambda match: in_plan(match[0]), text) for text in texts)

    source = _NUMBER_OUTSIDE_COMMENTS.sub(lambda match: in_source(match[1]) if match[1] else match[0], kernel.source)
    launches = tuple(replace(x, grid=changed(x.grid), arguments=changed(x.arguments)) for x in kernel.launches)
    return Kernel(source, launches, tuple(replace(x, shape=changed(x.shape)) for x in kernel.buffers))


class Pattern:
    """Raises `Unsupported` if the samples' kernels differ in more than numbers, or one of those follows no rule."""

    def __init__(self, fitter: Fitter, derived: Callable[[Sizes], Numbered | None], samples: Sequence[Sizes]) -> None:
        self._fitter, self._derived = fitter, derived
        if (first := derived(samples[0])) is None:
            raise Unsupported(f"this schedule gives no kernel at the sizes {samples[0]}")
        self._first = first
        found = {sizes: numbers for sizes in samples if (numbers := self._numbers(sizes)) is not None}
        if not found.keys() >= set(samples[:-1]):  # at an even size, more may be proved
            raise Unsupported("the kernel's structure changes with the sizes")
        rules: dict[tuple[float, ...], Rule] = {}
        columns = list(zip(*found.values()))
        for position, column in enumerate(columns):
            if (key := (type(column[0]) is int, *column)) not in rules:
                rules[key] = self._rule(position, dict(zip(found, column)))
        self._rules = [rules[(type(column[0]) is int, *column)] for column in columns]

    def holds(self, sizes: Sizes) -> bool:
        """Whether deriving at these sizes gives this very kernel."""
        numbers = self._numbers(sizes)
        return numbers is not None and all(
            abs(number - self._fitter.on_curve(rule, sizes)) <= _CLOSE * abs(number)
            if isinstance(rule, Curve)
            else number == (first if rule is None else self._fitter.value(rule, sizes))
            for number, first, rule in zip(numbers, self._first.numbers, self._rules)
        )

    def kernel(self, name_of: Callable[[str | Curve], str]) -> Kernel:
        """`name_of` says what stands for a rule in the source."""
        rules: Iterator[Rule] = iter(self._rules)
        return with_numbers(
            self._first.kernel,
            lambda text: text if (rule := next(rules)) is None else name_of(rule),
            lambda text: text if (rule := next(rules)) is None else f"({rule})",
        )

    def _numbers(self, sizes: Sizes) -> tuple[int | float, ...] | None:
        other = self._derived(sizes)
        return other.numbers if other and other.skeleton == self._first.skeleton else None

    def _rule(self, position: int, values: dict[Sizes, float]) -> Rule:
        if len(set(values.values())) == 1:
            return None

        def probe(sizes: Sizes) -> int | None:
            return int(numbers[position]) if (numbers := self._numbers(sizes)) else None

        whole = {sizes: value for sizes, value in values.items() if isinstance(value, int)}
        rule = self._fitter.integer(whole, probe) if whole else self._fitter.real(values)
        if rule is None:
            raise Unsupported(f"no rule was found for a number of the kernel that follows the sizes: {values}")
        return rule
