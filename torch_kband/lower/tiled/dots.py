"""The products of one tile: a loop over their terms, with each operand unpacked or computed on the way."""

from collections.abc import Sequence
from itertools import groupby

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Expr, Index, Load
from torch_kband.lower.frame import FEATURE, Frame, Place, State, fixed_width, stored_type
from torch_kband.lower.tiled import operands
from torch_kband.lower.tiled.blocks import with_blocks
from torch_kband.lower.tiled.stages import Dot
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.program import Axis, Value

_ONE_AND_A_HALF = 0x4B400000, 1.5 * 2**23  # in float32, where one more in the last bit is one more in value


def products(frame: Frame, dots: Sequence[Dot], axes: tuple[Axis, Axis], by_blocks: bool) -> dict[Expr, Value]:
    """`axes` are those of the row and the column. Products of one length share a loop, and so their common loads."""
    results: dict[Expr, Value] = {}
    for _, group in groupby(sorted(dots, key=lambda dot: -dot.index.extent), lambda dot: dot.index):
        results |= _summed(frame, list(group), axes, by_blocks)
    return results


def _summed(frame: Frame, dots: list[Dot], axes: tuple[Axis, Axis], by_blocks: bool) -> dict[Expr, Value]:
    tiles, first = frame.tiles, dots[0]
    axis = Axis(FEATURE, "k", first.terms)

    def step(number: Value, state: State) -> State:
        start = named(tiles("mul", number, axis.size), "k0")
        here = frame.at(first.step, Place(number)).at(first.index, fixed_width(frame.writer, first.index, axis, start))
        return {x.result.name: _added(here, x, axes, state.get(x.result.name), by_blocks) for x in dots}

    if first.step.extent == 1:
        state = step(tiles.value(0), {})
    else:
        zeros = {dot.result.name: tiles.broadcast(0.0, (min(axes), max(axes))) for dot in dots}
        state = tiles.loop("step", (0, first.step.extent, 1), zeros, step, first.step.extent)
    return {dot.result: named(state[dot.result.name], dot.result.name) for dot in dots}


def _added(frame: Frame, dot: Dot, axes: tuple[Axis, Axis], total: Value | None, by_blocks: bool) -> Value:
    tiles, axis = frame.tiles, frame.axis(dot.index)
    sides = zip((dot.left, dot.right), axes)
    left, right = (tiles.broadcast(_operand(frame, dot, side, own, by_blocks), (own, axis)) for side, own in sides)
    if dot.scale is build.ONE and dot.operands is not operands.EIGHT_BITS:
        return tiles.dot(left, right, axis, dot.operands.precision, total)
    # With 8-bit operands, tensor cores sum in fewer bits than float32 has. So each step's sum is added apart.
    own = tiles.dot(left, right, axis, dot.operands.precision)
    own = own if dot.scale is build.ONE else tiles("mul", own, frame(dot.scale))
    return tiles("add", total, own) if total else own


def _operand(frame: Frame, dot: Dot, side: Expr, own: Axis, by_blocks: bool) -> Value:
    tiles, index = frame.tiles, dot.index
    dtype = stored_type(side) if isinstance(side, Load) and dot.operands is operands.EIGHT_BITS else dot.operands.dtype
    count, axis = operands.packing(side, index), frame.axis(index)
    if count == 1 or count == axis.size:
        return _tile(with_blocks(frame, side, index) if by_blocks else frame, side, index, dtype)
    word, words = Index("q", index.extent // count), Axis(FEATURE, "q", axis.size // count)
    start = tiles("mul", frame.start_of(dot.step), words.size)
    frame = frame.at(word, fixed_width(frame.writer, word, words, start))
    fields = [rewrite.substitute(side, {index: integers.affine([(word, count)], n)}) for n in range(count)]
    frame = with_blocks(frame, fields[0], word) if by_blocks else frame
    return tiles.interleaved([tiles.broadcast(_tile(frame, x, word, dtype), (own, words)) for x in fields], axis)


def _tile(frame: Frame, side: Expr, index: Index, dtype: str) -> Value:
    """With zeros past the index's end."""
    tiles, whole = frame.tiles, operands.small_integer(side)
    if whole is None or dtype != "bfloat16":
        return tiles.cast(frame.padded(side, index, 0.0), dtype)
    return _as_bfloat16(tiles, tiles.cast(frame.padded(whole, index, 0), "int32"))


def _as_bfloat16(tiles: Builder, whole: Value) -> Value:
    """Of integers that it holds exactly. The instructions that convert are several times slower than these."""

    def read_as(value: Value, dtype: str) -> Value:
        return tiles.make("bitcast", (value,), value.axes, dtype)

    bits, value = _ONE_AND_A_HALF
    single = tiles("sub", read_as(tiles("add", whole, bits), "float32"), value)
    return read_as(tiles.cast(tiles("shift_right", read_as(single, "int32"), 16), "int16"), "bfloat16")
