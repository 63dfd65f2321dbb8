"""The backward kernels of any score matrix."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.stages import fill_stages, pull_stages
from torch_kband.lower.backward.streamed.forms import prepared
from torch_kband.lower.backward.streamed.gradients import by_column, can_survey, write_gradients
from torch_kband.lower.backward.streamed.loss import loss_of
from torch_kband.lower.backward.streamed.results import can_ride
from torch_kband.lower.backward.streamed.tiling import FIRST, fitted
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.columns import masks_to_survey, survey_pays
from torch_kband.lower.pairwise import Pairwise
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft

_STARTS = (
    FIRST,
    replace(FIRST, two_trips=True, side_columns=32),
    replace(FIRST, columns=32, stages=4, max_registers=168, side_columns=32, side_stages=4, side_registers=168),
    replace(FIRST, rows=128, warps=8, side_rows=128, side_warps=8),
)
# A running sum and its slope keep several more tiles live.
_RUNNING_STARTS = (
    replace(FIRST, columns=32, side_columns=32),
    replace(FIRST, columns=32, stages=2, max_registers=168, side_columns=16),
    replace(FIRST, columns=16, max_registers=168, side_columns=16, side_registers=168),
)


class StreamedBackward:
    def __init__(self, form: Pairwise, wiring: Wiring, arithmetic: Arithmetic) -> None:
        self._form, self._wiring, self._narrow = form, wiring, arithmetic.narrow
        self._loss = loss_of(prepared(form), wiring)
        shape = self._loss.shape
        may_survey = can_survey(shape, lambda load: load.tensor.name in wiring.gradients)
        self._surveyed = masks_to_survey(shape, by_column(shape.sweeps)) if may_survey else []

    def starts(self) -> list[Schedule]:
        shape = self._loss.shape
        survey = survey_pays(shape, self._surveyed)
        starts: tuple[Schedule, ...] = _RUNNING_STARTS if shape.running else _STARTS
        if len(shape.sweeps) == 1 and not shape.running:  # so few values are live that a third program fits on an SM
            starts = (replace(FIRST, side_registers=168), *starts)
        schedules = [replace(start, survey=survey, scan_by_dot="scan_by_dot" in self.choices()) for start in starts]
        if self._surveyed:
            schedules.append(replace(schedules[0], survey=not survey))
        if not can_ride(shape):
            schedules = [replace(schedule, two_trips=False) for schedule in schedules]
        return list(dict.fromkeys(fitted(schedule, shape, self._narrow) for schedule in schedules))

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        shape, flag = self._loss.shape, (False, True)
        choices: dict[str, tuple[Any, ...]] = {
            **dict.fromkeys(("rows", "columns", "side_rows", "side_columns"), (16, 32, 64, 128)),
            **dict.fromkeys(("warps", "side_warps"), (4, 8)),
            **dict.fromkeys(("stages", "side_stages"), (1, 2, 3, 4)),
            **dict.fromkeys(("max_registers", "side_registers"), (None, 168, 128)),
            **dict.fromkeys(("heads_first", "apart"), flag),
        }
        optional = {
            "two_trips": can_ride(shape),
            "survey": bool(self._surveyed),
            "scan_by_dot": self._narrow and bool(shape.running),
            "exact_dots": not self._narrow,
        }
        return choices | {name: flag for name, applies in optional.items() if applies}

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        collector = Collector(draft, self._wiring)
        fill_stages(draft, self._form, collector)
        write_gradients(draft, self._loss, collector, schedule, "backward")
        pull_stages(draft, self._form, collector)
        collector.finish()
