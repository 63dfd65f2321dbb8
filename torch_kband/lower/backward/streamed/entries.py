"""The gradient of a load that varies with both the row and the column, such as a bias. Each gets its own function."""

from math import prod

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load
from torch_kband.lower.backward.streamed import sums
from torch_kband.lower.backward.streamed.task import Task, blocks_apart
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, State, block_of
from torch_kband.lower.writer import Writer, cdiv
from torch_kband.tile.program import Axis, Value

_TILE = 32


def write_entries(task: Task, column: Index, load: Load, cotangent: Expr) -> None:
    row, writer = task.shape.row, Writer(task.draft)
    name = task.draft.unused_name(f"{task.name}_entries")
    if rewrite.substitute(load, {index: integers.shifted(index, 1) for index in (row, column)}) is load:
        _by_diagonals(task, writer, column, load, cotangent, name)
    elif row.extent * column.extent <= prod(load.tensor.spec.shape):
        _by_tiles(task, writer, column, load, cotangent, name)
    else:
        raise Unsupported("a gradient of a table that pairs look up by anything but their distance")
    writer.finish(name, f"The gradient of {load.tensor.name}, which varies with both the row and the column.", stages=2)


def _by_tiles(task: Task, writer: Writer, column: Index, load: Load, cotangent: Expr, name: str) -> None:
    """The tensor is as large as a score matrix. A program adds up one tile of it, over the heads that share it."""
    row, batch, tiles = task.shape.row, task.shape.batch, writer.tiles
    numbers = writer.spread(
        [(column, 2 * _TILE), (row, 2 * _TILE), *((x, 1) for x in reversed(batch) if x in load.free)]
    )
    places = {index: Place(numbers[index]) for index in batch if index in numbers}
    for index, axis in ((row, Axis(ROW, "r", 2 * _TILE)), (column, Axis(COLUMN, "c", 2 * _TILE))):
        places[index] = block_of(writer, index, axis, tiles("mul", numbers[index], axis.size))
    frame, shared = Frame(writer, places), [index for index in batch if index not in numbers]
    empty = {"slopes": tiles.broadcast(0.0, frame.axes((row, column)))}
    total = sums.over(frame, shared, empty, lambda at, x: {"slopes": tiles("add", x["slopes"], at(cotangent))})
    task.collector.store(frame, load, total["slopes"], blocks_apart(frame, numbers), name)


def _by_diagonals(task: Task, writer: Writer, column: Index, load: Load, cotangent: Expr, name: str) -> None:
    """It is read by distance, so all tiles on one diagonal read the same elements. A program adds up those tiles."""
    row, batch, tiles = task.shape.row, task.shape.batch, writer.tiles
    above = cdiv(column.extent, _TILE) - 1
    diagonal = Index(f"diagonal_{column.name}", cdiv(row.extent, _TILE) + above)
    numbers = writer.spread([(diagonal, 1), *((index, 1) for index in reversed(batch))])
    frame = Frame(writer, {index: Place(number) for index, number in numbers.items()})
    rows, columns = Axis(ROW, "r", _TILE), Axis(COLUMN, "c", _TILE)
    lag = tiles("mul", tiles("sub", numbers[diagonal], above), _TILE)

    def step(start: Value, state: State) -> State:
        at = frame.at(row, block_of(writer, row, rows, start))
        at = at.at(column, block_of(writer, column, columns, tiles("sub", start, lag)))
        slopes = tiles.masked(at.places[row].valid, at.padded(cotangent, column, 0.0), 0.0)
        return {"slopes": tiles("add", state["slopes"], slopes)}

    stop = tiles("minimum", writer.length(row), tiles("add", writer.length(column), lag))
    span, empty = (tiles("maximum", lag, 0), stop, _TILE), {"slopes": tiles.broadcast(0.0, (rows, columns))}
    total = tiles.loop("i0", span, empty, step, cdiv(row.extent, _TILE) / 2)["slopes"]
    down, across = Index("tile_row", _TILE), Index("tile_column", _TILE)
    positions = {row: integers.affine([(diagonal, _TILE), (down, 1)]), column: integers.shifted(across, above * _TILE)}
    moved = rewrite.substitute(load, positions)
    assert isinstance(moved, Load)
    apart = blocks_apart(frame, numbers)
    task.collector.store(frame.at(down, Place(axis=rows)).at(across, Place(axis=columns)), moved, total, apart, name)
