"""The chunked lowering's first guesses and choices."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

from torch_kband.formula.build import ONE
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Op
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.matrix.decay import logarithm
from torch_kband.lower.matrix.form import MatrixForm, recognise
from torch_kband.lower.matrix.functions import Functions
from torch_kband.lower.matrix.side import Parts, ways_to_part
from torch_kband.lower.precision import Arithmetic, Operands
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.steps.stepped import Stepped
from torch_kband.lower.writer import KernelDraft, cdiv, tile_size

_LONG = Schedule("chunked", rows=64, values=64, stages=4, hoist=True, transposed=True, scan_by_dot=True)
_SHORT = replace(_LONG, rows=32, side_warps=2)
_STARTS = (
    _SHORT,
    replace(_LONG, values=32, transposed=False, max_registers=168),
    replace(_SHORT, side_warps=1, stages=5),
    replace(_LONG, stages=3),
    replace(_LONG, max_registers=168, scan_by_dot=False),
    replace(_SHORT, side_warps=4, scan_by_dot=False),
)
_PROGRAMS = 128  # about what a large GPU runs at once
_LEAST_CHUNKS = 4  # in a segment
_SHARED_BYTES = 220 * 1024
_MAX_VALUES = 256


def _recognised(form: Recurrence) -> tuple[MatrixForm, Parts]:
    refusals = []
    for parts in ways_to_part(form):
        try:
            return recognise(parts.main), parts
        except Unsupported as error:
            refusals.append(error)
    raise refusals[0]


class Chunked:
    def __init__(self, form: Recurrence, arithmetic: Arithmetic) -> None:
        self.form, self.parts = _recognised(form)
        self._arithmetic = arithmetic
        self._values = tile_size(self.form.value.extent) if self.form.value else 16
        self._keys = tile_size(self.form.key.extent)
        self.itemsize = 2 if self.operands(arithmetic).dtype == "bfloat16" else 6  # float32 may be held in two parts
        is_too_large = self._values > _MAX_VALUES or self.itemsize * self._keys * self._values > _SHARED_BYTES
        if self.form.across and is_too_large:
            raise Unsupported("a reduction along the value channels needs more of the state than fits on chip")
        self._side = self.parts.side and Stepped(self.parts.side, arithmetic)

    def operands(self, arithmetic: Arithmetic) -> Operands:
        return arithmetic.operands(Op("add", tuple(self.form.operands()) or (ONE,)), unbounded=True)

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        form, sizes = self.form, (16, 32, 64, 128, _MAX_VALUES)
        choices: dict[str, tuple[Any, ...]] = {
            "rows": (16, 32, 64, 128),
            "values": (self._values,) if form.across else tuple(size for size in sizes if size <= self._values),
            "warps": (1, 2, 4, 8),
            "side_warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4, 5),
            "segments": (1, 2, 4, 8, 16, 32, 64),
            "max_registers": (None, 168, 128),
            "hoist": (False, True),
            "sink": (False, True) if form.outputs else (False,),
            "transposed": (False, True),
        }
        if not self._arithmetic.narrow:
            choices["exact_dots"] = (False, True)
        gates = [state.decay for state in form.states if form.key in state.decay.free]
        if self.operands(self._arithmetic).dtype == "bfloat16" and any(logarithm(x)[1] is ONE for x in gates):
            choices["scan_by_dot"] = (False, True)
        return choices

    def starts(self) -> list[Schedule]:
        return list(dict.fromkeys(self.fitted(start, self.choices(), self._bytes) for start in _STARTS))

    def fitted(
        self, start: Schedule, choices: Mapping[str, tuple[Any, ...]], shared_bytes: Callable[[Schedule], int]
    ) -> Schedule:
        form = self.form
        values = min(choices["values"], key=lambda size: abs(size - start.values))
        start = replace(start, values=values, scan_by_dot=start.scan_by_dot and "scan_by_dot" in choices)
        coupled = max(len(state.own_reads) for state in form.states)
        if coupled > 1:  # the work of the inverse grows with the cube of their number
            start = replace(start, rows=min(start.rows, 32 if coupled == 2 else 16))
        while shared_bytes(start) > _SHARED_BYTES and (start.rows > 16 or start.stages > 2):
            start = (
                replace(start, stages=start.stages - 1) if start.stages > 2 else replace(start, rows=start.rows // 2)
            )
        programs = prod(index.extent for index in form.batch) * cdiv(form.value.extent if form.value else 1, values)
        most = min(_PROGRAMS // programs, form.time.extent // (start.rows * _LEAST_CHUNKS))
        if coupled and 2 * self.itemsize * self._keys**2 > _SHARED_BYTES:  # what a segment does is a square of keys
            most = 1
        # A split does the state's work twice, so a half-empty GPU is not worth one.
        return replace(start, segments=max(n for n in choices["segments"] if n == 1 or 2 < n <= most))

    def _bytes(self, schedule: Schedule) -> int:
        """Of shared memory, roughly."""
        keys, width = self._keys, 0
        for state in self.form.states:
            reads, writes, coupled = len(state.reads), len(state.writes), len(state.own_reads)
            width += keys * (reads + writes + coupled) + schedule.values * state.sources
            width += schedule.rows * (reads * writes + coupled * state.sources)
        return self.itemsize * (schedule.stages * schedule.rows * width + 2 * keys * schedule.values)

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        form = self.form
        if self._side:
            self._side.write(draft, draft.inner(self._side.starts()[0]))
            for buffer in self.parts.buffers:
                draft.add_stage_buffer(buffer)
        draft.learn_sizes(*(output.target for output in (*form.outputs, *form.finals)), *form.operands())
        schedule = replace(schedule, hoist=schedule.hoist or schedule.sink)
        Functions(draft, form, schedule, self.operands(draft.arithmetic)).write()
