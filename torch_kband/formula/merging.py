"""Several indices as one, so that [batch, time, width] times a weight is a single matrix product."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch_kband.formula import integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op
from torch_kband.formula.products import by_name, entries


def outermost_first(indices: Iterable[Index], expr: Expr) -> list[Index]:
    """By how far each moves through the largest tensor that the expression reads with it."""
    loads = sorted(expr.loads(), key=lambda load: -entries(load.free))

    def step(index: Index) -> int:
        for load in (load for load in loads if index in load.free):
            places = zip(load.indices, load.tensor.spec.strides)
            return sum(stride * abs(integers.linear_parts(at)[0].get(index, index in at.free)) for at, stride in places)
        return 0

    return sorted(by_name(indices), key=lambda index: -step(index))


def as_one(exprs: Sequence[Expr], indices: Sequence[Index], name: str) -> tuple[Index, list[Expr]]:
    """An index that runs over all of `indices`, which come outermost first, and the expressions over it."""
    *outers, inner = indices
    for number, outer in enumerate(reversed(outers)):
        both = Index(f"{name}~{number}", outer.extent * inner.extent)
        values = {outer: integers.floordiv(both, inner.extent), inner: integers.mod(both, inner.extent)}
        exprs, inner = [_undivided(rewrite.substitute(expr, values)) for expr in exprs], both
    whole = Index(name, inner.extent)
    return whole, [_undivided(rewrite.substitute(expr, {inner: whole})) for expr in exprs]


def divisions(positions: Sequence[Expr]) -> Iterator[tuple[int, int, Expr, int]]:
    """Where one position is a number's quotient and another its remainder: their places, the number, the divisor."""
    for second, position in enumerate(positions):
        match position:
            case Op("mod", (number, Const(divisor))) if (quotient := integers.floordiv(number, divisor)) in positions:
                yield positions.index(quotient), second, number, divisor


def _undivided(expr: Expr) -> Expr:
    """A tensor whose two dimensions are one in memory is read as that one."""

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        if not isinstance(node, Load):
            return None
        spec = node.tensor.spec
        for first, second, number, divisor in divisions(node.indices):
            if spec.strides[first] == spec.strides[second] * divisor and spec.shape[second] == divisor:
                shape, at = list(spec.shape), list(node.indices)
                shape[first], shape[second], at[first], at[second] = 1, shape[first] * divisor, Const(0), number
                view = replace(node.tensor, spec=replace(spec, shape=tuple(shape)))
                return visit(Load(view, tuple(at), node.precision))
        return None

    return rewrite.transform(expr, rule)
