"""The Triton functions of one chunked backward kernel, in the order they run.

prepare       for every chunk at once, the work that does not read the state
walk          keeps each chunk's first states, and the rows written where writes read the state
read          only where the outputs are not linear in the reads: for every chunk at once, the reads' cotangents
walk_back     keeps the cotangents of all those, and ends with the gradient of the initial states
gradients     for every chunk at once, all other gradients; or those of the values and those of the keys apart
judge         whether the chunks could be trusted

Where the second walk does not need the first, both share one launch: each leaves most of a GPU waiting.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch_kband.formula.nodes import Expr, Index, Load
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.matrix.gradients import ChunkGradients, key_side, with_values_masked
from torch_kband.lower.backward.matrix.moves import Replay, Retreat
from torch_kband.lower.backward.matrix.preparation import BackwardPreparer
from torch_kband.lower.backward.matrix.seeds import Seeds, slopes_need, tensors_in
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import ROW, Frame, State
from torch_kband.lower.matrix.advance import Advance, state_name
from torch_kband.lower.matrix.chunk import Chunk, key_axis
from torch_kband.lower.matrix.form import MatrixForm
from torch_kband.lower.matrix.functions import Functions
from torch_kband.lower.matrix.preparation import Part, Prepared
from torch_kband.lower.matrix.segments import Numbers, Segments, Walk
from torch_kband.lower.matrix.shelf import Grid, Shelf
from torch_kband.lower.precision import Operands
from torch_kband.lower.schedule import ALL_REGISTERS, Schedule
from torch_kband.lower.writer import KernelDraft, Writer
from torch_kband.tile.program import Axis, Value

_DIRECTION = Index("direction", 2)
_FLAGS = Axis(ROW, "flags", 4096)
_Key = tuple[str | int, ...]


class BackwardFunctions(Functions):
    """Of a schedule, `values` are the channels of a walking program, and `side_columns` those of the others.

    `columns` are the keys of a program that finds their gradients. With `two_trips`, each walk is launched alone.
    """

    def __init__(
        self,
        draft: KernelDraft,
        form: MatrixForm,
        schedule: Schedule,
        operands: Operands,
        wiring: Wiring,
        collector: Collector,
    ) -> None:
        super().__init__(draft, form, schedule, operands)
        self.wiring, self.collector = wiring, collector
        self.beside: Grid = [*([(form.value, schedule.side_columns)] if form.value else []), *self.batch]
        self.backwards = Segments(form, schedule.segments, self.batch, operands, self._retreat)
        self.left, self.left_back = (Shelf[_Key](name, self.chunks, form.value) for name in ("kept", "kept_d"))
        self.read_cotangents = Shelf[_Key]("kept_d", self.chunks, form.value)
        self.last = Shelf[str]("last", [(self.segment, 1)] * (schedule.segments > 1) + [*self.batch], form.value)
        self.flags, self.verdict = [self.unstable], Shelf[str]("any", [])
        self.names: list[Expr] = [name for state in form.states for name, _ in state.reads]
        rows = {name for name, _ in form.row_values}

        def is_source(expr: Expr) -> bool:
            return expr in rows or (isinstance(expr, Load) and collector.wants(expr.tensor))

        self.needs_reads = bool(form.across) or slopes_need(form.outputs, self.names, is_source)
        self.needs_last = slopes_need(form.finals, [state.load for state in form.states], is_source)

    def write(self) -> None:
        schedule, grid = self.schedule, self._with_values(self.segment)
        self._prepare()
        self._summarise()
        if self.needs_reads or self.needs_last or schedule.segments > 1 or schedule.two_trips:
            self._walks("walk", "One chunk after another, keeping the states.", grid, self._there)
            if self.needs_reads:
                self._for_chunks("read", "For every chunk at once, the cotangents of its reads.", self._read)
            self._summarise_backwards()
            self._walks("walk_back", "From the last chunk to the first, keeping their cotangents.", grid, self._back)
        else:
            comment = "Half of the programs walk on, keeping the states, and half walk back, keeping their cotangents."
            self._walks("walks", comment, [*grid, (_DIRECTION, 1)], self._there, self._back)
        keys = [(self.form.key, schedule.columns)] if schedule.columns < key_axis(self.form).size else []
        if schedule.apart or keys:
            for side, blocks in (("value", []), ("key", keys)):
                comment = f"For every chunk at once, the gradients on the side of the {side}s."
                self._for_chunks(f"{side}_gradients", comment, partial(self._gradients, side=side), blocks)
        else:
            self._for_chunks("gradients", "For every chunk at once, the gradients.", self._gradients)
        self._judge()

    def is_trusted(self, writer: Writer) -> Value:
        return writer.tiles("eq", self.verdict.tiles(Frame(writer, {}), {})["untrusted"], 0)

    def _advance(self, chunk: Chunk, prepared: Prepared, here: Numbers, state: State, values: bool) -> Advance:
        return Replay(chunk, prepared, state, values)

    def _prepared_parts(self, chunk: Chunk) -> Iterator[Part]:
        return BackwardPreparer(chunk).parts()

    def _seeds(self, frame: Frame, numbers: Numbers, function: str) -> Seeds:
        sizes = {x: place.axis.size if place.axis else 1 for x, place in frame.places.items()}
        sizes[self.form.time] = self.schedule.rows
        apart = {index: (number, sizes[index]) for index, number in numbers.items() if index in sizes}
        return Seeds(frame, self.form, apart, self.wiring, self.collector, function)

    def _zeros(self, frame: Frame, *indices: Index) -> list[Value]:
        """A tile for each state, along its value channels and these."""
        along = ([*indices, *(x.load.free - {self.form.key})] for x in self.form.states)
        return [frame.tiles.broadcast(0.0, frame.axes(own)) for own in along]

    def _walks(self, name: str, comment: str, grid: Grid, *walks: Callable[..., list[Value]]) -> None:
        frame, numbers = self._open(grid)
        spoiled = frame.tiles.value(0)
        for direction, walk in enumerate(walks):
            only_if = frame.tiles("eq", numbers[_DIRECTION], direction) if _DIRECTION in numbers else None
            spoiled = frame.tiles("or", spoiled, self._is_spoiled(frame, walk(frame, numbers, only_if)))
        self.flags.append(Shelf[str](name, grid))
        self.flags[-1].store(frame, numbers, [("spoiled", spoiled)])
        frame.writer.finish(name, comment, self.schedule.warps, self.schedule.stages)

    def _along(self, frame: Frame, numbers: Numbers, backwards: bool, only_if: Value | None = None) -> Walk:
        no_doubts = Shelf[str]("walk", [])  # all short cuts were taken in `prepare`
        return partial(self._over_segment, frame, numbers, no_doubts, backwards=backwards, only_if=only_if)

    def _keeping(self, shelf: Shelf[_Key], move: Advance, here: Numbers, state: State) -> State:
        chunk, states = move.chunk, list(enumerate(self.form.states))
        following = move.states()
        left: dict[_Key, Value] = {("state", number): state[state_name(number)] for number, _ in states}
        for number, own in states:
            left |= {("written", number, n): move.written[number][n] for n, x in enumerate(own.writes) if x.read}
        shelf.store(chunk.frame, here, [(key, chunk.kept(with_values_masked(chunk, x))) for key, x in left.items()])
        return following

    def _there(self, frame: Frame, numbers: Numbers, only_if: Value | None) -> list[Value]:
        def visit(chunk: Chunk, prepared: Prepared, here: Numbers, state: State) -> State:
            return self._keeping(self.left, Replay(chunk, prepared, state), here, state)

        last = self._along(frame, numbers, False, only_if)(self.segments.first_state(frame, numbers), visit)
        if self.needs_last:
            self.last.store(frame, numbers, last.items())
        return list(last.values())

    def _back(self, frame: Frame, numbers: Numbers, only_if: Value | None) -> list[Value]:
        def visit(chunk: Chunk, prepared: Prepared, here: Numbers, state: State) -> State:
            return self._keeping(self.left_back, self._retreat(chunk, prepared, here, state), here, state)

        tiles, seeds, loads = frame.tiles, self._seeds(frame, numbers, "ends"), [x.load for x in self.form.states]
        zeros, last_segment = self._zeros(frame, self.form.key), tiles.value(self.segment.extent - 1)
        last = self.last.tiles(frame, {**numbers, self.segment: last_segment}).values() if self.needs_last else zeros
        given = seeds.of_last_states(dict(zip(loads, last)))
        state = {state_name(number): given.get(load, zeros[number]) for number, load in enumerate(loads)}
        first = self._along(frame, numbers, True, only_if)(self.backwards.carried(frame, numbers, state), visit)
        for name, initial in self.segments.initial(seeds.frame).items():
            seeds.add(initial, first[name])
        is_last = tiles("eq", numbers[self.segment], last_segment) if self.segment in numbers else None
        seeds.settle(only_if=tiles.all_of(only_if, is_last))
        return list(first.values())

    def _retreat(self, chunk: Chunk, prepared: Prepared, here: Numbers, state: State, values: bool = True) -> Retreat:
        if not values:
            return Retreat(chunk, prepared, state, {})
        seeds = self._seeds(chunk.frame, here, "reads")
        return Retreat(chunk, prepared, state, self._cotangents(seeds, seeds.frame, here))

    def _cotangents(self, seeds: Seeds, frame: Frame, here: Numbers) -> Mapping[Expr, Value]:
        """Of the reads of the chunk at which the frame stands."""
        if self.needs_reads:
            return {self.names[int(n)]: x for (_, n), x in self.read_cotangents.tiles(frame, here).items()}
        unused = zip(self.form.states, self._zeros(frame, self.form.time))
        return seeds.of_reads(frame, {name: zeros for state, zeros in unused for name, _ in state.reads})

    def _summarise_backwards(self) -> None:
        def function(name: str, grid: Grid, body: Callable[[Frame, Numbers, Walk], None]) -> None:
            frame, numbers = self._open(grid)
            body(frame, numbers, self._along(frame, numbers, backwards=True))
            comment = f"As `{name}`, for the cotangents and from the last chunk on."
            frame.writer.finish(f"{name}_back", comment, self.schedule.warps, self.schedule.stages)

        if self.schedule.segments > 1:
            function("summarise", self._with_values(self.earlier), self.backwards.summarise)
            if self.is_coupled:
                function("transit", [(self.earlier, 1), *self.batch], self.backwards.transit)

    def _for_chunks(
        self, name: str, comment: str, work: Callable[[Chunk, Seeds, Numbers], None], keys: Grid = ()
    ) -> None:
        def body(frame: Frame, numbers: Numbers, careful: bool) -> Chunk:
            seeds = self._seeds(frame, numbers, name)
            chunk = self._chunk(seeds.frame, numbers[self.form.time], careful)
            work(chunk, seeds, numbers)
            seeds.settle()
            return chunk

        warps, registers = self.schedule.side_warps, self.schedule.side_registers
        self._every_chunk(name, comment, [*keys, *self.beside], body, warps, registers, ALL_REGISTERS)
        if not self.draft.functions[-1].parameters:  # none of its gradients is wanted
            del self.draft.functions[-1], self.draft.launches[-1]

    def _read(self, chunk: Chunk, seeds: Seeds, numbers: Numbers) -> None:
        frame = chunk.frame
        states = {state_name(int(key[1])): x for key, x in self.left.tiles(frame, numbers).items() if key[0] == "state"}
        found = seeds.of_reads(frame, Replay(chunk, self.prepared.load(frame, numbers), states).reads())
        kept = [(("read", self.names.index(name)), chunk.kept(x)) for name, x in found.items()]
        self.read_cotangents.store(frame, numbers, kept)

    def _gradients(self, chunk: Chunk, seeds: Seeds, numbers: Numbers, side: str | None = None) -> None:
        frame, is_cut = chunk.frame, self.schedule.columns < key_axis(self.form).size
        of_keys = set() if is_cut else tensors_in(key_side(self.form))
        left, left_back = self.left.tiles(frame, numbers), self.left_back.tiles(frame, numbers)
        prepared, reads = self.prepared.load(frame, numbers), self._cotangents(seeds, frame, numbers)
        gradients = ChunkGradients(chunk, seeds, prepared, left, left_back, reads)
        if side:
            seeds.takes_from_results = lambda name: (name in of_keys) == (side == "key")
        if side != "key":
            gradients.of_values()
        if side != "value":
            gradients.of_keys()

    def _judge(self) -> None:
        frame = Frame(Writer(self.draft), {})
        found = frame.tiles.value(0)
        for flags in (flags for flags in self.flags if flags.is_used):
            found = frame.tiles("or", found, flags.any_set(frame, _FLAGS))
        self.verdict.store(frame, {}, [("untrusted", found)])
        frame.writer.finish("judge", "Whether a chunk was unstable, or a walk ended on what is not finite.", 8, 1)
