"""The function of a stage without products."""

from torch_kband.formula import rewrite
from torch_kband.formula.merging import outermost_first
from torch_kband.formula.nodes import IDENTITY, Expr, Fold, Index, Output
from torch_kband.formula.products import outer_folds
from torch_kband.lower.frame import COLUMN, FEATURE, ROW, Frame, Place, State, fixed_width
from torch_kband.lower.writer import cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_ELEMENTS = 4096  # of a tile
_LINE = 256  # along the last index of a pointwise tile
_ALONG, _ACROSS = 8, 64  # results a program, where terms lie side by side in memory and where results do


def write_map(frame: Frame, output: Output, name: str) -> None:
    writer, tiles = frame.writer, frame.tiles
    indices, folds = outermost_first(output.target.free - frame.places.keys(), output.target), outer_folds(output.value)
    axes: dict[Index, Axis] = {}
    if indices:
        most = _LINE if not folds else _ALONG if any(map(_runs_along_memory, folds)) else _ACROSS
        axes[indices[-1]] = last = Axis(COLUMN, "c", _covering(indices[-1], most))
        if len(indices) > 1 and not folds:
            axes[indices[-2]] = Axis(ROW, "r", _covering(indices[-2], _ELEMENTS // last.size))
    numbers = writer.spread([(x, axes[x].size if x in axes else 1) for x in reversed(indices)])
    for index, number in numbers.items():
        axis = axes.get(index)
        place = fixed_width(writer, index, axis, tiles("mul", number, axis.size)) if axis else Place(number)
        frame = frame.at(index, place)
    _with_folds(frame, output.value, {}).store(output)
    writer.finish(name, "Reductions without a product." if folds else "Pointwise work, done once for every tile.")


def _covering(index: Index, most: int) -> int:
    return min(max(1 << (index.extent - 1).bit_length(), 2), most)


def _runs_along_memory(fold: Fold) -> bool:
    index, body = rewrite.opened(fold)
    return outermost_first(body.free, body)[-1] is index


def _with_folds(frame: Frame, expr: Expr, known: dict[Expr, Value]) -> Frame:
    """No fold varies with the index of another."""
    for fold in outer_folds(expr):
        if fold not in known:
            known[fold] = _folded(frame, fold, known)
    return frame.knowing(known)


def _folded(frame: Frame, fold: Fold, known: dict[Expr, Value]) -> Value:
    tiles, kept = frame.tiles, frame.axes(fold.free)
    index, body = rewrite.opened(fold, rewrite.fresh_index(fold.index.extent, frame.places))
    frame = _with_folds(frame, body, known)
    axis = Axis(FEATURE, "d", _covering(index, _ELEMENTS // (kept[0].size if kept else 1)))

    def step(start: Value, state: State) -> State:
        terms = frame.at(index, fixed_width(frame.writer, index, axis, start)).padded(body, index, IDENTITY[fold.op])
        return {"partial": tiles("add" if fold.op == "sum" else "maximum_or_nan", state["partial"], terms)}

    start = {"partial": tiles.broadcast(IDENTITY[fold.op], (*kept, axis))}
    partial = tiles.loop("d0", (0, index.extent, axis.size), start, step, cdiv(index.extent, axis.size))["partial"]
    return named(
        tiles.reduce("sum", partial, axis) if fold.op == "sum" else tiles.largest_or_nan(partial, axis), "total"
    )
