"""The chunked lowering: a program walks along time, and a state stands for all the columns before the chunk.

Decays are measured from the last column taken into the state, and a term with an exponent of its own for each column
carries that exponent's running maximum. So no exponential is larger than one that eager computes too.
"""

import math

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Index, Named
from torch_kband.lower.factorise import Recurrent, Term
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, block_of, dot_sides
from torch_kband.lower.pairwise import Sweep, finite_or_zero
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import accumulate, channel_blocks, program_frame, write_stages
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

State = dict[str, Value]


def write(draft: KernelDraft, form: Recurrent, schedule: Schedule) -> None:
    shape, column, size = form.shape, form.column, schedule.rows
    write_stages(draft, shape)
    writer = Writer(draft)
    tiles, rows, columns = writer.tiles, Axis(ROW, "r", size), Axis(COLUMN, "c", size)
    segment = Index("segment", schedule.segments)
    grid = [*channel_blocks(shape, schedule.values), *([(segment, 1)] if segment.extent > 1 else [])]
    numbers = writer.spread(grid + [(index, 1) for index in reversed(shape.batch)])
    outer = program_frame(writer, shape, numbers, schedule.values)
    shift = 0 if form.lag is None or form.lag == 1 else form.lag

    logs: dict[tuple[Expr, Expr, Expr], str] = {}
    memories: dict[Sweep, list[_Memory]] = {sweep: [] for sweep in shape.sweeps}
    for sweep, terms in form.terms.items():
        for term in terms:
            level = logs.setdefault((term.gap, term.column_log, term.column_live), f"level{len(logs) or ''}")
            name = f"{sweep.result.name}_state{len(memories[sweep]) or ''}"
            memories[sweep].append(_Memory(name, level, sweep, term, shape.row, size))
    every = [memory for group in memories.values() for memory in group]

    def at_columns(frame: Frame, start: Value) -> Frame:
        if not shift:
            return frame.at(column, block_of(writer, column, columns, start))
        positions = named(tiles("sub", tiles("add", start, tiles.lanes(columns)), shift), "j")
        valid = tiles("and", tiles("ge", positions, 0), tiles("lt", positions, writer.length(column)))
        return frame.at(column, Place(start, columns, named(valid, "j_valid"), offset=-shift))

    def take_in(start: Value, state: State) -> State:
        frame = at_columns(outer, start)
        return {name: value for memory in every for name, value in memory.updated(frame, state).items()}

    def chunk(start: Value, state: State) -> State:
        frame = at_columns(outer, start).at(shape.row, block_of(writer, shape.row, rows, start))
        for sweep, group in memories.items():
            total = None
            for memory in group:
                total = memory.read(frame, state, total)
            if form.lag is not None:
                total = accumulate(frame, sweep, sweep.weight, total)
            axes = frame.axes(sweep.result.free)
            frame = frame.knowing({sweep.result: named(tiles.broadcast(total, axes), sweep.result.name)})
        for output in shape.outputs:
            frame.store(output)
        return state if form.lag is None else take_in(start, state)

    state = {name: value for memory in every for name, value in memory.empty(outer).items()}
    first, stop = tiles.value(0), writer.length(shape.row)
    if segment in numbers:  # a later segment catches up by itself, which costs a fraction of the full step
        span = tiles("mul", writer.blocks(shape.row, size * segment.extent), size)
        first = named(tiles("mul", numbers[segment], span), "first")
        stop = named(tiles("minimum", tiles("add", first, span), stop), "stop")
    chunks = cdiv(shape.row.extent, size * segment.extent)
    if form.lag is None:
        state = tiles.loop("t0", (0, writer.length(column), size), state, take_in, cdiv(column.extent, size))
    elif shift < 0 or segment in numbers:
        early = cdiv(max(-shift, 0), size)
        state = tiles.loop(
            "t0", (-early * size, first, size), state, take_in, early + chunks * (segment.extent - 1) / 2
        )
    tiles.loop("t0", (first, stop, size), state, chunk, chunks)
    comment = "One chunk of time after another. The state holds all earlier columns, so the work is linear in time."
    writer.finish("chunked", comment, schedule.warps, schedule.stages, schedule.max_registers)


class _Memory:
    """What one term of a sweep keeps of the columns seen so far."""

    def __init__(self, name: str, level: str, sweep: Sweep, term: Term, row: Index, size: int) -> None:
        self.name, self.sweep, self.term, self.row, self.column, self.size = name, sweep, term, row, sweep.column, size
        # The largest exponent in the state, which is kept out of it.
        self.level = level if term.column_log is not build.ZERO or sweep.op == "max" else None
        self.before, self.last = Index("before", self.column.extent), Index("last", self.column.extent)

    def _features(self, frame: Frame) -> tuple[Frame, Index, Expr, Expr]:
        """The frame with the dot product's index, that index, and the product's two sides."""
        assert self.term.dot is not None
        index, frame = frame.with_features(self.term.dot.index.extent)
        sides = dot_sides(rewrite.opened(self.term.dot, index)[1], self.row, self.column)
        assert sides is not None
        return frame, index, *sides

    def _with_ends(self, frame: Frame) -> Frame:
        """Place the last column before the chunk, and the last one in it."""
        tiles, chunk = frame.tiles, frame.places[self.column]
        for index, offset in ((self.before, chunk.offset - 1), (self.last, chunk.offset + self.size - 1)):
            place = Place(chunk.start, offset=offset)
            if any(self.column in load.free for load in self.term.gap.loads()):
                position = tiles("maximum", frame.at(index, place)(index), 0)
                place = Place(
                    named(tiles("minimum", position, tiles("sub", frame.writer.length(self.column), 1)), index.name)
                )
            frame = frame.at(index, place)
        return frame

    def _gap(self, later: Index, earlier: Index) -> Expr:
        return rewrite.substitute(self.term.gap, {self.row: later, self.column: earlier})

    def _power(self, steps: Expr) -> Expr:
        return build.apply("pow", self.term.power[0], build.cast(steps, "float")) if self.term.power else build.ONE

    def empty(self, frame: Frame) -> State:
        state = {self.level: frame.tiles.value(-math.inf)} if self.level else {}
        if self.sweep.op == "sum":
            indices = set((self.sweep.value or build.ONE).free - {self.column})
            if self.term.dot:
                frame, feature, _, _ = self._features(frame)
                indices.add(feature)
            state[self.name] = frame.tiles.broadcast(0.0, frame.axes(indices))
        return state

    def read(self, frame: Frame, state: State, onto: Value | None) -> Value:
        """`onto`, combined with what the earlier columns give the chunk's rows."""
        term, tiles, level = self.term, frame.tiles, Named("level", ())
        frame = self._with_ends(frame)
        exponent = build.add(self._gap(self.row, self.before), term.row_log)
        if self.level:
            frame, exponent = frame.knowing({level: state[self.level]}), build.add(exponent, level)
        if self.sweep.op == "max":
            return frame(build.where(term.row_live, exponent, build.MINUS_INFINITY))
        value = state[self.name]
        if term.dot:
            frame, feature, left, right = self._features(frame)
            operands = frame.arithmetic.operands(left, right, self.sweep.value or right, unbounded=True)
            value = frame.contract(frame.padded(left, feature, 0.0), value, frame.axis(feature), operands)
        steps = rewrite.substitute(term.power[1], {self.column: self.before}) if term.power else build.ZERO
        value = tiles("mul", value, frame(build.mul(term.row, build.exp(exponent), self._power(steps))))
        if term.row_live is not build.TRUE:
            value = tiles("where", frame(term.row_live), value, 0.0)
        return tiles("add", onto, value) if onto else value

    def updated(self, frame: Frame, state: State) -> State:
        """The state with the chunk's columns taken in."""
        term, tiles, column, axis = self.term, frame.tiles, self.column, frame.axis(self.column)
        frame, after = self._with_ends(frame), {}
        fade, exponent = self._gap(self.last, self.before), build.add(self._gap(self.last, column), term.column_log)
        if self.level:
            old, new = Named("old", ()), Named("new", ())
            frame, fade = frame.knowing({old: state[self.level]}), build.add(fade, old)
            logs = frame.padded(build.where(term.column_live, exponent, build.MINUS_INFINITY), column, -math.inf)
            after[self.level] = tiles("maximum", frame(fade), tiles.reduce("max", logs, axis))
            frame = frame.knowing({new: after[self.level]})
            fade, exponent = build.sub(fade, finite_or_zero(new)), build.sub(exponent, finite_or_zero(new))
        if self.sweep.op == "max":
            return after

        def live(expr: Expr) -> Expr:
            return build.where(term.column_live, expr, build.ZERO)

        faded = build.mul(build.exp(fade), self._power(build.sub(self.last, self.before)))
        kept = tiles("mul", state[self.name], frame(faded))
        scale = build.mul(term.column, build.exp(exponent), self._power(build.sub(self.last, column)))
        values = frame.padded(live(build.mul(self.sweep.value or build.ONE, scale)), column, 0.0)
        if not term.dot:
            return after | {self.name: tiles("add", kept, tiles.reduce("sum", values, axis))}
        frame, feature, left, right = self._features(frame)
        keys = tiles.masked(frame.places[feature].valid, frame.padded(live(right), column, 0.0), 0.0)
        plain = self.sweep.value is not None and scale is build.ONE
        operands = frame.arithmetic.operands(right, self.sweep.value or right, unbounded=not plain)
        return after | {self.name: frame.contract(keys, values, axis, operands, kept)}
