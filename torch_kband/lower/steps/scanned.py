"""The scanned lowering: steps that compose are taken a block of time at once, by an associative scan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Index, Load, Named, Output, Tensor
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.frame import Place, State, block_of
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.steps.components import written_out
from torch_kband.lower.steps.composition import MOST_COUPLED, Composable, levels
from torch_kband.lower.steps.independence import MAX_STATE, Walk, own_indices, padded_size, power_below, walks
from torch_kband.lower.steps.state_frame import LANE, StateFrame, lane_sizes
from torch_kband.lower.writer import KernelDraft, cdiv
from torch_kband.region.graph import TensorSpec
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_PROGRAMS = 256  # that fill a GPU
_TILE = 2048  # entries of all carries together, over a block of time
_MOST_SEGMENTS = 64
_WIDEST = 256  # entries of the state along mixed indices
_MOST_SCANS = 8
_POWERS = tuple(2**n for n in range(13))

Summaries = dict[Composable, list[Load]]  # where the composed steps of each segment are stored


class Scanned:
    """Raises `Unsupported` unless every step composes.

    Of a schedule, `rows` are the steps in a block, `values` the independent channels of a program, and `segments` the
    programs that share the time axis.
    """

    def __init__(self, form: Recurrence, arithmetic: Arithmetic) -> None:
        parts = [written_out(walk, MOST_COUPLED) or walk for walk in walks(form)]
        if any(len(walk.form.carries) > _MOST_SCANS or walk.widest > _WIDEST for walk in parts):
            raise Unsupported("the state is too large to hold for a block of time")
        self._levels = {walk: levels(walk.form) for walk in parts}
        self._main = max(parts, key=lambda walk: walk.channels * walk.state_entries)

    def starts(self) -> list[Schedule]:
        walk = self._main
        time, room = walk.form.time, max(_TILE // padded_size(walk.widest), 16)
        varying = [x for x in (*walk.step_loads, *walk.targets) if time in x.free and not x.tensor.is_buffer]
        along = [any(n == 1 and time in p.free for p, n in zip(x.indices, x.tensor.spec.strides)) for x in varying]
        guesses = []
        for lanes, warps in ((1, 4), (4, 4), (2, 1)) if 2 * sum(along) > len(along) else ((32, 4), (16, 1), (64, 4)):
            lanes = min(lanes, padded_size(walk.channels), max(room // 16, 1))
            rows = min(max(room * warps // 4 // lanes, 16), 1024, max(padded_size(time.extent), 16))
            # Segments read the inputs once more for each level, so they must bring many more programs.
            spare = min(_PROGRAMS // cdiv(walk.channels, lanes), time.extent // (4 * rows), _MOST_SEGMENTS)
            segments = power_below(spare) if spare >= 4 else 1
            guesses.append(Schedule("scanned", rows=rows, values=lanes, warps=warps, segments=segments))
        guesses = list(dict.fromkeys([*guesses, replace(guesses[0], segments=1)]))
        return (
            guesses[:2] if walk.channels >= 16 * _PROGRAMS else guesses
        )  # with many channels, stepping does less work

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        extent, channels = self._main.form.time.extent, padded_size(self._main.channels)
        return {
            "rows": tuple(n for n in _POWERS if 8 <= n <= max(padded_size(extent), 16)),
            "values": tuple(n for n in _POWERS if n <= min(channels, 256)),
            "segments": tuple(n for n in _POWERS if n <= min(max(extent // 32, 1), _MOST_SEGMENTS)),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4, 6),
        }

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        for walk, found in self._levels.items():
            if schedule.rows * min(schedule.values, padded_size(walk.channels)) * walk.widest > 2 * MAX_STATE:
                raise Unsupported("a block of this size does not fit on chip")
            segment, summaries = Index("segment", schedule.segments if found else 1), Summaries()
            for level in found if segment.extent > 1 else ():
                summaries |= _Pass(draft, walk, schedule, segment, summaries).summarise(level)
            _Pass(draft, walk, schedule, segment, summaries).finish([step for level in found for step in level])


class _Pass:
    """One kernel, whose programs each walk along one segment of time."""

    def __init__(self, draft: KernelDraft, walk: Walk, schedule: Schedule, segment: Index, known: Summaries) -> None:
        self.draft, self.form, self.schedule, self.segment, self.known = draft, walk.form, schedule, segment, known
        self.stages = walk.stages(schedule.stages)
        self.axis = Axis(LANE - 1, "step", schedule.rows)
        lanes = lane_sizes(walk, schedule.values) | ({segment: 1} if segment.extent > 1 else {})
        self.frame = frame = StateFrame(draft, walk, lanes, schedule.columns)
        self.tiles = tiles = frame.tiles
        self.first, self.stop = tiles.value(0), frame.writer.length(self.form.time)
        if segment.extent > 1:
            span = tiles("mul", frame.writer.blocks(self.form.time, schedule.rows * segment.extent), schedule.rows)
            self.first = named(tiles("mul", frame.numbers[segment], span), "first")
            self.stop = named(tiles("minimum", tiles("add", self.first, span), self.stop), "stop")

    def summarise(self, level: Sequence[Composable]) -> Summaries:
        """Compose each segment's steps of one level. The carries of earlier levels are computed on the way."""
        frame, tiles = self.frame, self.tiles
        names = {step: [f"{step.carries[0].after.name}_sum{n}" for n in range(len(step.element))] for step in level}

        def one_block(start: Value, state: State) -> State:
            block, following = self._block(start, state, list(self.known))
            for step in level:
                whole = [self._last(start, value) for value in self._scan(block, step)]
                following |= zip(names[step], step.composed(tiles, [state[name] for name in names[step]], whole))
            return following

        state = self._initial(list(self.known))
        for step in level:
            axes = frame.axes(step.carries[0].before.free)
            state |= {name: tiles.broadcast(value, axes) for name, value in zip(names[step], step.identity)}
        state, summaries = self._loop(state, one_block), Summaries()
        for step in level:
            summaries[step] = [self._keep(state[name], own_indices(step.carries[0].before)) for name in names[step]]
        self._finish("summaries", "The steps of each segment of time, composed into one.")
        return summaries

    def finish(self, steps: Sequence[Composable]) -> None:
        def one_block(start: Value, state: State) -> State:
            block, following = self._block(start, state, steps)
            for output in self.form.outputs:
                block.store_once(output)
            return following

        state, tiles = self._loop(self._initial(steps), one_block), self.tiles
        last = self.frame.holding({x.before.tensor: state[x.before.tensor.name] for x in self.form.carries})
        number = self.frame.numbers.get(self.segment)
        for final in self.form.finals:
            last.store_once(final, number and tiles("eq", number, self.segment.extent - 1))
        self._finish("scanned", "A block of time at once: its steps are composed by a scan, and applied to the state.")

    def _finish(self, name: str, comment: str) -> None:
        schedule, name = self.schedule, self.draft.unused_name(name)
        self.frame.writer.finish(name, comment, schedule.warps, self.stages, schedule.max_registers)

    def _loop(self, state: State, body: Callable[[Value, State], State]) -> State:
        rows, stages = self.axis.size, self.stages
        trips = cdiv(self.form.time.extent, rows * self.segment.extent)
        return self.tiles.loop("t0", (self.first, self.stop, rows), state, body, trips, stages > 1, stages)

    def _keep(self, value: Value, indices: Sequence[Index]) -> Load:
        every, name = (self.segment, *indices), Named("summary", ())
        spec = TensorSpec.contiguous(tuple(index.extent for index in every), torch.float32)
        stage = Output(Load(Tensor(self.draft.unused_name("summary"), spec, True), every, torch.float32), name)
        self.draft.add_stage_buffer(stage)
        self.frame.knowing({name: value}).store_once(stage)
        return stage.target

    def _initial(self, steps: Sequence[Composable]) -> State:
        """The state at the start of this program's segment."""
        frame = self.frame
        state = {x.before.tensor.name: frame.as_state(x, x.initial) for step in steps for x in step.carries}

        def skip(number: Value, state: State) -> State:
            earlier = frame.at(self.segment, Place(number))
            for step in steps:
                names, element = [x.before.tensor.name for x in step.carries], list(map(earlier, self.known[step]))
                state |= zip(names, step.applied(self.tiles, [state[name] for name in names], element))
            return state

        if self.segment.extent == 1 or not steps:
            return state
        span = (0, frame.numbers[self.segment], 1)
        return self.tiles.loop("earlier", span, state, skip, self.segment.extent / 2, prefetch=True)

    def _block(self, start: Value, state: State, steps: Sequence[Composable]) -> tuple[StateFrame, State]:
        """A frame that holds the carries at every step of the block, and the state at its end."""
        tiles, time, following = self.tiles, self.form.time, State()
        block = self.frame.at(time, block_of(self.frame.writer, time, self.axis, start)).holding({})
        previous = tiles("maximum", tiles("sub", tiles.lanes(self.axis), 1), 0)
        for step in steps:
            entering = [state[carry.before.tensor.name] for carry in step.carries]
            for carry, old, new in zip(step.carries, entering, step.applied(tiles, entering, self._scan(block, step))):
                block.state[carry.after] = named(new, carry.after.name)
                shifted = tiles.gather(new, self.axis, previous)
                block.state[carry.before.tensor] = tiles("where", tiles("eq", tiles.lanes(self.axis), 0), old, shifted)
                following[carry.before.tensor.name] = self._last(start, new)
                if step.plus != "sum" and self._read_before(step):
                    # A scan rounds in its own order, and exp(old - new) must not exceed 1 however large both are.
                    block.state[carry.after] = block.as_state(carry, carry.update)
        return block, following

    def _read_before(self, step: Composable) -> bool:
        others = [x.update for x in self.form.carries if x not in step.carries] + [x.value for x in self.form.outputs]
        return any(load.tensor == step.carries[0].before.tensor for value in others for load in value.loads())

    def _scan(self, block: StateFrame, step: Composable) -> list[Value]:
        axes = block.axes(step.carries[0].before.free)
        element = [block.along(block(part), axes) for part in step.element]
        return self.tiles.scan_by(step.name, "Two steps in turn, as one.", step.composed, element, self.axis)

    def _last(self, start: Value, value: Value) -> Value:
        """At the block's last step before the end. Later lanes never reach earlier ones, whatever they hold."""
        tiles = self.tiles
        steps = tiles("minimum", tiles("sub", self.stop, start), self.axis.size)
        return self.frame.pick(value, self.axis, named(tiles("sub", steps, 1), "last"))
