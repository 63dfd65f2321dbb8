"""The way back: from the last block to the first, recompute its steps and differentiate them in reverse."""

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index
from torch_kband.lower.backward.steps.frame import StepFrame, key
from torch_kband.lower.backward.steps.handover import Handover
from torch_kband.lower.backward.steps.kept import KeptStates
from torch_kband.lower.backward.steps.outward import Outward
from torch_kband.lower.backward.steps.route import LARGEST_TILE, Route
from torch_kband.lower.backward.steps.walker import Span, Walker
from torch_kband.lower.frame import Place, State
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


def write_walks(route: Route) -> None:
    _Homeward(route, Outward(route)).write()


class _Homeward(Walker):
    """Its loops carry the cotangent of each active carry, and the total of each steady value's cotangents."""

    def __init__(self, route: Route, outward: Outward) -> None:
        super().__init__(route, route.schedule.rows, route.schedule.stages, by_segments=True)
        self.outward, self.tag = outward, route.draft.unused_name("walk_back")
        self.apart = {index: (self.frame.numbers[index], size) for index, size in route.lanes.items()}
        self.plain = self.frame.knowing({})
        self.steady: dict[Value, tuple[StepFrame, Expr]] = {}
        self.frame.steady = self.steady
        self.totals = {leaf: f"steady{number}" for number, leaf in enumerate(self._steady_leaves())}
        if (entries := sum(leaf.elements for leaf in self.totals)) > LARGEST_TILE:
            raise Unsupported(
                f"the gradients of a step's weights have {entries} entries, and the limit is {LARGEST_TILE}"
            )

    def initial(self) -> State:
        return {key(carry): self.plain.as_state(carry, carry.initial) for carry in self.form.carries}

    def write(self) -> None:
        route, tiles = self.route, self.tiles
        carried = self._at_the_end() | {name: tiles.broadcast(0.0, leaf.axes) for leaf, name in self.totals.items()}
        if route.active or self.form.outputs:
            carried = self._along(self.span(self.segment), carried)
        self._at_the_start(carried)
        self.finish("walk_back", "From the last step to the first, recomputing states.", route.schedule.max_registers)

    def _steady_leaves(self) -> list[Value]:
        """Those that a gradient reaches, found by a trial step whose code nothing uses."""
        step = self.frame.at(self.form.time, Place(self.tiles.value(0))).entering(self.initial(), taped=True)
        step.advance()
        self._seed(step, self._cotangents(step, {}))
        return list(step.record.pull(self.steady))

    def _cotangents(self, step: StepFrame, found: dict[Value, Value]) -> State:
        return {name: found.get(leaf) or self.tiles.broadcast(0.0, leaf.axes) for leaf, name in step.leaves.items()}

    def _seed(self, step: StepFrame, carried: State) -> None:
        for carry in self.route.active:
            step.record.seed(step.state[carry.after], carried[key(carry)], *step.inside(carry.before))
        for output in self.form.outputs:
            step.seed(output)

    def _finals(self, only_if: Value | None = None) -> StepFrame:
        last = self.plain.entering(self.outward.end.load(self.plain, 0), taped=True)
        for final in self.form.finals:
            last.seed(final, only_if)
        return last

    def _at_the_end(self) -> State:
        """The cotangents after the last step of this program's segment."""
        tiles, last, count = self.tiles, self._finals(), self.route.segment.extent
        carried, transfer = self._cotangents(last, last.record.pull(last.leaves)), self.outward.transfer
        if not transfer:
            return carried

        def skip(passed: Value, later: State) -> State:
            return transfer.applied(self.plain, tiles("sub", count - 1, passed), later)

        return self.across(tiles("sub", count - 1, self.segment), carried, skip)

    def _along(self, span: Span, carried: State) -> State:
        tiles, route, chunk, starts = self.tiles, self.route, self.route.chunk, self.outward.starts
        if chunk == self.rows:

            def from_start(start: Value, carried: State) -> State:
                return self._block(start, starts.load(self.plain, tiles("floordiv", start, chunk)), carried)

            return self.loop(span, carried, from_start, backwards=True)
        scratch = KeptStates(route, "block_starts", Index("block", chunk // self.rows), by_segment=True)

        def one_chunk(first: Value, carried: State) -> State:
            own = first, named(tiles("minimum", tiles("add", first, chunk), self.length), "chunk_stop")

            def slot(start: Value) -> Value:
                return tiles("floordiv", tiles("sub", start, first), self.rows)

            def refill(start: Value, state: State) -> State:
                scratch.store(self.plain, slot(start), state)
                for frame in self.steps(start):
                    state = frame.entering(state).advance()
                return state

            def from_scratch(start: Value, carried: State) -> State:
                return self._block(start, scratch.load(self.plain, slot(start)), carried)

            self.loop(own, starts.load(self.plain, tiles("floordiv", first, chunk)), refill, within=chunk)
            tiles.barrier()
            carried = self.loop(own, carried, from_scratch, backwards=True, within=chunk)
            tiles.barrier()
            return carried

        return self.loop(span, carried, one_chunk, backwards=True, steps=chunk)

    def _block(self, start: Value, state: State, carried: State) -> State:
        steps, handover = [], Handover(self.apart, self.tag)
        for frame in self.steps(start):
            steps.append(frame.entering(state, taped=True))
            state = steps[-1].advance()
        for step in reversed(steps):
            self._seed(step, carried)
            found = handover.take(step, step.leaves | self.totals)
            totals = {name: self.tiles("add", carried[name], found[leaf]) for leaf, name in self.totals.items()}
            carried = self._cotangents(step, found) | totals
        handover.close(steps[0])
        return carried

    def _at_the_start(self, carried: State) -> None:
        """The gradients of all that is read once: by steady values, initial states and final results."""
        is_first = self.tiles("eq", self.segment, 0) if self.by_segments else None
        last = self._finals(is_first)
        for carry in self.route.active:
            last.record.seed(
                last.as_state(carry, carry.initial), carried[key(carry)], *last.inside(carry.before), is_first
            )
        for leaf, name in self.totals.items():
            frame, expr = self.steady[leaf]
            last.record.seed(frame.taped(last.tape)(expr), carried[name], *frame.inside(expr))
        segments = {self.route.segment: (self.segment, 1)} if self.by_segments else {}
        Handover(self.apart | segments, (self.tag, "once")).take(last)
