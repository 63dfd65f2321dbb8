"""The products of one tile: a loop over their terms, with each operand unpacked or computed on the way."""

from collections.abc import Sequence
from itertools import groupby

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Expr, Index, Load
from torch_kband.lower.frame import FEATURE, ROW, Frame, Place, State, fixed_width, stored_type
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled import operands
from torch_kband.lower.tiled.blocks import with_blocks
from torch_kband.lower.tiled.small_integers import as_bfloat16
from torch_kband.lower.tiled.stages import Dot
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_WARP = ROW - 1  # the rank of the axis along which warps share a product's terms

Results = dict[Expr, Value]


def products(
    frames: Sequence[Frame], dots: Sequence[Dot], axes: tuple[Axis, Axis], schedule: Schedule
) -> list[Results]:
    """For each frame's tile. `axes` are those of the row and the column. Products of one length share a loop."""
    results: list[Results] = [{} for _ in frames]

    def kind(dot: Dot) -> tuple[int, int, bool]:
        return -dot.index.extent, dot.terms, dot.warp is None

    for _, group in groupby(sorted(dots, key=kind), kind):
        tasks = [(number, frame, dot) for dot in group for number, frame in enumerate(frames)]
        for (number, _, dot), total in zip(tasks, _summed([task[1:] for task in tasks], axes, schedule)):
            results[number][dot.result] = named(total, dot.result.name)
    return results


def _summed(tasks: list[tuple[Frame, Dot]], axes: tuple[Axis, Axis], schedule: Schedule) -> list[Value]:
    writer, first = tasks[0][0].writer, tasks[0][1]
    tiles, axis = writer.tiles, Axis(FEATURE, "k", first.terms)
    warps = [Axis(_WARP, "w", first.warp.extent)] if first.warp else []
    names = [f"sum{number}" for number in range(len(tasks))]

    frames = [frame.at(first.warp, Place(axis=warps[0])) if first.warp else frame for frame, _ in tasks]
    # Triton does not pipeline loads as narrow as an input's scales, so each step asks for those of the next.
    scales = [(n, x) for n, (_, dot) in enumerate(tasks) for x in dot.scale.loads() if not x.tensor.is_buffer]
    ahead = {f"scale{count}": pair for count, pair in enumerate(scales) if first.step in pair[1].free}

    def fetched(number: Value) -> State:
        return {name: frames[n].at(first.step, Place(number)).fetch(load) for name, (n, load) in ahead.items()}

    def step(number: Value, state: State) -> State:
        terms = fixed_width(writer, first.index, axis, named(tiles("mul", number, axis.size), "k0"))
        after = fetched(tiles("minimum", tiles("add", number, 1), first.step.extent - 1))
        for own, (name, frame, (_, dot)) in enumerate(zip(names, frames, tasks)):
            known: Results = {x: frame.widened(state[key], x) for key, (n, x) in ahead.items() if n == own}
            frame = frame.at(first.step, Place(number)).at(first.index, terms).knowing(known)
            after[name] = _added(frame, dot, [(*warps, x) for x in axes], state.get(name), schedule)
        return after

    if first.step.extent == 1:
        state = step(tiles.value(0), fetched(tiles.value(0)))
    else:
        zeros = dict.fromkeys(names, tiles.broadcast(0.0, (*warps, *sorted(axes))))
        state = tiles.loop("step", (0, first.step.extent, 1), zeros | fetched(tiles.value(0)), step, first.step.extent)
    return [tiles.reduce("sum", state[name], warps[0]) if warps else state[name] for name in names]


def _added(frame: Frame, dot: Dot, kept: list[tuple[Axis, ...]], total: Value | None, schedule: Schedule) -> Value:
    """`kept` has each operand's axes, but for that of the terms."""
    tiles, axis, precision = frame.tiles, frame.axis(dot.index), dot.operands.precision
    sides = zip((dot.left, dot.right), kept)
    left, right = (tiles.broadcast(_operand(frame, dot, side, own, schedule), (*own, axis)) for side, own in sides)

    def onto(start: Value | None) -> Value:
        return tiles.dots(left, right, precision, start) if dot.warp else tiles.dot(left, right, axis, precision, start)

    if dot.scale is build.ONE and dot.operands is not operands.EIGHT_BITS:
        return onto(total)
    # With 8-bit operands, tensor cores sum in fewer bits than float32 has. So each step's sum is added apart.
    own = onto(None) if dot.scale is build.ONE else tiles("mul", onto(None), frame(dot.scale))
    return tiles("add", total, own) if total else own


def _operand(frame: Frame, dot: Dot, side: Expr, own: tuple[Axis, ...], schedule: Schedule) -> Value:
    tiles, index = frame.tiles, dot.index
    dtype = stored_type(side) if isinstance(side, Load) and dot.operands is operands.EIGHT_BITS else dot.operands.dtype
    count, axis = operands.packing(side, index), frame.axis(index)
    if count == 1:
        return _tile(with_blocks(frame, side, index) if schedule.descriptors else frame, side, index, dtype, schedule)
    word, words = Index("q", index.extent // count), Axis(FEATURE, "q", axis.size // count)
    start = tiles("mul", frame.start_of(dot.step), words.size)
    frame = frame.at(word, fixed_width(frame.writer, word, words, start))
    fields = [rewrite.substitute(side, {index: integers.affine([(word, count)], n)}) for n in range(count)]
    frame = with_blocks(frame, fields[0], word) if schedule.descriptors else frame
    return tiles.interleaved(
        [tiles.broadcast(_tile(frame, x, word, dtype, schedule), (*own, words)) for x in fields], axis
    )


def _tile(frame: Frame, side: Expr, index: Index, dtype: str, schedule: Schedule) -> Value:
    """With zeros past the index's end."""
    if dtype == "bfloat16" and (whole := operands.small_integer(side)):
        return as_bfloat16(frame, whole, index, schedule.assembly)
    return frame.tiles.cast(frame.padded(side, index, 0.0), dtype)
