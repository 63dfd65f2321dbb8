"""One function of a backward kernel: its programs, and their loops over time."""

from collections.abc import Callable, Iterator

from torch_kband.lower.backward.steps.frame import StepFrame, key
from torch_kband.lower.backward.steps.route import Route
from torch_kband.lower.frame import Place, State
from torch_kband.lower.steps.block import Block, neighbours
from torch_kband.lower.writer import cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

Span = tuple[Value, Value]  # the first step, and the one after the last
Body = Callable[[Value, State], State]


class Walker:
    def __init__(self, route: Route, rows: int, stages: int, by_segments: bool) -> None:
        """If not `by_segments`, a program walks all of time."""
        self.route, self.form, self.rows, self.stages = route, route.walk.form, rows, route.walk.stages(stages)
        self.by_segments = by_segments and route.segment.extent > 1
        self.frame = frame = StepFrame(route, route.lanes | ({route.segment: 1} if self.by_segments else {}))
        self.tiles, self.length = frame.tiles, frame.writer.length(self.form.time)
        self.segment = frame.numbers.get(route.segment, self.tiles.value(0))
        self.beside = neighbours(route.walk.step_loads)
        if route.skip:
            self.tiles.exit_if(route.skip(frame.writer))

    def initial(self) -> State:
        return {key(carry): self.frame.as_state(carry, carry.initial) for carry in self.form.carries}

    def span(self, segment: Value) -> Span:
        """It starts a chunk and a block of every function. The last segments may be empty."""
        tiles, route = self.tiles, self.route
        if route.segment.extent == 1:
            return tiles.value(0), self.length
        unit = max(route.chunk, route.schedule.side_rows)
        steps = tiles("mul", self.frame.writer.blocks(self.form.time, unit * route.segment.extent), unit)
        first = named(tiles("mul", segment, steps), "first")
        return first, named(tiles("minimum", tiles("add", first, steps), self.length), "stop")

    def loop(
        self, span: Span, state: State, body: Body, backwards: bool = False, steps: int = 0, within: int = 0
    ) -> State:
        """Over the starts of blocks, or of so many `steps`, in a segment or `within` so many steps."""
        tiles, (first, stop), size = self.tiles, span, steps or self.rows
        last = tiles("mul", tiles("floordiv", tiles("sub", stop, 1), size), size)

        def turn(counter: Value, state: State) -> State:
            return body(
                named(tiles("sub", tiles("add", first, last), counter), "start") if backwards else counter, state
            )

        trips = cdiv(within or cdiv(self.form.time.extent, self.route.segment.extent), size)
        return tiles.loop("t0", (first, stop, size), state, turn, trips, self.stages > 1 and not steps, self.stages)

    def across(self, count: Value, state: State, body: Body) -> State:
        """Over so many other segments. Loads that are copied ahead make much code, so few are."""
        return self.tiles.loop("other", (0, count, 1), state, body, self.route.segment.extent / 2, len(state) <= 4)

    def steps(self, start: Value) -> Iterator[StepFrame]:
        """A frame for each step of a block. Those past the end are masked."""
        tiles, frame, time = self.tiles, self.frame, self.form.time
        if self.rows == 1:
            yield frame.at(time, Place(start))
            return
        block = Block(frame, start, self.rows, self.beside, [x.target for x in self.form.outputs], may_end=True)
        is_even = tiles("eq", tiles("mod", self.length, self.rows), 0)
        for number in range(self.rows):
            valid = tiles("or", tiles("lt", tiles("add", start, number), self.length), is_even) if number else None
            step = frame.at(time, Place(start, None, valid, number)).knowing(block.rows(number))
            step.block = block
            yield step

    def finish(self, name: str, comment: str, registers: int | None) -> None:
        name = self.route.draft.unused_name(name)
        self.frame.writer.finish(name, comment, self.route.schedule.warps, self.stages, registers)
