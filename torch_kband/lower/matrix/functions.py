"""The Triton functions of one chunked kernel, in the order they run.

prepare (hoist)       for every chunk at once, the work that does not read the state
summarise, transit    (split) for every segment of time at once, what it adds to a state and what it does to one
walk                  one chunk after another
finish (sink)         for every chunk at once, the outputs from the states that the walk left
step                  all again step by step, if a chunk was unstable or the last state is not finite

A function that takes short cuts is followed by a careful twin, whose programs end at once unless a short cut failed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from torch_kband.formula.nodes import Expr, Index
from torch_kband.lower.frame import CHANNEL, ROW, Frame, Place, State, fixed_width
from torch_kband.lower.matrix.advance import Advance, state_name
from torch_kband.lower.matrix.chunk import Chunk, Products, key_axis, with_keys
from torch_kband.lower.matrix.form import MatrixForm
from torch_kband.lower.matrix.preparation import Part, Prepared, Preparer
from torch_kband.lower.matrix.segments import Numbers, Segments, Visit, Walk
from torch_kband.lower.matrix.shelf import Grid, Shelf
from torch_kband.lower.matrix.stepwise import take_step
from torch_kband.lower.precision import Operands
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft, Writer, cdiv, tile_size
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_CHUNKS_A_CAREFUL_PROGRAM = 8  # starting a program for each would cost more than the rare extra work
_FLAGS_AT_A_TIME = 256
_FINISHED_VALUES = 128
_CAREFULLY = "Again, without short cuts, where one failed."

ChunkWork = Callable[[Frame, Numbers, bool], Chunk]  # does one chunk, carefully or not


class Functions:
    def __init__(self, draft: KernelDraft, form: MatrixForm, schedule: Schedule, operands: Operands) -> None:
        self.draft, self.form, self.schedule, self.operands = draft, form, schedule, operands
        self.is_coupled = any(state.is_coupled for state in form.states)
        self.batch: Grid = [(index, 1) for index in reversed(form.batch)]
        self.chunks: Grid = [(form.time, schedule.rows), *self.batch]
        self.segments = Segments(form, schedule.segments, self.batch, operands, self._advance)
        self.segment, self.earlier = self.segments.own, self.segments.earlier
        self.prepared = Shelf[tuple[str | int, ...]]("chunk", self.chunks)
        self.starts = Shelf[str]("start", self.chunks, form.value)
        self.unstable = Shelf[str]("chunk", self.chunks)
        self.spoiled = Shelf[str]("state", self._with_values(self.segment))

    def write(self) -> None:
        if self.schedule.hoist:
            self._prepare()
        self._summarise()
        comment = "One chunk of time after another. The state holds all earlier steps."
        self._walking("walk", comment, self._with_values(self.segment), self._walk)
        if self.schedule.sink:
            self._finish()
        self._step()

    def _summarise(self) -> None:
        if self.schedule.segments > 1:
            comment = "What each segment of time adds to the state."
            self._walking("summarise", comment, self._with_values(self.earlier), self.segments.summarise)
            if self.is_coupled:
                comment = "What each segment of time does to the state that it is given, beside fading it."
                self._walking("transit", comment, [(self.earlier, 1), *self.batch], self.segments.transit)

    def _with_values(self, segment: Index) -> Grid:
        values = [(self.form.value, self.schedule.values)] if self.form.value else []
        return [*values, *([(segment, 1)] if self.schedule.segments > 1 else []), *self.batch]

    def _open(self, grid: Grid, upright: bool = False) -> tuple[Frame, dict[Index, Value]]:
        writer, form = Writer(self.draft), self.form
        numbers = writer.spread(grid)
        places = {index: Place(numbers[index]) for index in form.batch}
        if form.value in numbers and form.value:
            axis = Axis(ROW - 1 if self.schedule.transposed and not upright else CHANNEL, "e", dict(grid)[form.value])
            start = writer.tiles("mul", numbers[form.value], axis.size) if axis.size < form.value.extent else None
            places[form.value] = fixed_width(writer, form.value, axis, start)
        if form.key in numbers:
            axis = replace(key_axis(form), size=dict(grid)[form.key])
            places[form.key] = fixed_width(writer, form.key, axis, writer.tiles("mul", numbers[form.key], axis.size))
            return Frame(writer, places), numbers
        return with_keys(Frame(writer, places), form), numbers

    def _chunk(self, frame: Frame, number: Value, careful: bool = False) -> Chunk:
        start = named(frame.tiles("mul", number, self.schedule.rows), "t0")
        return Chunk(frame, self.form, self.schedule, self.operands, start, careful)

    def _advance(self, chunk: Chunk, prepared: Prepared, here: Numbers, state: State, values: bool) -> Advance:
        return Advance(chunk, prepared, state, values)

    def _prepared_parts(self, chunk: Chunk) -> Iterator[Part]:
        preparer = Preparer(chunk)
        return chain(preparer.row_values(), preparer.parts())

    def _parts(self, chunk: Chunk, numbers: Numbers) -> Iterator[Part]:
        yield from self._prepared_parts(chunk)
        if chunk.unstable:
            self.unstable.store(chunk.frame, numbers, [("unstable", chunk.unstable)])

    def _prepare(self) -> None:
        def body(frame: Frame, numbers: Numbers, careful: bool) -> Chunk:
            chunk = self._chunk(frame, numbers[self.form.time], careful)
            self.prepared.store(frame, numbers, self._parts(chunk, numbers))
            return chunk

        comment = "For every chunk at once, the work that does not read the state."
        self._every_chunk("prepare", comment, self.batch, body, self.schedule.side_warps, self.schedule.max_registers)

    def _every_chunk(
        self,
        name: str,
        comment: str,
        beside: Grid,
        body: ChunkWork,
        warps: int,
        registers: int | None,
        careful_registers: int | None = None,
    ) -> None:
        time, rows = self.form.time, self.schedule.rows
        frame, numbers = self._open([(time, rows), *beside], upright=True)
        doubt, doubts = body(frame, numbers, False).doubt, Shelf[str]("chunk", [(time, rows), *beside])
        if doubt:
            doubts.store(frame, numbers, [("doubt", doubt)])
        frame.writer.finish(name, comment, warps, 1, registers)
        if not doubt:
            return
        group = Axis(ROW - 2, "chunks", _CHUNKS_A_CAREFUL_PROGRAM)
        frame, numbers = self._open([(time, rows * group.size), *beside], upright=True)
        tiles, count = frame.tiles, frame.writer.blocks(time, rows)
        first = named(tiles("mul", numbers[time], group.size), "first")
        tiles.exit_if(tiles("eq", self._any(frame, doubts, numbers, first, group), 0))

        def again(number: Value, nothing: State) -> State:
            body(frame, {**numbers, time: number}, True)
            return nothing

        tiles.loop("chunk", (first, tiles("minimum", tiles("add", first, group.size), count), 1), {}, again, group.size)
        frame.writer.finish(f"{name}_carefully", _CAREFULLY, self._careful_warps(), 1, careful_registers)

    def _careful_warps(self) -> int:
        """It holds several float32 tiles at once."""
        return 8 if self.schedule.rows * key_axis(self.form).size >= 64 * 64 else 4

    def _walking(self, name: str, comment: str, grid: Grid, body: Callable[[Frame, Numbers, Walk], None]) -> None:
        schedule, doubts = self.schedule, Shelf[str](name, grid)
        frame, numbers = self._open(grid)
        body(frame, numbers, partial(self._over_segment, frame, numbers, doubts))
        frame.writer.finish(name, comment, schedule.warps, schedule.stages)
        if doubts.is_used:
            frame, numbers = self._open(grid)
            frame.tiles.exit_if(frame.tiles("eq", doubts.tiles(frame, numbers)["doubt"], 0))
            body(frame, numbers, partial(self._over_segment, frame, numbers, None))
            frame.writer.finish(f"{name}_carefully", _CAREFULLY, self._careful_warps(), 1)

    def _over_segment(
        self,
        frame: Frame,
        numbers: Numbers,
        doubts: Shelf[str] | None,
        state: State,
        visit: Visit,
        backwards: bool = False,
        only_if: Value | None = None,
    ) -> State:
        """The state after the program's chunks. With no place for doubts, they are done carefully."""
        tiles, schedule, time, careful = frame.tiles, self.schedule, self.form.time, doubts is None
        first, stop = tiles.value(0), frame.writer.blocks(time, schedule.rows)
        if segment := numbers.get(self.segment) or numbers.get(self.earlier):
            span = tiles("floordiv", tiles("add", stop, schedule.segments - 1), schedule.segments)
            first = named(tiles("mul", segment, span), "first")
            stop = named(tiles("minimum", tiles("add", first, span), stop), "stop")
        doubted, stop = [], tiles.masked(only_if, stop, 0)

        def step(number: Value, state: State) -> State:
            if backwards:
                number = named(tiles("sub", tiles("sub", frame.writer.blocks(time, schedule.rows), 1), number), "back")
            chunk, here = self._chunk(frame, number, careful), {**numbers, time: number}
            prepared = self.prepared.load(frame, here) if schedule.hoist else dict(self._parts(chunk, here))
            following = visit(chunk, prepared, here, state)
            if chunk.doubt:
                doubted.append(number)
                following["doubt"] = tiles("or", state["doubt"], chunk.doubt)
            return following

        trips = cdiv(time.extent, schedule.rows * schedule.segments) / (2 if only_if else 1)
        state = {**state, "doubt": tiles.value(0)}
        final = tiles.loop("chunk", (first, stop, 1), state, step, trips, prefetch=not careful, stages=schedule.stages)
        doubt = final.pop("doubt")
        if doubts and doubted:
            doubts.store(frame, numbers, [("doubt", doubt)])
        return final

    def _walk(self, frame: Frame, numbers: Numbers, walk: Walk) -> None:
        names, tiles = [state_name(number) for number in range(len(self.form.states))], frame.tiles

        def visit(chunk: Chunk, prepared: Prepared, here: Numbers, state: State) -> State:
            advance = Advance(chunk, prepared, state)
            following = advance.states()
            if self.schedule.sink:
                self.starts.store(frame, here, [(name, chunk.kept(state[name])) for name in names])
            else:
                advance.store_outputs()
            return following

        final = walk(self.segments.first_state(frame, numbers), visit)
        is_last = tiles("eq", numbers[self.segment], self.segment.extent - 1) if self.segment in numbers else None
        self._store_finals(frame, final, is_last)
        self.spoiled.store(frame, numbers, [("spoiled", self._is_spoiled(frame, [final[name] for name in names]))])

    def _is_spoiled(self, frame: Frame, states: list[Value]) -> Value:
        """In a chunk, a NaN also reaches earlier steps, and outlasts a reset. It always stays in the state."""
        products, found = Products(frame, self.operands), frame.tiles.value(0)
        for state in states:
            if self.form.value and frame.axis(self.form.value) in state.axes:
                state = frame.tiles.masked(frame.places[self.form.value].valid, state, 0.0)
            found = products.exceeds(math.inf, state, already=found)
        return found

    def _store_finals(self, frame: Frame, final: State, only_if: Value | None = None) -> None:
        held: dict[Expr, Value] = {state.load: final[state_name(n)] for n, state in enumerate(self.form.states)}
        for output in self.form.finals:
            frame.knowing(held).store(output, only_if)

    def _finish(self) -> None:
        form, schedule = self.form, self.schedule
        size = max(min(tile_size(form.value.extent), _FINISHED_VALUES), schedule.values) if form.value else 1
        frame, numbers = self._open([*([(form.value, size)] if form.value else []), *self.chunks])
        chunk = self._chunk(frame, numbers[form.time])
        Advance(chunk, self.prepared.load(frame, numbers), self.starts.tiles(frame, numbers)).store_outputs()
        frame.writer.finish(
            "finish", "For every chunk at once, the outputs from its first state.", schedule.side_warps, 1
        )

    def _step(self) -> None:
        form, flags = self.form, Axis(ROW - 2, "chunks", _FLAGS_AT_A_TIME)
        frame, numbers = self._open([*([(form.value, self.schedule.values)] if form.value else []), *self.batch])
        tiles, count = frame.tiles, frame.writer.blocks(form.time, self.schedule.rows)

        def look(first: Value, found: State) -> State:
            return {"found": tiles("or", found["found"], self._any(frame, self.unstable, numbers, first, flags))}

        last = {**numbers, self.segment: tiles.value(self.segment.extent - 1)}
        found = {"found": self.spoiled.tiles(frame, last)["spoiled"]}
        if self.is_coupled:
            found = tiles.loop("first", (0, count, flags.size), found, look, 1)
        tiles.exit_if(tiles("eq", found["found"], 0))

        def step(time: Value, state: State) -> State:
            return take_step(frame.at(form.time, Place(time)), form, state)

        span = (0, frame.writer.length(form.time), 1)
        final = tiles.loop("t", span, self.segments.first_state(frame, numbers), step, form.time.extent, prefetch=True)
        self._store_finals(frame, final)
        frame.writer.finish("step", "Again, one step after another, where chunks could not be trusted.", 4, 1)

    def _any(self, frame: Frame, flags: Shelf[str], numbers: Numbers, first: Value, chunks: Axis) -> Value:
        """Whether the flag is set for one of these chunks, from the first on."""
        tiles, time = frame.tiles, self.form.time
        last = tiles("sub", frame.writer.blocks(time, self.schedule.rows), 1)
        own = tiles("minimum", tiles("add", first, tiles.lanes(chunks)), last)
        [flag] = flags.tiles(frame, {**numbers, time: own}).values()
        return tiles.reduce("max", flag, chunks)
