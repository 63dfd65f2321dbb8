"""The way out: walks forward in time that keep what the way back starts from."""

from collections.abc import Sequence

from torch_kband.formula.nodes import Index
from torch_kband.lower.backward.steps.frame import StepFrame, key
from torch_kband.lower.backward.steps.kept import KeptStates
from torch_kband.lower.backward.steps.route import Route
from torch_kband.lower.backward.steps.transfer import Transfer
from torch_kband.lower.backward.steps.walker import Walker
from torch_kband.lower.frame import State
from torch_kband.lower.steps.composition import Composable, levels
from torch_kband.tile.program import Value


class Outward:
    """Making one writes its functions."""

    def __init__(self, route: Route) -> None:
        self.route, schedule, form = route, route.schedule, route.walk.form
        self.starts, self.end = (
            KeptStates(route, "chunk_starts", route.chunks),
            KeptStates(route, "last_state", Index("last", 1)),
        )
        self.transfer = Transfer(route) if route.segment.extent > 1 and route.active else None
        self._composed: dict[Composable, KeptStates] = {}
        if not form.carries:
            return
        if schedule.hoist and route.segment.extent > 1:
            for level in levels(form):
                self._compose(level)
            self._from_composed()
        elif schedule.sink and self.transfer:
            self._in_turn(None)
            self._transfers_alone()
        else:
            self._in_turn(self.transfer)

    def _walker(self, by_segments: bool) -> Walker:
        """A long block hides the wait of a lone warp. Among many it only costs registers and compile time."""
        schedule = self.route.schedule
        if by_segments:
            return Walker(self.route, min(schedule.side_rows, 2 * schedule.rows, 16), schedule.stages, by_segments)
        return Walker(self.route, schedule.side_rows, schedule.side_stages, by_segments)

    def _in_turn(self, transfer: Transfer | None) -> None:
        walker, count = self._walker(False), self.route.segment.extent

        def one_segment(segment: Value, state: State) -> State:
            return self._segment(walker, segment, state, transfer)

        if count == 1:
            state = one_segment(walker.segment, walker.initial())
        else:
            state = walker.tiles.loop("segment", (0, count, 1), walker.initial(), one_segment, count)
        self.end.store(walker.frame, 0, state)
        comment = "One step after another, keeping the state at the start of each chunk."
        walker.finish("keep_states", comment, self.route.schedule.side_registers)

    def _transfers_alone(self) -> None:
        walker = self._walker(True)
        tiles, (first, _) = walker.tiles, walker.span(walker.segment)
        chunk = tiles("floordiv", tiles("minimum", first, tiles("sub", walker.length, 1)), self.route.chunk)
        self._segment(walker, walker.segment, self.starts.load(walker.frame, chunk), self.transfer, keeps=False)
        walker.finish("transfer", "What each segment of time does to the state's cotangent.", None)

    def _from_composed(self) -> None:
        walker = self._walker(True)
        state = self._segment(walker, walker.segment, self._entering(walker), self.transfer)
        self.end.store(walker.frame, 0, state, walker.tiles("eq", walker.segment, self.route.segment.extent - 1))
        walker.finish("keep_states", "Along one segment of time, keeping the state at the start of each chunk.", None)

    def _segment(
        self, walker: Walker, segment: Value, state: State, transfer: Transfer | None, keeps: bool = True
    ) -> State:
        def one_block(start: Value, state: State) -> State:
            for number, frame in enumerate(walker.steps(start)):
                if keeps and number % self.route.chunk == 0:
                    self._keep(walker, frame, walker.tiles("add", start, number), state)
                step = frame.entering(state, taped=transfer is not None)
                state = step.advance() | (transfer.extended(step, state) if transfer else {})
            return state

        following = walker.loop(
            walker.span(segment), state | (transfer.of_no_step(walker.frame) if transfer else {}), one_block
        )
        if transfer:
            transfer.kept.store(walker.frame, segment, following)
        return {name: following[name] for name in state}

    def _keep(self, walker: Walker, frame: StepFrame, time: Value, state: State) -> None:
        tiles, chunk = walker.tiles, self.route.chunk
        is_due = (
            tiles("eq", tiles("mod", time, chunk), 0) if chunk > walker.rows else frame.places[walker.form.time].valid
        )
        self.starts.store(walker.frame, tiles("floordiv", time, chunk), state, is_due)

    def _compose(self, level: Sequence[Composable]) -> None:
        """Each segment's steps of one level, as one step. The carries of earlier levels are computed on the way."""
        walker = self._walker(True)
        tiles, state = walker.tiles, self._entering(walker)

        def one_block(start: Value, state: State) -> State:
            for frame in walker.steps(start):
                step = frame.entering(state)
                state, valid = state | step.advance(), step.places[walker.form.time].valid
                for part in level:
                    old = [state[name] for name in _names(part)]
                    new = part.composed(tiles, old, list(map(step, part.element)))
                    state |= {name: tiles.masked(valid, x, y) for name, x, y in zip(_names(part), new, old)}
            return state

        for part in level:
            axes = walker.frame.axes(part.carries[0].before.free)
            state |= {name: tiles.broadcast(value, axes) for name, value in zip(_names(part), part.identity)}
        state = walker.loop(walker.span(walker.segment), state, one_block)
        like = {name: part.carries[0] for part in level for name in _names(part)}
        kept = KeptStates(self.route, "summaries", self.route.segment, like)
        kept.store(walker.frame, walker.segment, state)
        self._composed |= dict.fromkeys(level, kept)
        walker.finish("compose", "The steps of each segment of time, composed into one.", None)

    def _entering(self, walker: Walker) -> State:
        """The carries of the composed levels at the start of this program's segment."""

        def skip(segment: Value, state: State) -> State:
            for part, kept in self._composed.items():
                names, summary = list(map(key, part.carries)), kept.load(walker.frame, segment)
                element = [summary[name] for name in _names(part)]
                state |= zip(names, part.applied(walker.tiles, [state[name] for name in names], element))
            return state

        initial = walker.initial()
        state = {key(carry): initial[key(carry)] for part in self._composed for carry in part.carries}
        return walker.across(walker.segment, state, skip)


def _names(part: Composable) -> list[str]:
    return [f"{part.carries[0].after.name}_sum{number}" for number in range(len(part.element))]
