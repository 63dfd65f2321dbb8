"""How a number depends on the free sizes, found from its values at a few large ones.

Each form has fewer unknowns than there are samples, so the other samples confirm it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from torch_kband.kernel.sized import holding, size_name
from torch_kband.kernel.sizes import evaluate_size
from torch_kband.region.family import Family, Sizes

Values = Mapping[Sizes, int]
Probe = Callable[[Sizes], int | None]  # the number at other sizes, if it can be told

_MOST_FACTORS = 4
_LONGEST_PERIOD = 4096
_MOST_GUESSES = 6
_SMALL_FACTORS = (1, -1, 2, -2)
# Triton's text for a float64 `x`.
_CURVES: dict[str, Callable[[float], float]] = {
    "{x}": lambda x: x,
    "1.0 / {x}": lambda x: 1 / x,
    "tl.sqrt({x})": math.sqrt,
    "1.0 / tl.sqrt({x})": lambda x: x**-0.5,
    "tl.log({x})": math.log,
    "1.0 / tl.log({x})": lambda x: 1 / math.log(x),
    "{x} * {x}": lambda x: x * x,
    "1.0 / ({x} * {x})": lambda x: x**-2,
}


@dataclass(frozen=True)
class Curve:
    """`factor * shape(size)`"""

    factor: float
    shape: str
    size: str


class Fitter:
    def __init__(self, family: Family) -> None:
        self._family, self._places = family, [(size.input, size.dim) for size in family.free]
        self.names = [size_name(place) for place in self._places]

    def value(self, text: str, sizes: Sizes) -> int:
        return evaluate_size(text, holding(self._places, sizes))

    def on_curve(self, curve: Curve, sizes: Sizes) -> float:
        return curve.factor * _CURVES[curve.shape](self.value(curve.size, sizes))

    def integer(self, values: Values, probe: Probe, factors: Sequence[str] = ()) -> str | None:
        """A size expression. It may be a product with free sizes or with `factors`."""
        return self._product(values, probe, list(dict.fromkeys([*self.names, *factors])), _MOST_FACTORS)

    def real(self, values: Mapping[Sizes, float]) -> Curve | None:
        sizes = [_plus(name, offset) for offset in (0, -1, 1, -2, 2) for name in self.names]
        sizes += [f"{a} {sign} {b}" for a, b in combinations(self.names, 2) for sign in "*+"]
        for tolerance in (2e-8, 2.5e-7):  # as printed, and as rounded to float32
            for size in sizes:
                if min(self.value(size, at) for at in values) < 2:
                    continue
                for shape, function in _CURVES.items():
                    factors = [value / function(self.value(size, at)) for at, value in values.items()]
                    factor = sum(factors) / len(factors)
                    if max(factors) - min(factors) <= tolerance * abs(factor):
                        rounded = float(f"{factor:.4g}")  # so that a size times a round number is exact
                        return Curve(
                            rounded if math.isclose(rounded, factor, rel_tol=tolerance) else factor, shape, size
                        )
        return None

    def _product(self, values: Values, probe: Probe, factors: Sequence[str], depth: int) -> str | None:
        if len(set(values.values())) == 1:
            return str(next(iter(values.values())))
        if found := self._sum(values, lambda rest, term, n: self._line(rest, n)):
            return found
        for factor in factors if depth else ():
            divisors = {at: self.value(factor, at) for at in values}
            if len(set(divisors.values())) > 1 and all(x and values[at] % x == 0 for at, x in divisors.items()):

                def share(at: Sizes, factor: str = factor) -> int | None:
                    return None if (whole := probe(at)) is None else whole // self.value(factor, at)

                if rest := self._product(
                    {at: values[at] // x for at, x in divisors.items()}, share, factors, depth - 1
                ):
                    return f"({factor}) * ({rest})"

        def stairs(rest: Values, term: str, number: int) -> str | None:
            return self._stairs(rest, lambda at: None if (x := probe(at)) is None else x - self.value(term, at), number)

        return self._sum(values, stairs)

    def _sum(self, values: Values, fit: Callable[[Values, str, int], str | None]) -> str | None:
        """What `fit` finds along one size, perhaps after a small multiple of any size has been taken away."""
        for term in ["0", *(_times(factor, name) for factor in _SMALL_FACTORS for name in self.names)]:
            rest = {at: value - self.value(term, at) for at, value in values.items()}
            for number in range(len(self.names)):
                if len({at[number] for at in rest}) >= 3 and (found := fit(rest, term, number)):
                    return found if term == "0" else f"{found} + {term}".replace("+ -", "- ")
        return None

    def _line(self, values: Values, number: int) -> str | None:
        low, *_, high = sorted(values, key=lambda at: at[number])
        slope = (values[high] - values[low]) // (high[number] - low[number])
        offset, *others = {value - slope * at[number] for at, value in values.items()}
        return None if others or not slope else _plus(_times(slope, self.names[number]), offset)

    def _stairs(self, values: Values, probe: Probe, number: int) -> str | None:
        """`height * ((size + shift) // period) + offset`. Only the sizes on both sides of a step can tell the shift."""
        known, top, guesses = dict(values), max(values, key=lambda at: at[number]), 0
        for height, period, shift in self._possible_stairs(values, number):

            def offsets(height: int = height, period: int = period, shift: int = shift) -> set[int]:
                return {value - height * ((at[number] + shift) // period) for at, value in known.items()}

            if len(offsets()) > 1:
                continue
            if (guesses := guesses + 1) > _MOST_GUESSES:
                return None
            for side in self.around_step(top, number, period, shift):
                for at in side:
                    if (value := probe(at)) is not None:
                        known[at] = value
                        break
            if len(offsets()) == 1:
                return _plus(_times(height, f"(({_plus(self.names[number], shift)}) // {period})"), *offsets())
        return None

    def around_step(self, top: Sizes, number: int, period: int, shift: int) -> list[list[Sizes]]:
        """The sizes on each side of a step below `top`."""
        by = self._family.multiples[number]
        step = top[number] // (period * by) * (period * by)
        step -= (step + shift) % period
        after = -(-step // by) * by
        # A size that tiles divide may have another kernel, which tells nothing. Its neighbour then stands in.
        sides = ((after, after + by), (after - by, after - 2 * by))
        return [[(*top[:number], size, *top[number + 1 :]) for size in side] for side in sides]

    def _possible_stairs(self, values: Values, number: int) -> Iterator[tuple[int, int, int]]:
        """Rounding up or down comes first."""
        low, *_, high = sorted(values, key=lambda at: at[number])
        rise, run = values[high] - values[low], high[number] - low[number]
        common = math.gcd(*(value - values[low] for value in values.values()))
        for height in (common // part for part in range(1, 17) if rise and common % part == 0):
            steps = abs(rise) // height
            periods = range(max(run // (steps + 1), 2), min(run // max(steps - 1, 1) + 1, _LONGEST_PERIOD) + 1)
            for period in sorted(periods, key=lambda period: -(period & -period))[:8]:
                for shift in sorted(range(period), key=lambda shift: min(shift + 0.5, period - 1 - shift)):
                    yield (height if rise > 0 else -height), period, shift


def _times(factor: int, text: str) -> str:
    return text if factor == 1 else f"-{text}" if factor == -1 else f"{factor} * {text}"


def _plus(text: str, offset: int) -> str:
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text
