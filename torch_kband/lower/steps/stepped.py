"""The stepped lowering: a program holds its share of the state on chip, and takes one step after another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_kband.formula.nodes import Expr, Fold, Op, Output, Tensor
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.frame import Place, State
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import ALL_REGISTERS, Schedule
from torch_kband.lower.steps.block import Block, neighbours
from torch_kband.lower.steps.components import written_out
from torch_kband.lower.steps.hoist import hoistable, write_hoisted
from torch_kband.lower.steps.independence import MAX_STATE, Walk, padded_size, power_below, walks
from torch_kband.lower.steps.state_frame import SMALLEST_DOT, StateFrame, has_matrix, lane_sizes
from torch_kband.lower.writer import KernelDraft, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

_WARP = 32
_BUSY_THREADS = 2**16  # with this many, other warps hide the wait for memory
_BLOCK_OPERATIONS = 1400  # in one turn of the loop; more compile slowly and overflow the instruction cache
_TOGETHER = 4  # threads that share a row of inputs, at the least
_BLOCK_BYTES = 576  # that a thread holds of one block's inputs
_RESIDENT_BYTES = 136 * 1024  # of the matrices that stay on chip for all steps
_REGISTER_BYTES = 200 * 1024  # of those that fit in the registers of one large program
_PROGRAMS = 256  # that fill a GPU
_LONGEST_WRITTEN_OUT = 16
_INVARIANTS_OF_A_THREAD = 96
_POWERS = tuple(2**n for n in range(12))


class Stepped:
    """Raises `Unsupported` if the state does not fit on chip.

    Of a schedule, `rows` are the steps in one turn of the loop, `values` the independent channels of a program, and
    `columns` the terms that a sum over a matrix takes at a time.
    """

    def __init__(self, form: Recurrence, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        tiled = walks(form)
        self._walks = {False: tiled, True: [in_components(walk) for walk in tiled]}

    def _main(self, unroll: bool) -> Walk:
        return max(self._walks[unroll], key=lambda walk: (bool(walk.form.carries), walk.channels * walk.state_entries))

    def starts(self) -> list[Schedule]:
        tiled, unrolled = self._guesses(False), self._guesses(True)
        if self._main(True) is self._main(False):
            return tiled
        invariants = [load for load in self._main(True).step_loads if self._main(True).form.time not in load.free]
        first, second = (unrolled, tiled) if len(invariants) <= _INVARIANTS_OF_A_THREAD else (tiled, unrolled)
        return [first[0], second[0], *first[1:], *second[1:2]]

    def _guesses(self, unroll: bool) -> list[Schedule]:
        walk = self._main(unroll)
        base = Schedule("stepped", rows=1, columns=_terms(walk), unroll=unroll, hoist=bool(hoistable(walk)))
        return list(dict.fromkeys(_tiles(walk, base, self.arithmetic.narrow) if walk.mixed else _threads(walk, base)))

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        tiled, unrolled = self._main(False), self._main(True)
        most_lanes = min(max(padded_size(tiled.channels), _WARP), 512, MAX_STATE // max(tiled.state_entries, 1))
        choices: dict[str, tuple[Any, ...]] = {
            "rows": tuple(n for n in _POWERS if n <= min(2 * block_steps(tiled), 16 if tiled.mixed else 64)),
            "values": tuple(n for n in _POWERS if n <= most_lanes and (tiled.mixed or n >= SMALLEST_DOT)),
            "warps": (1, 2, 4, 8, 16),
            "stages": (1, 2, 3, 4, 6, 8),
            "max_registers": (64, 128, ALL_REGISTERS, None),
        }
        if unrolled is not tiled:
            choices["unroll"] = (False, True)
        if hoistable(tiled):
            choices["hoist"] = (False, True)
        if has_matrix(tiled):
            choices["columns"] = tuple(n for n in _POWERS if SMALLEST_DOT <= n <= max(_terms(tiled), 256))
            choices["exact_dots"] = (False,) if self.arithmetic.narrow else (False, True)
        return choices

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        for walk in self._walks[schedule.unroll]:
            rest = write_hoisted(draft, walk, schedule.side_warps) if schedule.hoist else walk
            _write_walk(draft, rest, replace(schedule, rows=min(schedule.rows, 2 * block_steps(rest))))


def in_components(walk: Walk) -> Walk:
    """Beside long mixed indices, only the very short ones are worth writing out."""
    longest = max((index.extent for index in walk.mixed), default=0)
    return written_out(walk, longest if longest <= _LONGEST_WRITTEN_OUT else 0) or written_out(walk, 4) or walk


def block_steps(walk: Walk) -> int:
    operations = sum(isinstance(node, Op) for node in walk.step_nodes) + 2 * len(walk.step_loads) + 1
    varying = (load for load in walk.step_loads if walk.form.time in load.free)
    loaded = sum(load.tensor.spec.dtype.itemsize * cdiv(walk.width(load), _TOGETHER) for load in varying)
    most = min(_BLOCK_OPERATIONS // operations, _BLOCK_BYTES // max(loaded, 1), 32)
    return power_below(most)


def _threads(walk: Walk, base: Schedule) -> list[Schedule]:
    """A thread for each channel."""
    steps = block_steps(walk)
    # Without a stated limit, the assembler saves registers for warps that are not there, and loads too late.
    pair = replace(base, rows=steps, values=2 * _WARP, warps=2, stages=4, max_registers=ALL_REGISTERS)
    single = replace(pair, values=_WARP, warps=1, stages=6)
    # Of a short block, two warps would get too few bytes each to copy them ahead.
    few = [single, pair] if steps < 8 or walk.channels <= _WARP else [pair, single]
    many = [replace(base, rows=min(steps, 8), values=4 * _WARP, warps=4, stages=3)]
    return many + few if walk.channels >= _BUSY_THREADS else few + many


def _tiles(walk: Walk, base: Schedule, narrow: bool) -> list[Schedule]:
    """The state lies across the threads of a program."""
    widest = walk.widest

    most_lanes = power_below(MAX_STATE // widest)

    def with_lanes(lanes: int, for_each_warp: int) -> Schedule:
        return replace(base, values=lanes, warps=min(padded_size(max(lanes * widest // for_each_warp, 1)), 8))

    if has_matrix(walk):
        weights = sum(map(walk.width, walk.step_loads))
        alone = replace(base, values=1, warps=min(padded_size(max(weights // 1024, 1)), 8))
        guesses = [alone, replace(alone, warps=4, columns=32)]
        if base.columns < _all_terms(walk) and 4 * weights <= _REGISTER_BYTES:
            guesses.insert(0, replace(alone, warps=16, columns=_all_terms(walk)))
        if most_lanes >= SMALLEST_DOT and walk.independent:
            preferred = walk.channels > _PROGRAMS or (narrow and base.columns == _all_terms(walk))
            guesses.insert(0 if preferred else 1, with_lanes(SMALLEST_DOT, 256))
        return guesses
    lanes = padded_size(max(min(256 // widest, walk.channels // _PROGRAMS), 1))
    first = with_lanes(lanes, 256)
    blocked = replace(first, rows=min(block_steps(walk), 8), stages=4)
    wider = with_lanes(min(4 * lanes, most_lanes), 512)
    return [replace(blocked, max_registers=ALL_REGISTERS), first, wider] if first.warps == 1 else [first, wider]


def _all_terms(walk: Walk) -> int:
    longest = max((node.index.extent for node in walk.step_nodes if isinstance(node, Fold)), default=1)
    return min(max(padded_size(longest), SMALLEST_DOT), _POWERS[-1])


def _terms(walk: Walk) -> int:
    """All of them, if the matrices can stay on chip."""
    itemsize = max((carry.after.spec.dtype.itemsize for carry in walk.form.carries), default=4)
    fits = itemsize * sum(map(walk.width, walk.step_loads)) <= _RESIDENT_BYTES
    return _all_terms(walk) if fits else 32


def _write_walk(draft: KernelDraft, walk: Walk, schedule: Schedule) -> None:
    form, steps = walk.form, schedule.rows if walk.form.carries or walk.form.outputs else 1
    lanes = min(schedule.values, power_below(MAX_STATE // max(map(walk.width, walk.targets))))
    frame = StateFrame(draft, walk, lane_sizes(walk, lanes), schedule.columns)
    tiles, length, beside = frame.tiles, frame.writer.length(form.time), neighbours(walk.step_loads)

    def tensors(state: State) -> dict[Tensor, Value]:
        return {carry.before.tensor: state[carry.before.tensor.name] for carry in form.carries}

    def advanced(state: State, place: Place, loaded: Mapping[Expr, Value]) -> tuple[StateFrame, State]:
        step = frame.at(form.time, place).knowing(loaded).holding(tensors(state))
        for carry in form.carries:
            step.state[carry.after] = named(step.as_state(carry, carry.update), carry.after.name)
        return step, {carry.before.tensor.name: step.state[carry.after] for carry in form.carries}

    def one_step(time: Value, state: State) -> State:
        step, state = advanced(state, Place(time), {})
        for output in form.outputs:
            step.store_once(output)
        return state

    def one_block(start: Value, state: State) -> State:
        block = Block(frame, start, steps, beside)
        kept: dict[Output, list[Value]] = {output: [] for output in form.outputs if block.stores_whole(output)}
        for number in range(steps):
            step, state = advanced(state, Place(start, offset=number), block.rows(number))
            for output in form.outputs:
                if output in kept:
                    kept[output].append(step(output.value))
                else:
                    step.store_once(output)
        for output, rows in kept.items():
            block.store(output.target, rows)
        return state

    state = {carry.before.tensor.name: frame.as_state(carry, carry.initial) for carry in form.carries}
    stages = walk.stages(schedule.stages)
    ahead, extent = stages > 1, form.time.extent
    if steps > 1:
        rest = named(tiles("sub", length, tiles("mod", length, steps)), "rest")
        state = tiles.loop("t0", (0, rest, steps), state, one_block, extent // steps, ahead, stages)
        state = tiles.loop("t", (rest, length, 1), state, one_step, extent % steps)
    else:
        state = tiles.loop("t", (0, length, 1), state, one_step, extent, ahead, stages)
    last = frame.holding(tensors(state))
    for final in form.finals:
        last.store_once(final)
    comment = "One step after another, with the state on chip."
    frame.writer.finish(draft.unused_name("stepped"), comment, schedule.warps, stages, schedule.max_registers)
