"""The products that differentiate a product. A tile goes to the tensor cores as it was loaded wherever it can."""

from torch_kband.tile.adjoint import rounded_product
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Axis, Value


def product(tiles: Builder, cotangent: Value, operand: Value, axis: Axis, dot: Value) -> Value:
    sides = [_as_loaded(tiles, side, axis) or (side, None) for side in (cotangent, operand)]
    result = rounded_product(tiles, sides[0][0], tiles.cast(sides[1][0], operand.dtype), axis, dot)
    for _, scale in sides:
        result = tiles("mul", result, scale) if scale else result
    return result


def _as_loaded(tiles: Builder, tile: Value, axis: Axis) -> tuple[Value, Value | None] | None:
    """The tile as a load, and perhaps a factor that does not vary along the axis."""
    args = [arg.args[0] if arg.op == "expand" else arg for arg in tile.args]
    if tile.op == "mul":
        args.sort(key=lambda arg: -len(arg.axes))
    match tile.op, args:
        case "load", _:
            return tile, None
        case "cast", [inner]:
            return _as_loaded(tiles, inner, axis)
        case "mul" | "div", [inner, factor] if axis not in factor.axes and inner.axes == tile.axes:
            if found := _as_loaded(tiles, inner, axis):
                return found[0], tiles(tile.op, found[1] or 1.0, factor)
        case "where", [mask, inner, fill] if (fill.op, fill.detail) == ("constant", 0.0) and inner.axes == tile.axes:
            found = _as_loaded(tiles, inner, axis)
            if found and len(found[0].args) == 2 and set(_conditions(mask)) <= set(_conditions(found[0].args[1])):
                load, scale = found  # its own mask has zeroed it, but the factor may be anything there
                across = (condition for condition in _conditions(mask) if axis not in condition.axes)
                return load, scale and tiles.masked(tiles.all_of(*across), scale, 0.0)
    return None


def _conditions(mask: Value) -> list[Value]:
    return [x for part in mask.args for x in _conditions(part)] if mask.op in ("and", "expand") else [mask]
