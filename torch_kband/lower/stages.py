"""Functions that fill a buffer before the main one runs: running sums, and work that rows would otherwise repeat."""

from torch_kband.formula import rewrite
from torch_kband.formula.nodes import IDENTITY, Named, Output, Scan
from torch_kband.lower.frame import COLUMN, FEATURE, Frame, Place, block_of, fixed_width
from torch_kband.lower.writer import KernelDraft, Writer, cdiv, stage_indices, tile_size
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.program import Axis, Value

SCAN_BLOCK = 2048
MAP_ELEMENTS = 4096


def advance(tiles: Builder, op: str, within: Value, axis: Axis, reverse: bool, carry: Value) -> tuple[Value, Value]:
    """A block's running sums or products continued from `carry`, and the carry for the next block."""
    running = tiles("add" if op == "sum" else "mul", within, carry)
    at_end = tiles("eq", tiles.lanes(axis), 0 if reverse else axis.size - 1)
    return running, tiles.reduce("sum", tiles("where", at_end, running, 0.0), axis)


def write_scan(draft: KernelDraft, stage: Output) -> None:
    """The sums have 64 bits, so each stored one is rounded once: decays are differences of such sums."""
    scan, writer = stage.value, Writer(draft)
    assert isinstance(scan, Scan)
    *batch, along = stage_indices(stage)
    tiles, axis, result = writer.tiles, Axis(COLUMN, "c", SCAN_BLOCK), Named("result", ())
    numbers = writer.spread([(index, 1) for index in reversed(batch)])
    frame = Frame(writer, {index: Place(number) for index, number in numbers.items()})
    term = rewrite.opened(scan, along)[1]

    def step(start: Value, state: dict[str, Value]) -> dict[str, Value]:
        block = frame.at(along, block_of(writer, along, axis, start))
        terms = tiles.cast(block.padded(term, along, IDENTITY[scan.op]), "float64")
        within = tiles.scan(scan.op, terms, axis, scan.reverse)
        running, carry = advance(tiles, scan.op, within, axis, scan.reverse, state["carry"])
        block.knowing({result: named(running, "running")}).store(Output(stage.target, result))
        return {"carry": carry}

    last = tiles("mul", tiles("sub", writer.blocks(along, axis.size), 1), axis.size)
    span = (last, -1, -axis.size) if scan.reverse else (0, writer.length(along), axis.size)
    start = {"carry": tiles.cast(tiles.value(IDENTITY[scan.op]), "float64")}
    tiles.loop("t0", span, start, step, cdiv(along.extent, axis.size))
    draft.add_stage_buffer(stage)
    writer.finish(f"fill_{stage.target.tensor.name}", f"The running {scan.op} along one axis.", warps=8)


def write_map(draft: KernelDraft, stage: Output) -> None:
    """A pointwise stage over the batch, a column index and a feature index."""
    writer = Writer(draft)
    *batch, column, feature = stage_indices(stage)
    features = Axis(FEATURE, "d", tile_size(feature.extent))
    columns = Axis(COLUMN, "c", max(MAP_ELEMENTS // features.size, 1))
    numbers = writer.spread([(column, columns.size), *((index, 1) for index in reversed(batch))])
    places = {index: Place(numbers[index]) for index in batch}
    places[column] = block_of(writer, column, columns, writer.tiles("mul", numbers[column], columns.size))
    Frame(writer, {**places, feature: fixed_width(writer, feature, features)}).store(stage)
    draft.add_stage_buffer(stage)
    writer.finish(f"fill_{stage.target.tensor.name}", "Computed once here, rather than once for each block of rows.")
