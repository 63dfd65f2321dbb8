"""Derivatives of the tile operations that move entries along an axis of the state."""

from collections.abc import Sequence

from torch_kband.formula import integers
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Op
from torch_kband.lower.backward.steps.route import LARGEST_TILE
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Axis, Value


def reader_of(entry: Index, position: Expr, index: Index) -> Expr | None:
    """The one value of the index at which a shift, mirror or rotation reads the entry. None for other positions."""
    match position:
        case Op("mod", (inner, Const(size))) if size == index.extent == entry.extent:
            reader = reader_of(entry, inner, index)
            return reader and integers.mod(reader, size)
    coefficients, _ = integers.linear_parts(position)
    sign = coefficients.get(index, 0)
    if abs(sign) != 1 or any(index in part.free for part in coefficients if part is not index):
        return None
    return integers.affine([(entry, sign), (position, -sign), (index, 1)])


def scattered(tiles: Builder, cotangent: Value, readers: Axis, entries: Axis, positions: Value) -> Value:
    """For any positions: each entry is compared with all of them."""
    if cotangent.elements * entries.size > LARGEST_TILE:
        raise Unsupported("a step rearranges too large a state to undo that")
    return tiles.reduce("sum", tiles("where", tiles("eq", tiles.lanes(entries), positions), cotangent, 0.0), readers)


def through_products(tiles: Builder, cotangent: Value, running: Value) -> Value:
    """The cotangent of a running product's factors. Any of them may be 0, so nothing is divided."""
    [factors], (_, dim, reverse) = running.args, running.detail
    axis = running.axes[dim]
    lanes, last = tiles.lanes(axis), axis.size - 1
    previous, following = tiles("maximum", tiles("sub", lanes, 1), 0), tiles("minimum", tiles("add", lanes, 1), last)
    previous, following = (following, previous) if reverse else (previous, following)

    def from_the_end(value: Value) -> Value:
        return value if reverse else tiles.gather(value, axis, tiles("sub", last, lanes))

    def compose(tiles: Builder, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        return [tiles("add", tiles("mul", later[1], earlier[0]), later[0]), tiles("mul", later[1], earlier[1])]

    element = [from_the_end(cotangent), from_the_end(tiles.gather(factors, axis, following))]
    totals, _ = tiles.scan_by("compose_factors", "Two factors in turn, as one.", compose, element, axis)
    before = tiles("where", tiles("eq", lanes, previous), 1.0, tiles.gather(running, axis, previous))
    return tiles("mul", before, from_the_end(totals))
