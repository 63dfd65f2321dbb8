"""The products that differentiate a product. A tile goes to the tensor cores as it was loaded wherever it can."""

from torch_kband.lower.frame import CHANNEL
from torch_kband.tile.adjoint import Adjoint
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Axis, Value


class ChunkAdjoint(Adjoint):
    def _product(self, cotangent: Value, operand: Value, axis: Axis, dot: Value) -> Value:
        tiles, moved = self.tiles, with_narrower_scaled(self.tiles, cotangent, operand, axis)
        sides = [_as_loaded(tiles, side, axis) or (side, None) for side in moved]
        result = super()._product(sides[0][0], tiles.cast(sides[1][0], operand.dtype), axis, dot)
        for _, scale in sides:
            result = tiles("mul", result, scale) if scale else result
        return result

    def _total(self, cotangent: Value, axis: Axis) -> Value:
        """With fewer features than channels, sum(g * (q @ state)) is sum(q * (g @ state.T)), whose product q needs."""
        tiles, factors = self.tiles, cotangent.args if cotangent.op == "mul" and axis.rank == CHANNEL else ()
        for dot, other in zip(factors, factors[::-1]):
            if dot.op == "dot" and len(dot.args) == 2 and other.axes == dot.axes and axis == dot.axes[1]:
                left, right = (arg.args[0] if arg.op == "transpose" else arg for arg in dot.args)
                features = dot.args[0].axes[1]
                if features.size < axis.size and _as_loaded(tiles, other, axis):
                    terms = tiles("mul", tiles.cast(left, "float32"), self._product(other, right, axis, dot))
                    return super()._total(terms, features)
        return super()._total(cotangent, axis)


def with_narrower_scaled(tiles: Builder, scaled: Value, other: Value, axis: Axis) -> tuple[Value, Value]:
    """The sides of a product along the axis. A factor on the first moves to the second, if that is the smaller."""
    if len(scaled.axes) == 2 and other.elements < scaled.elements and len(other.axes) == 2:
        [across] = (each for each in scaled.axes if each != axis)
        load, factor = _as_loaded(tiles, scaled, across) or (scaled, None)
        if factor and factor.axes == (axis,) and (found := _as_loaded(tiles, other, axis)) and not found[1]:
            return load, tiles("mul", tiles.cast(found[0], "float32"), factor)
    return scaled, other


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
