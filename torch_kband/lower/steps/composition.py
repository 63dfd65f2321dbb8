"""Steps of the form h = a * h + b, found by algebra. Two of them in turn are again one, so they can be scanned.

The sum may also be a maximum, a minimum or a log-add-exp, and the product is then a sum. A running product is
the case without gates, with a product for the sum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from torch_kband.formula import build
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Load, Op
from torch_kband.formula.recurrence import Carry, Recurrence, latest_extreme
from torch_kband.lower import elementary
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Value

MOST_COUPLED = 2
_NEUTRAL = {"sum": 0.0, "product": 1.0, "maximum": -math.inf, "minimum": math.inf, "logaddexp": -math.inf}
_NOT_AFFINE = "the step is not affine in each entry of its state"


@dataclass(frozen=True)
class Composable:
    """The step of carries that read one another. As an element of a scan it is (*offsets, *gates, *resets)."""

    carries: tuple[Carry, ...]
    plus: str
    offsets: tuple[Expr, ...]
    gates: tuple[Expr, ...]  # a matrix, row by row; none if the state is passed on as it is
    resets: tuple[Expr, ...]  # 1 where a choice drops the state, which clears a NaN as a gate of 0 would not; or none

    @property
    def element(self) -> tuple[Expr, ...]:
        return (*self.offsets, *self.gates, *self.resets)

    @property
    def identity(self) -> list[float]:
        count, one = len(self.carries), float(self.plus == "sum")
        gates = [one * (number % (count + 1) == 0) for number in range(len(self.gates))]
        return [_NEUTRAL[self.plus]] * count + gates + [0.0] * len(self.resets)

    @property
    def name(self) -> str:
        marks = ("gated" * bool(self.gates), self.plus, "pairs" * (len(self.carries) > 1), "reset" * bool(self.resets))
        return "_".join(filter(None, ("compose", *marks, "growing" * self.may_overflow)))

    @property
    def may_overflow(self) -> bool:
        """Gates above 1 may overflow together while the state stays 0, and inf * 0 is NaN."""
        return self.plus == "sum" and (len(self.gates) > 1 or not all(map(_at_most_one, self.gates)))

    def applied(self, tiles: Builder, state: Sequence[Value], element: Sequence[Value]) -> list[Value]:
        """The state after the step."""
        count, results = len(self.carries), []
        for row, offset in enumerate(element[:count]):
            gates = element[count * (row + 1) : count * (row + 2)]
            passed = self._product(tiles, gates, state) if self.gates else state[row]
            value = self._sum(tiles, passed, offset)
            results.append(tiles("where", tiles("lt", 0.0, element[-1]), offset, value) if self.resets else value)
        return results

    def composed(self, tiles: Builder, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        count = len(self.carries)
        results = self.applied(tiles, earlier[:count], later)
        for row, column in (divmod(number, count) for number in range(len(self.gates))):
            rows, columns = later[count * (row + 1) : count * (row + 2)], earlier[count + column :: count][:count]
            gate = self._product(tiles, rows, columns)
            results.append(tiles("saturated", gate) if self.may_overflow else gate)
        return results + [tiles("maximum", earlier[-1], later[-1]) for _ in self.resets]

    def _product(self, tiles: Builder, row: Sequence[Value], column: Sequence[Value]) -> Value:
        terms = (tiles("mul" if self.plus == "sum" else "add", left, right) for left, right in zip(row, column))
        return reduce(lambda left, right: self._sum(tiles, left, right), terms)

    def _sum(self, tiles: Builder, left: Value, right: Value) -> Value:
        if self.plus != "logaddexp":
            return tiles({"sum": "add", "product": "mul"}.get(self.plus, f"{self.plus}_or_nan"), left, right)
        larger = tiles("maximum_or_nan", left, right)
        corner = tiles("log1p", elementary.exp(tiles, tiles("abs", tiles("sub", left, right)), -1))
        return tiles("where", tiles("eq", tiles("abs", larger), math.inf), larger, tiles("add", larger, corner))


def _at_most_one(gate: Expr) -> bool:
    """In size, whatever the data."""
    match gate:
        case Const(value):
            return bool(abs(value) <= 1)
        case Op("sigmoid" | "tanh") | Op("sub", (Const(1.0), Op("sigmoid"))):
            return True
        case Op("exp", (Op("mul", (Const(factor), Op("sigmoid" | "exp" | "abs"))),)):
            return bool(factor < 0)
        case Op("mul" | "where", args):
            return all(map(_at_most_one, args[-2:]))
    return False


def levels(form: Recurrence) -> list[list[Composable]]:
    """Steps that read only their own carries and those of earlier levels. Raises `Unsupported`."""
    reads = {x: set(filter(None, map(form.carry_of, x.update.loads()))) for x in form.carries}
    found, done = [], set[Carry]()
    while pending := [carry for carry in form.carries if carry not in done]:
        circles = (tuple(x for x in pending if x is carry or x in reads[carry]) for carry in pending)
        closed = [x for x in dict.fromkeys(circles) if all(reads[carry] - done <= set(x) for carry in x)]
        ready = [x for x in closed if not any(set(other) < set(x) for other in closed)]
        if not ready or any(len(circle) > MOST_COUPLED for circle in ready):
            raise Unsupported(f"more than {MOST_COUPLED} carried values read one another")
        found.append([_composable(form, circle) for circle in ready])
        done.update(carry for circle in ready for carry in circle)
    return found


def _composable(form: Recurrence, carries: tuple[Carry, ...]) -> Composable:
    if any(carry.before.kind != "float" or carry.before.free != carries[0].before.free for carry in carries):
        raise Unsupported(_NOT_AFFINE)
    own = Recurrence(form.time, carries, (), ())
    updates = [own.inlined(carry.update) for carry in carries]
    varies = cache(own.reads_state)

    def number(load: Load) -> int:
        carry = own.carry_of(load)
        if not carry or load.indices != carry.before.indices:
            raise Unsupported(_NOT_AFFINE)
        return carries.index(carry)

    linear = linear_in_carries(varies, number, len(carries))
    if len(carries) == 1 and varies(updates[0]) and (extreme := _extreme(updates[0])):
        plus, sides = extreme
        passed, offset = sides if varies(sides[0]) else sides[::-1]
        slope, gate = linear(passed)
        if varies(offset) or slope is not build.ONE:
            raise Unsupported(_NOT_AFFINE)
        return Composable(carries, plus, (offset,), () if gate is build.ZERO else (gate,), ())
    rows = [linear(update) for update in updates]
    gates = tuple(gate for row in rows for gate in row[:-1])
    dropped = build.all_of(map(_dropped(varies), updates))
    resets = () if dropped is build.FALSE else (build.cast(dropped, "float"),)
    if len(rows) == 1 and rows[0][-1] is build.ZERO and not resets and carries[0].initial is build.ONE:
        return Composable(carries, "product", gates, (), ())
    return Composable(carries, "sum", tuple(row[-1] for row in rows), () if gates == (build.ONE,) else gates, resets)


def _extreme(update: Expr) -> tuple[str, tuple[Expr, ...]] | None:
    match update:
        case Op("maximum" | "minimum" as name, sides):
            return name, sides
        case Op("where", (condition, Op("maximum", sides) as larger, otherwise)):
            corner = build.apply("log1p", build.exp(build.scale(-1, build.apply("abs", build.sub(*sides)))))
            infinite = build.apply("eq", build.apply("abs", larger), Const(math.inf))
            if condition is infinite and otherwise is build.add(larger, corner):
                return "logaddexp", sides
        case Op("where", (_, term, kept)):
            names = (name for name in ("maximum", "minimum") if update is latest_extreme(name, kept, term))
            return next(((name, (kept, term)) for name in names), None)
    return None


def linear_in_carries(
    varies: Callable[[Expr], bool], number: Callable[[Load], int], count: int
) -> Callable[[Expr], tuple[Expr, ...]]:
    """A function that gives the factor of each carry in an expression, and then the rest."""

    @cache
    def parts(expr: Expr) -> tuple[Expr, ...]:
        if not varies(expr):
            return (*[build.ZERO] * count, expr)
        match expr:
            case Load():
                return tuple(Const(float(position == number(expr))) for position in range(count + 1))
            case Op("add" | "sub" as name, (left, right)):
                return tuple(build.apply(name, *pair) for pair in zip(parts(left), parts(right)))
            case Op("mul", (factor, value)) if not varies(factor):
                return tuple(build.mul(factor, part) for part in parts(value))
            case Op("mul", (value, factor)) if not varies(factor):
                return tuple(build.mul(part, factor) for part in parts(value))
            case Op("div", (value, divisor)) if not varies(divisor):
                return tuple(part if part is build.ZERO else build.div(part, divisor) for part in parts(value))
            case Op("where" | "join", (condition, left, right)) if not varies(condition):
                return tuple(build.where(condition, *pair) for pair in zip(parts(left), parts(right)))
        raise Unsupported(_NOT_AFFINE)

    return parts


def _dropped(varies: Callable[[Expr], bool]) -> Callable[[Expr], Expr]:
    """A function that gives the condition under which an affine expression does not read the state."""

    @cache
    def condition(expr: Expr) -> Expr:
        if not varies(expr) or isinstance(expr, Load):
            return Const(not varies(expr))
        if isinstance(expr, Op) and expr.name in ("where", "join"):
            return build.where(expr.args[0], *map(condition, expr.args[1:]))
        return build.all_of(map(condition, expr.children))

    return condition
