"""The forward work on one chunk, in a form that a tape can differentiate."""

import math
from collections.abc import Iterable

from torch_kband.formula import build, integers
from torch_kband.formula.nodes import Const, Expr, Index, Load
from torch_kband.lower.backward.chunked.diagonal import flat_on_diagonal
from torch_kband.lower.backward.chunked.parts import Along, Part
from torch_kband.lower.backward.chunked.products import with_narrower_scaled
from torch_kband.lower.backward.tape import Taping
from torch_kband.lower.factorise import Recurrent, Term
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, State, block_of
from torch_kband.lower.memory import Memory
from torch_kband.lower.pairwise import Sweep
from torch_kband.lower.precision import Operands
from torch_kband.lower.streamed import accumulate
from torch_kband.lower.walk import Walk
from torch_kband.tile.adjoint import Edge
from torch_kband.tile.program import Axis, Value

_REACH = Index("reach", 2**29)  # more than a chunk's size if the state is ever handed on


class ChunkFrame(Taping):
    def __init__(self, frame: Frame, channel: Index | None, part: Part | None) -> None:
        super().__init__(frame.writer, frame.places)
        self.part = part
        if channel and part and part.along is Along.CHANNELS:
            self.places[channel] = part.place(frame, channel)

    def with_features(self, extent: int) -> tuple[Index, Frame]:
        index, frame = super().with_features(extent)
        if self.part and self.part.along is Along.FEATURES:
            return index, self.at(index, self.part.place(frame, index))
        return index, frame

    def padded(self, expr: Expr, index: Index, fill: float, also: Iterable[Index] = ()) -> Value:
        """Zero past the end of every index, since the derivatives of a product sum along its other axes."""
        others = {*expr.free, *also} - {index}
        value = super().padded(expr, index, fill, others)
        if fill != 0 or isinstance(expr, Load):
            return value
        valid = (place.valid for other, place in self.places.items() if other in others)
        return self.tiles.masked(self.tiles.all_of(*valid), value, 0.0)

    def contract(self, left: Value, right: Value, axis: Axis, operands: Operands, onto: Value | None = None) -> Value:
        """Weights go in with what their rounding loses: the gradients through a sum and its normaliser nearly cancel.

        Where no gradient reads the sum itself, nothing is left of this.
        """
        tiles, are_weights = self.tiles, [each.rank for each in left.axes] == [ROW, COLUMN]
        if are_weights and operands.dtype != "float32" and len({*left.axes, *right.axes}) == 3:
            lost = tiles("sub", left, tiles.cast(tiles.cast(left, operands.dtype), "float32"))
            onto = super().contract(
                tiles.stop(lost), tiles.stop(tiles.cast(right, operands.dtype)), axis, operands, onto
            )
        return super().contract(left, right, axis, operands, onto)


def level_has_gradient(sweep: Sweep, term: Term) -> bool:
    """A sum does not depend on its level, so that gradient is the rounding error of the chunk's other ones.

    It is wanted where those are added up along a running sum: it keeps the errors of all chunks from adding up too.
    """
    return sweep.op == "max" or any(load.tensor.is_buffer for load in term.column_log.loads())


def _largest(frame: Frame, earlier: Value, count: Value, logs: Value, axis: Axis) -> tuple[Value, Value]:
    """The maximum of the logs and of `count` earlier entries, and how many reach it. They share its gradient evenly."""
    assert isinstance(frame, Taping)
    tiles = frame.tiles
    top = tiles("maximum", earlier, tiles.reduce("max", logs, axis))
    stays, hits = tiles("eq", earlier, top), tiles("eq", logs, top)
    old = tiles("where", stays, count, 0.0)
    ties = tiles("add", old, tiles.reduce("sum", tiles("where", hits, 1.0, 0.0), axis))
    if frame.tape:
        to_earlier = Edge(earlier, lambda g: tiles("mul", g, tiles("div", old, ties)), lambda: (stays,))
        frame.tape.adjoint.define(top, to_earlier, Edge(logs, lambda g: tiles("div", g, ties), lambda: (hits,)))
    return top, ties


def _ties(memory: Memory) -> str:
    return f"{memory.level}_ties"


class _Memory(Memory):
    """Where one chunk is all there is, the state does not decay. Its cotangent is 0, but a decay that grows could
    overflow in the padding."""

    def _with_ends(self, frame: Frame) -> Frame:
        has_early_chunks = frame.places[self.column].offset > 0
        reach = frame.tiles("add", frame.writer.length(self.row), self.size * has_early_chunks)
        return super()._with_ends(frame.at(_REACH, Place(reach)))

    def _gap(self, later: Index, earlier: Index) -> Expr:
        return self._if_carried(super()._gap(later, earlier), build.ZERO)

    def _product(self, later: Index, earlier: Index) -> Expr:
        return self._if_carried(super()._product(later, earlier), build.ONE)

    def _if_carried(self, decay: Expr, flat: Expr) -> Expr:
        return decay if self.clamps_ends else build.where(integers.at_least(_REACH, Const(self.size + 1)), decay, flat)

    def _written(self, frame: Frame, keys: Value, values: Value, axis: Axis, operands: Operands, onto: Value) -> Value:
        if isinstance(frame, Taping) and frame.tape is None:
            values, keys = with_narrower_scaled(frame.tiles, values, keys, axis)
        return super()._written(frame, keys, values, axis, operands, onto)

    def empty(self, frame: Frame) -> State:
        return super().empty(frame) | ({_ties(self): frame.tiles.value(0.0)} if self.level else {})

    def _raised(self, frame: Frame, state: State, faded: Value, logs: Value, axis: Axis) -> State:
        assert self.level
        return dict(zip((self.level, _ties(self)), _largest(frame, faded, state[_ties(self)], logs, axis)))

    def _as_unit(self, frame: Frame, level: Value) -> Value:
        return level if level_has_gradient(self.sweep, self.term) else frame.tiles.stop(level)


class Chunk(Walk):
    """It covers every row and every column, also those that meet none of the others."""

    def __init__(self, frame: Frame, form: Recurrent, size: int, columns_first: bool = False) -> None:
        """The side whose gradients are wanted should come first, so that no computed tile has to be transposed."""
        super().__init__(frame, form, size, lambda sweep, term: _Memory)
        self._ranks = (COLUMN, ROW) if columns_first else (ROW, COLUMN)

    def at_columns(self, start: Value) -> Frame:
        column, axis = self.form.column, Axis(self._ranks[1], "c", self.size)
        return self.frame.at(column, self._block(column, axis, start, self.shift))

    def _rows(self, start: Value) -> Place:
        return self._block(self.form.shape.row, Axis(self._ranks[0], "r", self.size), start, 0)

    def _block(self, index: Index, axis: Axis, start: Value, shift: int) -> Place:
        if self.form.lag is None or (not self.shift and self.form.shape.row.extent == self.form.column.extent):
            return block_of(self.frame.writer, index, axis, start)
        return self._anywhere(index, axis, start, shift)

    def _with_own_chunk(self, frame: Frame, sweep: Sweep, earlier: Value, state: State) -> Value:
        weight = flat_on_diagonal(sweep.weight, self.form.shape.row, sweep.column)
        if sweep.op == "sum":
            return accumulate(frame, sweep, weight, earlier)
        scores = frame.padded(weight, sweep.column, -math.inf, also=sweep.weight.free)
        return _largest(frame, earlier, state[_ties(self.memories[sweep][0])], scores, frame.axis(sweep.column))[0]
