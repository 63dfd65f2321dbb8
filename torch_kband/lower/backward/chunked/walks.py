"""The two walks of the backward pass. Both differentiate the same work on a chunk, for different loads.

The forward walk carries the state, and gives the gradients of the rows' loads. The reverse walk carries the state's
cotangent, and gives those of the columns' loads. A load of neither gets a share from each: the first through the
outputs, the second through the state. What else the reverse walk needs, the forward walk leaves in buffers.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial

import torch

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Named, Output
from torch_kband.lower.backward.chunked.chunk import Chunk, ChunkFrame, level_has_gradient
from torch_kband.lower.backward.chunked.course import Course, Leg
from torch_kband.lower.backward.chunked.parts import Along
from torch_kband.lower.backward.chunked.products import ChunkAdjoint
from torch_kband.lower.backward.chunked.seeds import Seeds
from torch_kband.lower.backward.collector import Collector, Comb
from torch_kband.lower.backward.tape import Tape
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.factorise import Recurrent
from torch_kband.lower.frame import Frame, Place, State
from torch_kband.lower.pairwise import Sweep, buffered
from torch_kband.tile.adjoint import Edge
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

KEPT = Named("kept", ())  # and how the names of those buffers begin
Choice = Callable[[Value], bool]  # among loaded tiles


class Walks:
    """Those of one job."""

    def __init__(
        self, frame: ChunkFrame, form: Recurrent, size: int, seeds: Seeds, wiring: Wiring, collector: Collector
    ) -> None:
        self.frame, self.tiles, self.form, self.size = frame, frame.tiles, form, size
        self.seeds, self.wiring, self.collector = seeds, wiring, collector
        self.row, self.column, self.channel = form.shape.row, form.column, form.shape.channel
        self._plain = Chunk(frame, form, size)
        self._ends = (self._plain.all[0].before, self._plain.all[0].last)

    def forward(self, course: Course, needed: Collection[str]) -> None:
        """Fills the buffers that are `needed`."""

        def keep(frame: Frame, place: Load, value: Value) -> None:
            if place.tensor.name in needed:
                frame.writer.draft.add_stage_buffer(Output(place, KEPT))
                frame.knowing({KEPT: value}).store(Output(place, KEPT))

        def carry(leg: Leg, number: Value, state: State) -> State:
            return self._plain.take_in(self._start(leg, number), state) if leg.has_columns else state

        def work(leg: Leg, number: Value, state: State) -> State:
            for name, (frame, place) in self._state_places(leg, number).items():
                keep(frame, place, state[name])
            if leg.has_rows:
                self._rows_gradients(leg, number, state, keep)
            return carry(leg, number, state)

        course.walk(self._plain.empty(), work, carry, reverse=False)

    def _rows_gradients(
        self, leg: Leg, number: Value, state: State, keep: Callable[[Frame, Load, Value], None]
    ) -> None:
        tiles, (tape, chunk) = self.tiles, self._taped(columns_first=False)
        frame, taps = chunk.at_rows(self._start(leg, number)), {}
        for sweep in chunk.memories:
            result = total = chunk.result(frame, sweep, state)
            keep(frame, self._result_place(sweep), total)
            if sweep in self.seeds.results and self.seeds.results[sweep] is None:
                result = self._alias(total)
                taps[sweep] = self._alias(result)  # a leaf that gets the same cotangent
                tape.adjoint.define(result, Edge(total), Edge(taps[sweep]))
            frame = frame.knowing({sweep.result: result})
        for value, cotangent in self.seeds.outputs:
            self._seed(tape, frame, frame(value), cotangent)
        loads = [value for value, (_, load) in tape.loads.items() if self.column not in load.free]
        found = self._collect(tape, loads, taps.values(), leg, number, "forward")
        for sweep, tap in taps.items():
            keep(frame, self._cotangent_place(sweep), found.get(tap) or tiles.broadcast(0.0, tap.axes))

    def reverse(self, course: Course, job: str, takes: Choice) -> None:
        """For the loaded tiles that the job takes."""
        empty = self._plain.empty()
        carried: dict[str, str] = {}  # each cotangent's name, and that of its part of the state
        for sweep in self.seeds.results:
            for memory in self._plain.memories[sweep]:
                names = [memory.name, memory.level if level_has_gradient(sweep, memory.term) else None]
                carried |= {f"{name}_cotangent": name for name in names if name and name in empty}

        def step(takes: Choice, leg: Leg, number: Value, later: State) -> State:
            (tape, chunk), start = self._taped(columns_first=True), self._start(leg, number)
            state = {
                name: self._alias(frame(place)) for name, (frame, place) in self._state_places(leg, number).items()
            }
            after = chunk.take_in(start, state) if leg.has_columns else state
            for key, name in carried.items():
                tape.seed(after[name], later[key])
            through_state = tape.seeds[:]
            if leg.has_rows:
                self._seed_results(tape, chunk, start, state)
            loads = {value: load.free for value, (_, load) in tape.loads.items() if takes(value)}
            if any({self.row, self.column} <= free for free in loads.values()):
                raise Unsupported("an input with an entry for each row and column needs a gradient")
            columns = [x for x, free in loads.items() if self.column in free]
            shared = [x for x, free in loads.items() if free.isdisjoint({self.row, self.column})]
            found = self._collect(tape, columns, (state[name] for name in carried.values()), leg, number, job)
            tape.seeds = through_state
            self._collect(tape, shared, (), leg, number, (job, "state"))
            return {key: found[state[name]] for key, name in carried.items()}

        zeros = {key: self.tiles.broadcast(0.0, empty[name].axes) for key, name in carried.items()}
        course.walk(zeros, partial(step, takes), partial(step, lambda _: False), reverse=True)

    def _seed_results(self, tape: Tape, chunk: Chunk, start: Value, state: State) -> None:
        frame = chunk.at_rows(start)
        frame = frame.knowing({sweep.result: frame(self._result_place(sweep)) for sweep in chunk.memories})
        part = self.frame.part
        is_first = self.tiles("eq", part.number, 0) if part and part.along is Along.CHANNELS else None
        for sweep, cotangent in self.seeds.results.items():
            once = None if self.channel in sweep.result.free else is_first  # every part has such a result whole
            self._seed(tape, frame, chunk.result(frame, sweep, state), cotangent or self._cotangent_place(sweep), once)

    def _seed(self, tape: Tape, frame: Frame, value: Value, cotangent: Expr, only_if: Value | None = None) -> None:
        valid = (place.valid for index, place in frame.places.items() if index in {self.row, *cotangent.free})
        tape.seed(value, frame(cotangent), *valid, only_if)

    def _collect(
        self, tape: Tape, loads: Sequence[Value], others: Iterable[Value], leg: Leg, number: Value, tag: Hashable
    ) -> dict[Value, Value]:
        """Stores the cotangents of the loads, and returns those of the others."""
        tiles, found, seen = self.tiles, {}, Counter[Load]()
        for value, cotangent in tape.adjoint.pull(tape.seeds, dict.fromkeys([*loads, *others])):
            if value not in loads:
                found[value] = cotangent
                continue
            (frame, load), cotangent, comb = tape.loads[value], tiles("mul", self.seeds.factor, cotangent), None
            if not load.free.isdisjoint(self._ends):
                load, cotangent, comb = self._at_a_column(frame, load, cotangent, leg)
                frame = frame.at(comb.chunk, Place(number))
            apart = {index: (start, 1) for index in self.form.shape.batch if (start := frame.places[index].start)}
            if load.free.isdisjoint({self.row, self.column}):
                apart[leg.chunk] = (number, 1)
            if (part := self.frame.part) and not part.along.runs_through(value):
                apart[part.index] = (part.number, 1)
            seen[load] += 1
            self.collector.store(frame, load, cotangent, apart, (tag, leg, seen[load]), comb=comb)
        return found

    def _at_a_column(self, frame: Frame, load: Load, cotangent: Value, leg: Leg) -> tuple[Load, Value, Comb]:
        """A load at an end of the chunk, as a load at one of its columns.

        Decays do not depend on where they are measured from, so the two chunks that meet at an end give it opposite
        cotangents, but for rounding. With both, each chunk's cotangents add up to 0 and no error spreads to earlier
        ones. With neither, as at the last column, the gradient is as right.
        """
        (before, last), tiles, column = self._ends, self.tiles, self.column
        first = frame.places[column].offset - leg.early * self.size
        if last in load.free:
            first, following = first + self.size - 1, frame.start_of(integers.shifted(column, self.size))
            cotangent = tiles("where", tiles("lt", following, frame.writer.length(column)), cotangent, 0.0)
        moved = rewrite.substitute(load, {before: integers.shifted(column, -1), last: column})
        assert isinstance(moved, Load)
        # With a spare chunk, what is proved about the buffer's bounds is the same at every length.
        chunk, draft = Index(f"{leg.chunk.name}_end", leg.chunk.extent + 1), frame.writer.draft
        draft.sizes[chunk] = f"{draft.size_text(leg.chunk)} + 1"
        return moved, cotangent, Comb(column, chunk, self.size, first)

    def _taped(self, columns_first: bool) -> tuple[Tape, Chunk]:
        tape = Tape(self.tiles, self.wiring, self.collector, ChunkAdjoint)
        return tape, Chunk(self.frame.taped(tape), self.form, self.size, columns_first)

    def _start(self, leg: Leg, number: Value) -> Value:
        return named(self.tiles("mul", self.tiles("sub", number, leg.early), self.size), "t0")

    def _alias(self, value: Value) -> Value:
        """The same tile as a value of its own."""
        return self.tiles.relabel(value, value.axes)

    def _state_places(self, leg: Leg, number: Value) -> Mapping[str, tuple[Frame, Load]]:
        """Where the state that the chunk starts with is kept."""
        frame, places = self.frame.at(leg.chunk, Place(number)), {}
        layouts = {memory.name: memory.layout(frame) for memory in self._plain.all if memory.sweep.op == "sum"}
        for name in self._plain.empty():
            own, indices = layouts.get(name, (frame, []))
            places[name] = own, self._place(f"{name}_at_{leg.chunk.name}", [leg.chunk, *indices], len(indices) > 1)
        return places

    def _result_place(self, sweep: Sweep, suffix: str = "values") -> Load:
        is_wide = self.channel is not None and self.channel in sweep.result.free
        indices = [self.row, *filter(None, [self.channel if is_wide else None])]
        return self._place(f"{sweep.result.name}_{suffix}", indices, is_wide)

    def _cotangent_place(self, sweep: Sweep) -> Load:
        return self._result_place(sweep, "cotangents")

    def _place(self, name: str, indices: Sequence[Index], is_operand: bool) -> Load:
        """An operand of products is kept no more exactly than they take it."""
        values = [sweep.value for sweep in self.form.terms if sweep.value]
        operands = self.frame.arithmetic.operands(*values, unbounded=True)
        dtype = getattr(torch, operands.dtype) if is_operand else torch.float32
        return buffered(f"{KEPT.name}_{name}", (*self.form.shape.batch, *indices), KEPT, dtype).target
