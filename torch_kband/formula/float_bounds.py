"""The range of values that a floating-point expression can take, while everything that it loads is finite."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Op, Reduce

Range = tuple[float, float]
FINITE = (-build.FLOAT32_MAX, build.FLOAT32_MAX)
UNDERFLOW = -104.0  # exp of anything less is 0 in float32

_OVERFLOW = math.log(build.FLOAT32_MAX)
_MOST_CASES = 512
_RISING: dict[str, Callable[[float], float]] = {
    "exp": lambda x: 0.0 if x < UNDERFLOW else math.inf if x > _OVERFLOW else math.exp(x),
    "log": lambda x: -math.inf if x == 0 else math.log(x),
    "log1p": lambda x: -math.inf if x == -1 else math.log1p(x),
    "sigmoid": lambda x: float(x > 0) if abs(x) > 700 else 1 / (1 + math.exp(-x)),
    "sqrt": math.sqrt,
    "tanh": math.tanh,
    "erf": math.erf,
    "stop": lambda x: x,
}


class Unknown(Exception):
    """It may be NaN, or no rule bounds it."""


class FloatBounds:
    """Along one index. What does not vary with it is taken to be finite."""

    def __init__(self, along: Index, known: Mapping[Expr, Range] | None = None) -> None:
        self._along, self._known, self._cases = along, dict(known or {}), 0

    def of(self, expr: Expr) -> Range:
        return -self._ceiling(build.scale(-1, expr)), self._ceiling(expr)

    def _ceiling(self, expr: Expr) -> float:
        """Each choice is followed through the whole sum, so that x - max(x, 0) is seen to be at most 0."""
        self._cases += 1
        if self._cases > _MOST_CASES:
            raise Unknown
        factors: dict[Expr, float] = {}
        for factor, part in map(build.constant_factor, rewrite.terms(expr)):
            factors[part] = factors.get(part, 0.0) + factor
        for part, factor in factors.items():
            if factor and isinstance(part, Op) and (branches := _branches(part)):
                rest = rewrite.total(build.scale(n, other) for other, n in factors.items() if n and other is not part)
                ceilings = [self._ceiling(build.add(rest, build.scale(factor, branch))) for branch in branches]
                return min(ceilings) if part.name == ("minimum" if factor > 0 else "maximum") else max(ceilings)
        ranges = {part: self._of_part(part) for part in factors}  # a part that cancels may still be NaN
        return _number(sum(factor * ranges[part][factor > 0] for part, factor in factors.items() if factor))

    def _of_part(self, expr: Expr) -> Range:
        if expr not in self._known:
            with suppress(Unknown, ValueError):
                self._known[expr] = self._by_rule(expr)
        if expr not in self._known and self._along in expr.free:
            raise Unknown
        return self._known.get(expr, FINITE)

    def _by_rule(self, expr: Expr) -> Range:
        match expr:
            case Const(value):
                return value, value
            case Op("float", (value,)):
                return (0.0, 1.0) if value.kind == "bool" else FINITE
            case Op("abs", (value,)):
                return 0.0, max(map(abs, self.of(value)))
            case Op("mul", (left, right)):
                corners = [_number(a * b) for a in self.of(left) for b in self.of(right)]
                return min(corners), max(corners)
            case Op(name, (value,)) if name in _RISING:
                low, high = self.of(value)
                return _RISING[name](low), _RISING[name](high)
            case Op() if _branches(expr):
                return self.of(expr)
            case Op():
                raise Unknown
            case Reduce() if not all(map(math.isfinite, self.of(rewrite.opened(expr)[1]))):
                raise Unknown
        return FINITE


def _branches(choice: Op) -> tuple[Expr, ...]:
    match choice:
        case Op("maximum" | "minimum", parts):
            return parts
        case Op("where", (Op("lt", (Const() as least, value)), then, otherwise)) if then is value:  # as in softplus
            return build.apply("maximum", least, value), otherwise
        case Op("where" | "join", (condition, then, otherwise)):
            return rewrite.assuming(then, condition), otherwise
    return ()


def _number(value: float) -> float:
    if math.isnan(value):
        raise Unknown
    return value
