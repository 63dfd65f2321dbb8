"""One step of the chunked lowering."""

from collections.abc import Callable

from torch_kband.formula.nodes import Expr, Index
from torch_kband.lower.factorise import Recurrent, Term
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, State, block_of
from torch_kband.lower.memory import Memory
from torch_kband.lower.pairwise import Sweep
from torch_kband.lower.streamed import accumulate
from torch_kband.tile.builder import Operand, named
from torch_kband.tile.program import Axis, Value
from torch_kband.tile.read_ahead import read_scalars_ahead


class Walk:
    """The work on one chunk, given its first row. Its columns start `shift` before that."""

    def __init__(self, frame: Frame, form: Recurrent, size: int, kind: Callable[[Sweep, Term], type[Memory]]) -> None:
        self.frame, self.tiles, self.form, self.size = frame, frame.tiles, form, size
        self.shift = form.shift
        levels: dict[tuple[Expr, ...], str] = {}  # terms that decay alike share their running maximum
        self.memories: dict[Sweep, list[Memory]] = {sweep: [] for sweep in form.terms}
        for sweep, terms in form.terms.items():
            for number, term in enumerate(terms):
                decay = (term.gap, term.log_step, term.column_log, term.column_live)
                level = levels.setdefault(decay, f"level{len(levels) or ''}")
                name = f"{sweep.result.name}_state{number or ''}"
                self.memories[sweep].append(kind(sweep, term)(name, level, sweep, term, form.shape.row, size))
        self.all = [memory for group in self.memories.values() for memory in group]

    def empty(self) -> State:
        return {name: value for memory in self.all for name, value in memory.empty(self.frame).items()}

    def loop(
        self, span: tuple[Operand, Operand], state: State, body: Callable[[Value, State], State], trips: float
    ) -> State:
        state = self.tiles.loop("t0", (*span, self.size), state, body, trips)
        read_scalars_ahead(self.tiles)
        return state

    def take_in(self, start: Value, state: State) -> State:
        frame = self.at_columns(start)
        return {name: value for memory in self.all for name, value in memory.updated(frame, state).items()}

    def step(self, start: Value, state: State) -> State:
        frame = self.at_rows(start)
        for sweep in self.memories:
            frame = frame.knowing({sweep.result: self.result(frame, sweep, state)})
        for output in self.form.shape.outputs:
            frame.store(output)
        return state if self.form.lag is None else self.take_in(start, state)

    def at_rows(self, start: Value) -> Frame:
        """The frame of the chunk's rows and columns."""
        tiles, shape, column = self.tiles, self.form.shape, self.form.column
        rows = self._rows(start)
        frame = self.at_columns(start).at(shape.row, rows)
        for running in shape.running_in(shape.sweeps):  # they end at the row, so within its chunk
            terms = frame.padded(running.term, column, 0.0, also=running.result.free)
            frame = frame.knowing({running.result: tiles.scan("sum", terms, frame.axis(column), reverse=True)})
        return frame

    def result(self, frame: Frame, sweep: Sweep, state: State) -> Value:
        first, *others = self.memories[sweep]
        total = first.read(frame, state)
        for memory in others:
            total = self.tiles("add", total, memory.read(frame, state))
        if self.form.lag is not None:
            total = self._with_own_chunk(frame, sweep, total, state)
        return named(self.tiles.broadcast(total, frame.axes(sweep.result.free)), sweep.result.name)

    def _with_own_chunk(self, frame: Frame, sweep: Sweep, earlier: Value, state: State) -> Value:
        return accumulate(frame, sweep, sweep.weight, earlier)

    def _rows(self, start: Value) -> Place:
        return block_of(self.frame.writer, self.form.shape.row, Axis(ROW, "r", self.size), start)

    def at_columns(self, start: Value) -> Frame:
        column, axis = self.form.column, Axis(COLUMN, "c", self.size)
        # The walk follows the rows, so with fewer columns whole chunks lie past their end.
        if not self.shift and (self.form.lag is None or self.form.shape.row.extent <= column.extent):
            return self.frame.at(column, block_of(self.frame.writer, column, axis, start))
        return self.frame.at(column, self._anywhere(column, axis, start, self.shift))

    def _anywhere(self, index: Index, axis: Axis, start: Value, shift: int) -> Place:
        """A block that may pass either end of the index."""
        tiles = self.tiles
        positions = named(tiles("sub", tiles("add", start, tiles.lanes(axis)), shift), index.name)
        valid = tiles("and", tiles("ge", positions, 0), tiles("lt", positions, self.frame.writer.length(index)))
        return Place(start, axis, named(valid, f"{index.name}_valid"), offset=-shift)
