"""The stepped backward lowering, for any step: a program walks out along all of time, and another walks back."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from math import isqrt, prod
from typing import Any

from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.backward.collector import Collector, Skip
from torch_kband.lower.backward.steps.homeward import write_walks
from torch_kband.lower.backward.steps.route import Route, backward_walks
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import ALL_REGISTERS, Schedule
from torch_kband.lower.steps.independence import MAX_STATE, Walk, padded_size, power_below
from torch_kband.lower.steps.state_frame import SMALLEST_DOT, has_matrix, lane_sizes
from torch_kband.lower.steps.stepped import block_steps, in_components
from torch_kband.lower.writer import KernelDraft

_WARP = 32
_PROGRAMS = 256  # that fill a GPU
_HELD = 48  # entries of the state that a thread holds for the steps of a block
_STEADY_OF_A_THREAD = 48
_POWERS = tuple(2**n for n in range(11))


def chunk_length(steps: int, rows: int) -> int:
    """With about as many chunks as a chunk has blocks."""
    return max(power_below(isqrt(steps * rows)), 32)


class SteppedBackward:
    """Raises `Unsupported` if the state does not fit on chip.

    Of a schedule, `columns` are the steps between kept states and `values` the independent channels of a program.
    `rows` are the steps that the way back recomputes in registers, and the `side_` fields are for the way out.
    """

    name = "stepped"

    def __init__(self, form: Recurrence, wiring: Wiring, arithmetic: Arithmetic) -> None:
        self.wiring, self.arithmetic, self.time = wiring, arithmetic, form.time
        tiled = backward_walks(form, wiring)
        self._walks = {False: tiled, True: list(map(in_components, tiled))}

    def _main(self, unroll: bool) -> Walk | None:
        walks = self._walks[unroll]
        return max(walks, key=lambda walk: (bool(walk.form.carries), walk.channels * walk.state_entries), default=None)

    def starts(self) -> list[Schedule]:
        tiled, unrolled = self._main(False), self._main(True)
        if not (tiled and unrolled):
            return [Schedule(self.name)]
        first = self._guesses(tiled, False)
        if unrolled is tiled:
            return first
        second = self._guesses(unrolled, True)
        if sum(self.time not in load.free for load in unrolled.step_loads) <= _STEADY_OF_A_THREAD:
            first, second = second, first
        return [first[0], second[0], *first[1:2]]

    def frugal(self) -> Schedule:
        """The schedule with the least scratch memory, for a kernel that rarely runs."""
        walk = self._main(False)
        if not walk:
            return Schedule(self.name)
        schedule = self._tile(walk, self._sharing(walk, MAX_STATE // 2) or max(_WARP // walk.widest, 1))
        return replace(schedule, stages=1, side_stages=1)

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        tiled, unrolled = self._main(False), self._main(True)
        if not (tiled and unrolled):
            return {}
        most_lanes = min(max(padded_size(tiled.channels), _WARP), 512, MAX_STATE // tiled.widest)
        most_rows = min(2 * block_steps(tiled), 16 if tiled.mixed else 32)
        # A state of many entries is never kept for more than one step in 16.
        shortest = min(power_below(2 * tiled.widest), 16)
        choices: dict[str, tuple[Any, ...]] = {
            "rows": tuple(n for n in _POWERS if n <= most_rows),
            "side_rows": tuple(n for n in _POWERS if n <= most_rows),
            "columns": tuple(n for n in _POWERS if shortest <= n <= max(4 * isqrt(self.time.extent), 32)),
            "values": tuple(n for n in _POWERS if n <= most_lanes and (tiled.mixed or n >= SMALLEST_DOT)),
            "warps": (1, 2, 4, 8, 16),
            "stages": (1, 2, 3, 4, 6),
            "side_stages": (1, 2, 3, 4, 6, 8),
            "max_registers": (64, 128, ALL_REGISTERS, None),
        }
        if unrolled is not tiled:
            choices["unroll"] = (False, True)
        if has_matrix(tiled) and not self.arithmetic.narrow:
            choices["exact_dots"] = (False, True)
        return choices

    def write(
        self, draft: KernelDraft, schedule: Schedule, skip: Skip | None = None, collector: Collector | None = None
    ) -> None:
        """Where `skip` gives a true scalar, nothing is done. Whoever gives a `collector` finishes it."""
        own = collector or Collector(draft, self.wiring)
        for walk in self._walks[schedule.unroll]:
            most = 2 * block_steps(walk)
            fitted = replace(schedule, rows=min(schedule.rows, most), side_rows=min(schedule.side_rows, most))
            write_walks(Route(draft, walk, self.wiring, own, fitted, skip))
        if not collector:
            own.finish(skip)

    def _guesses(self, walk: Walk, unroll: bool) -> list[Schedule]:
        guesses = self._tiles(walk) if walk.mixed else self._threads(walk)
        return list(dict.fromkeys(replace(guess, unroll=unroll) for guess in guesses))

    def _threads(self, walk: Walk) -> list[Schedule]:
        """A thread for each channel."""
        steps, entries = block_steps(walk), max(walk.state_entries, 1)
        rows = power_below(min(steps // 2, _HELD // entries, 16))
        columns = rows if 2 * entries <= rows else chunk_length(self.time.extent, rows)
        pair = Schedule(self.name, rows, columns, 2 * _WARP, warps=2, stages=4, max_registers=ALL_REGISTERS)
        pair = replace(pair, side_rows=steps, side_stages=4, side_registers=ALL_REGISTERS)
        single = replace(pair, values=_WARP, warps=1, stages=6, side_stages=6)
        return [single, pair] if rows < 8 or walk.channels <= _WARP else [pair, single]

    def _tiles(self, walk: Walk) -> list[Schedule]:
        """The state lies across the threads of a program."""
        if has_matrix(walk):
            weights = sum(map(walk.width, walk.step_loads))
            alone = replace(self._tile(walk, 1), warps=min(padded_size(max(weights // 1024, 1)), 16))
            if not walk.independent or MAX_STATE // walk.widest < SMALLEST_DOT:
                return [alone]
            together = replace(self._tile(walk, SMALLEST_DOT), warps=min(max(alone.warps, 4), 8))
            return [together, alone] if walk.channels > _PROGRAMS else [alone, together]
        plain = padded_size(max(min(256 // walk.widest, walk.channels // _PROGRAMS), 1))
        return [self._tile(walk, self._sharing(walk, room) or plain) for room in (4096, 1024)]

    def _tile(self, walk: Walk, lanes: int) -> Schedule:
        warps = min(padded_size(max(lanes * walk.widest // 512, 1)), 8)
        return Schedule(self.name, 1, chunk_length(self.time.extent, 1), lanes, warps=warps, side_rows=1, side_stages=3)

    def _sharing(self, walk: Walk, room: int) -> int | None:
        """As many channels as fit, if they share a sequence: each further program leaves a share of its gradient."""
        sequences = [x for x in walk.step_loads if x.tensor.name in self.wiring.gradients and self.time in x.free]
        sharing = list(takewhile(lambda index: any(index not in x.free for x in sequences), lane_sizes(walk, 1)))
        channels = prod(padded_size(index.extent) for index in sharing)
        return min(channels, power_below(room // walk.widest)) if sharing else None
