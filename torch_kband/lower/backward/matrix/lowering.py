"""The chunked backward lowering: its first guesses and choices, and the order of its parts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.matrix.functions import BackwardFunctions
from torch_kband.lower.backward.matrix.gradients import key_side
from torch_kband.lower.backward.matrix.preparation import is_delicate
from torch_kband.lower.backward.matrix.reads import given_part
from torch_kband.lower.backward.steps.scanned import ScannedBackward
from torch_kband.lower.backward.steps.stepped import SteppedBackward
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.matrix.lowering import Chunked
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import ALL_REGISTERS, Schedule
from torch_kband.lower.steps.stepped import Stepped
from torch_kband.lower.writer import KernelDraft, tile_size

_LONG = Schedule("chunked", rows=64, columns=64, values=64, stages=4, hoist=True, transposed=True, scan_by_dot=True)
_SHORT = replace(_LONG, rows=32)
_OTHERS = (
    replace(_LONG, columns=32, max_registers=168),
    replace(_LONG, values=32, transposed=False, stages=3),
    replace(_SHORT, columns=32, side_warps=2),
)
_FEWEST_SEGMENTS = 8  # each walk is then taken two or three times, and no longer beside the other
_STATE_BYTES = 64 * 1024  # of one program's part of a state, beside which it holds as much of the cotangent
_MOST_VALUES = 256


class MatrixBackward:
    """Raises `Unsupported` unless the chunked lowering applies, and the stepped one as its last resort."""

    def __init__(self, form: Recurrence, wiring: Wiring, arithmetic: Arithmetic) -> None:
        self._forward, self._wiring = Chunked(form, arithmetic), wiring
        self._last_resort = SteppedBackward(form, wiring, arithmetic)
        self.form = matrix = given_part(self._forward.form, wiring)
        values, keys = tile_size(matrix.value.extent if matrix.value else 1), tile_size(matrix.key.extent)
        self._keys, fitting = keys, _STATE_BYTES // (self._forward.itemsize * keys)
        self._values = min(values, _MOST_VALUES, 1 << (fitting.bit_length() - 1))
        # All value channels add to the cotangent of a state that has none.
        self._is_whole = bool(matrix.value and any(matrix.value not in x.load.free for x in matrix.states))
        if (self._is_whole or matrix.across) and self._values < values:
            raise Unsupported("a sum along the value channels needs more of the state than fits on chip")

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        choices = {name: x for name, x in self._forward.choices().items() if name not in ("hoist", "sink")}
        choices["columns"] = tuple(size for size in (16, 32, 64, 128, 256) if size <= self._keys)
        choices |= {
            "apart": (False, True),
            "two_trips": (False, True),
            "side_registers": (None, ALL_REGISTERS, 168, 128),
        }
        return choices | ({"values": (self._values,)} if self._is_whole else {})

    def starts(self) -> list[Schedule]:
        form = self.form
        # A delicate state's tiles overflow the registers in a long chunk. One that is longer than the keys are many
        # mostly overwrites itself, which costs accuracy.
        is_short = any(is_delicate(form, x) or (x.is_coupled and self._keys < _LONG.rows) for x in form.states)
        first, second = (_SHORT, _LONG) if is_short else (_LONG, _SHORT)
        return list(dict.fromkeys(map(self._fitted, (first, *_OTHERS, second))))

    def _fitted(self, start: Schedule) -> Schedule:
        start, form = self._forward.fitted(start, self.choices(), self._bytes), self.form
        # Each block of keys would leave a share of the gradient of whatever a sum along all keys reads.
        has_sums = form.row_values or any(expr.depth for expr in key_side(form))
        columns = self._keys if has_sums else min(start.columns, self._keys)
        if columns > _LONG.columns > start.columns:  # but so many keys at once may spill, which can cost more
            start, columns = replace(start, max_registers=None), _LONG.columns
        if columns > _LONG.columns:  # further warps share the work of a short chunk, but repeat that of a long one
            start = replace(start, side_warps=4 if start.rows >= _LONG.rows else 8, side_registers=ALL_REGISTERS)
        return replace(
            start,
            columns=columns,
            segments=start.segments if start.segments >= _FEWEST_SEGMENTS else 1,
            apart=any(state.is_coupled and len(state.writes) > 1 for state in form.states),
        )

    def _bytes(self, schedule: Schedule) -> int:
        """Of shared memory, roughly. A program takes only one of the two walks."""
        values, rows, is_coarse, there, back = schedule.values, schedule.rows, self._forward.itemsize == 2, 0, 0
        for state in self.form.states:
            reads, writes, coupled = len(state.reads), len(state.writes), len(state.own_reads)
            keys = self._keys * (2 if is_coarse and is_delicate(self.form, state) else 1)
            there += keys * (writes + coupled) + rows * coupled * writes + values * state.sources
            back += keys * (writes + coupled) + rows * coupled**2 + (keys + values + rows * writes) * reads
        is_in_registers = schedule.transposed and values <= 64  # the state, as an operand
        copies = 2 if not is_coarse else 0 if is_in_registers else 1
        return self._forward.itemsize * (schedule.stages * rows * max(there, back) + copies * self._keys * values)

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        form, wiring, parts = self.form, self._wiring, self._forward.parts
        collector = Collector(draft, wiring)
        draft.learn_sizes(*filter(None, (wiring.cotangent(x.target) for x in (*form.outputs, *form.finals))))
        draft.learn_sizes(*form.operands())
        followed = [buffer.target.tensor for buffer in parts.buffers if buffer.target.kind == "float"]
        if parts.side and parts.buffers:
            side = Stepped(replace(parts.side, outputs=parts.buffers, finals=()), draft.arithmetic)
            side.write(draft, draft.inner(side.starts()[0]))
            for buffer in parts.buffers:
                draft.add_stage_buffer(buffer)
        for tensor in followed:
            collector.follow(tensor)
        schedule = replace(schedule, hoist=True, side_columns=self._values)
        functions = BackwardFunctions(
            draft, form, schedule, self._forward.operands(draft.arithmetic), wiring, collector
        )
        functions.write()
        if parts.side:
            cotangents = {**wiring.cotangents, **{tensor.name: collector.total(tensor) for tensor in followed}}
            back = _side_backward(parts.side, Wiring(cotangents, wiring.gradients), draft.arithmetic)
            back.write(draft, draft.inner(back.starts()[0]), collector=collector)
        collector.finish()
        self._last_resort.write(draft, draft.inner(self._last_resort.frugal()), skip=functions.is_trusted)


def _side_backward(side: Recurrence, wiring: Wiring, arithmetic: Arithmetic) -> SteppedBackward:
    try:
        return ScannedBackward(side, wiring, arithmetic)
    except Unsupported:
        return SteppedBackward(side, wiring, arithmetic)
