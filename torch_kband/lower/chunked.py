"""The chunked lowering: a program walks along time, and a state stands for all the columns before the chunk."""

from torch_kband.formula.nodes import Expr, Index
from torch_kband.lower.factorise import Recurrent
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, State, block_of
from torch_kband.lower.memory import Memory
from torch_kband.lower.pairwise import Sweep
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import accumulate, channel_blocks, program_frame, write_stages
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value


def write(draft: KernelDraft, form: Recurrent, schedule: Schedule) -> None:
    shape, size, segment = form.shape, schedule.rows, Index("segment", schedule.segments)
    write_stages(draft, shape)
    writer = Writer(draft)
    grid = [*channel_blocks(shape, schedule.values), *([(segment, 1)] if segment.extent > 1 else [])]
    numbers = writer.spread(grid + [(index, 1) for index in reversed(shape.batch)])
    tiles, walk = writer.tiles, Walk(program_frame(writer, shape, numbers, schedule.values), form, size)

    first, stop = tiles.value(0), writer.length(shape.row)
    if segment in numbers:  # a later segment catches up by itself, which costs a fraction of the full step
        span = tiles("mul", writer.blocks(shape.row, size * segment.extent), size)
        end = tiles("mul", writer.blocks(shape.row, size), size)
        first = named(tiles("minimum", tiles("mul", numbers[segment], span), end), "first")
        stop = named(tiles("minimum", tiles("add", first, span), stop), "stop")
    state, chunks = walk.empty(), cdiv(shape.row.extent, size * segment.extent)
    if form.lag is None:
        every_column = (0, writer.length(form.column), size)
        state = tiles.loop("t0", every_column, state, walk.take_in, cdiv(form.column.extent, size))
    elif walk.shift < 0 or segment in numbers:
        early = cdiv(max(-walk.shift, 0), size)
        trips = early + chunks * (segment.extent - 1) / 2
        state = tiles.loop("t0", (-early * size, first, size), state, walk.take_in, trips)
    tiles.loop("t0", (first, stop, size), state, walk.step, chunks)
    comment = "One chunk of time after another. The state holds all earlier columns, so the work is linear in time."
    writer.finish("chunked", comment, schedule.warps, schedule.stages, schedule.max_registers)


class Walk:
    """The work on one chunk, given its first row. Its columns start `shift` before that."""

    memory = Memory

    def __init__(self, frame: Frame, form: Recurrent, size: int) -> None:
        self.frame, self.tiles, self.form, self.size = frame, frame.tiles, form, size
        self.shift = form.shift
        levels: dict[tuple[Expr, ...], str] = {}  # terms that decay alike share their running maximum
        self.memories: dict[Sweep, list[Memory]] = {sweep: [] for sweep in form.terms}
        for sweep, terms in form.terms.items():
            for number, term in enumerate(terms):
                decay = (term.gap, term.log_step, term.column_log, term.column_live)
                level = levels.setdefault(decay, f"level{len(levels) or ''}")
                name = f"{sweep.result.name}_state{number or ''}"
                self.memories[sweep].append(self.memory(name, level, sweep, term, form.shape.row, size))
        self.all = [memory for group in self.memories.values() for memory in group]

    def empty(self) -> State:
        return {name: value for memory in self.all for name, value in memory.empty(self.frame).items()}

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
