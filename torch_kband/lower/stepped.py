"""The stepped lowering: a program holds its share of the state on chip, and takes one step after another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_kband.formula.nodes import Expr, Fold, Op, Output, Tensor
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.components import written_out
from torch_kband.lower.frame import Place, State
from torch_kband.lower.independence import MAX_STATE, Walk, padded_size, walks
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.state_frame import SMALLEST_DOT, StateFrame, has_matrix, lane_sizes, unused_name
from torch_kband.lower.stepped_block import Block, neighbours
from torch_kband.lower.stepped_hoist import hoistable, write_hoisted
from torch_kband.lower.writer import KernelDraft
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

_WARP = 32
_BUSY_THREADS = 2**16  # with this many, other warps hide the wait for memory
_BLOCK_OPERATIONS = 1400  # in one turn of the loop; more compile slowly and overflow the instruction cache
_BLOCK_BYTES = 512  # that a thread holds of one block's inputs
_RESIDENT_BYTES = 128 * 1024  # of the matrices that stay on chip for all steps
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
        self._walks = {False: tiled, True: [_in_components(walk) for walk in tiled]}

    def _main(self, unroll: bool) -> Walk:
        return max(self._walks[unroll], key=lambda walk: (bool(walk.form.carries), walk.channels * walk.state_entries))

    def starts(self) -> list[Schedule]:
        tiled, unrolled = self._guesses(False), self._guesses(True)
        if self._main(True) is self._main(False):
            return tiled
        invariants = [load for load in self._main(True).step_loads if self._main(True).form.time not in load.free]
        first, second = (unrolled, tiled) if len(invariants) <= _INVARIANTS_OF_A_THREAD else (tiled, unrolled)
        return [*first[:2], *second[:2], *first[2:]]

    def _guesses(self, unroll: bool) -> list[Schedule]:
        walk = self._main(unroll)
        base = Schedule("stepped", rows=1, columns=self._terms(walk), unroll=unroll, hoist=bool(hoistable(walk)))
        return list(dict.fromkeys(_tiles(walk, base) if walk.mixed else _threads(walk, base)))

    def _terms(self, walk: Walk) -> int:
        """All of them, if the matrices can stay on chip."""
        entries = sum(walk.width(load) for load in walk.step_loads)
        fits = entries * (2 if self.arithmetic.narrow else 4) <= _RESIDENT_BYTES
        longest = max((node.index.extent for node in walk.step_nodes if isinstance(node, Fold)), default=1)
        return min(max(padded_size(longest), SMALLEST_DOT), _POWERS[-1]) if fits else 32

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        tiled, unrolled = self._main(False), self._main(True)
        most_lanes = min(max(padded_size(tiled.channels), _WARP), 512, MAX_STATE // max(tiled.state_entries, 1))
        choices: dict[str, tuple[Any, ...]] = {
            "rows": tuple(n for n in _POWERS if n <= (4 if unrolled.mixed else 2 * _block_steps(unrolled))),
            "values": tuple(n for n in _POWERS if n <= most_lanes and (tiled.mixed or n >= SMALLEST_DOT)),
            "warps": (1, 2, 4, 8, 16),
            "stages": (1, 2, 3, 4, 6, 8),
        }
        if unrolled is not tiled:
            choices["unroll"] = (False, True)
        if hoistable(tiled):
            choices["hoist"] = (False, True)
        if has_matrix(tiled):
            choices["columns"] = tuple(n for n in _POWERS if SMALLEST_DOT <= n <= max(self._terms(tiled), 256))
            choices["exact_dots"] = (False,) if self.arithmetic.narrow else (False, True)
        return choices

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        for walk in self._walks[schedule.unroll]:
            _write_walk(draft, write_hoisted(draft, walk, schedule.side_warps) if schedule.hoist else walk, schedule)


def _in_components(walk: Walk) -> Walk:
    """Beside long mixed indices, only the very short ones are worth writing out."""
    longest = max((index.extent for index in walk.mixed), default=0)
    return written_out(walk, longest if longest <= _WARP else 0) or written_out(walk, 4) or walk


def _block_steps(walk: Walk) -> int:
    operations = sum(isinstance(node, Op) for node in walk.step_nodes) + 2 * len(walk.step_loads) + 1
    varying = (load for load in walk.step_loads if walk.form.time in load.free)
    loaded = sum(load.tensor.spec.dtype.itemsize * walk.width(load) for load in varying)
    most = min(_BLOCK_OPERATIONS // operations, (_BLOCK_BYTES + 64) // max(loaded, 1), 32)
    return padded_size(max(most, 1) + 1) // 2


def _threads(walk: Walk, base: Schedule) -> list[Schedule]:
    """A thread for each channel."""
    steps = _block_steps(walk)
    shorter = max(steps // 2, 1)
    few = [
        replace(base, rows=steps, values=64, warps=2, stages=4),
        replace(base, rows=shorter, values=32, warps=1, stages=6),
    ]
    many = [replace(base, rows=min(shorter, 8), values=128, warps=4, stages=3)]
    return many + few if walk.channels >= _BUSY_THREADS else few[::-1] + many if walk.channels <= _WARP else few + many


def _tiles(walk: Walk, base: Schedule) -> list[Schedule]:
    """The state lies across the threads of a program."""
    widest = max(walk.state_entries, *map(walk.width, walk.targets))

    def with_lanes(lanes: int, entries: int, for_each_warp: int) -> Schedule:
        return replace(base, values=lanes, warps=min(padded_size(max(entries // for_each_warp, 1)), 8))

    if has_matrix(walk):
        weights = sum(map(walk.width, walk.step_loads))
        guesses = [with_lanes(1, max(weights, widest), 1024), replace(base, values=1, warps=4, columns=32)]
        if SMALLEST_DOT * widest <= MAX_STATE and walk.independent:
            guesses.insert(walk.channels <= 256, with_lanes(SMALLEST_DOT, max(SMALLEST_DOT * widest, 2048), 512))
        return guesses
    lanes = padded_size(max(min(512 // widest, walk.channels // 256), 1))
    wider = min(4 * lanes, padded_size(MAX_STATE // widest + 1) // 2)
    first = with_lanes(lanes, lanes * widest, 512)
    return [first, replace(first, rows=4), with_lanes(wider, wider * widest, 256)]


def _write_walk(draft: KernelDraft, walk: Walk, schedule: Schedule) -> None:
    form, steps = walk.form, schedule.rows if walk.form.carries or walk.form.outputs else 1
    lanes = min(schedule.values, padded_size(MAX_STATE // max(map(walk.width, walk.targets)) + 1) // 2)
    frame = StateFrame(draft, walk, lane_sizes(walk, lanes), schedule.columns)
    tiles, length, beside = frame.tiles, frame.writer.length(form.time), neighbours(walk)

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
    ahead, extent = schedule.stages > 1, form.time.extent
    if steps > 1:
        rest = named(tiles("sub", length, tiles("mod", length, steps)), "rest")
        state = tiles.loop("t0", (0, rest, steps), state, one_block, extent // steps, ahead, schedule.stages)
        state = tiles.loop("t", (rest, length, 1), state, one_step, extent % steps)
    else:
        state = tiles.loop("t", (0, length, 1), state, one_step, extent, ahead, schedule.stages)
    last = frame.holding(tensors(state))
    for final in form.finals:
        last.store_once(final)
    comment = "One step after another, with the state on chip."
    frame.writer.finish(unused_name(draft, "stepped"), comment, schedule.warps, schedule.stages, schedule.max_registers)
