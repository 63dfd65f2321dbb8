"""The kernels that can be derived for a region: its lowerings, their schedules, and first guesses among them."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from torch_kband.formula.nodes import Reduce
from torch_kband.kernel.plan import Kernel
from torch_kband.lift.lifter import lift
from torch_kband.lower import chunked, streamed
from torch_kband.lower.columns import needs_survey
from torch_kband.lower.factorise import factorise
from torch_kband.lower.mask import find_mask
from torch_kband.lower.pairwise import recognise
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule, Work
from torch_kband.lower.writer import KernelDraft, tile_size
from torch_kband.region.graph import Region

# rows, columns, warps, stages
_STREAMED_TILES = ((128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3), (128, 128, 8, 3), (64, 128, 4, 3), (64, 32, 4, 2))
# chunk, values, warps, stages
_CHUNKED_TILES = ((64, 32, 4, 3), (64, 64, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3), (64, 16, 4, 3), (128, 32, 4, 2))
_TILE_BYTES = 96 * 1024  # of operand tiles in flight, which leaves room in shared memory for the rest


class DerivedSpace:
    """Raises `Unsupported` if the region has no kernel."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.formula = lift(region)
        self.shape = shape = recognise(self.formula)
        self.recurrent = factorise(shape)
        self._drafts: dict[Schedule, KernelDraft] = {}
        self._values = tile_size(shape.channel.extent) if shape.channel else 16
        dots = (node for sweep in shape.sweeps for node in sweep.weight.walk() if isinstance(node, Reduce))
        self._features = sum(tile_size(dot.index.extent) for dot in set(dots))
        masks = [(find_mask(shape, sweeps, read_inputs=True), sweeps[0].column) for sweeps in streamed.passes(shape)]
        self._surveyed = [mask.live for mask, column in masks if needs_survey(mask, shape.row, column)]
        self.build(self.starts()[0])

    def starts(self) -> list[Schedule]:
        shape, choices = self.shape, self.choices("streamed")
        # A survey pays when programs share it, or when it reads a vector.
        shared = all(not {*shape.batch, shape.row} <= live.free or not live.reads_data for live in self._surveyed)
        first = Schedule("streamed", values=min(self._values, 128), survey=bool(self._surveyed) and shared)
        first = replace(first, scan_by_dot="scan_by_dot" in choices)
        schedules = [
            self._shrunk(replace(first, rows=rows, columns=columns, warps=warps, stages=stages))
            for rows, columns, warps, stages in _STREAMED_TILES
        ]
        schedules += [replace(schedules[0], heads_first=True), replace(schedules[2], heads_first=True)]
        if self._surveyed:
            schedules.append(replace(schedules[0], survey=not first.survey))
        if self.recurrent:
            schedules[2:] = []
            schedules[:0] = [
                self._shrunk(
                    Schedule("chunked", rows=size, values=min(values, self._values), warps=warps, stages=stages)
                )
                for size, values, warps, stages in _CHUNKED_TILES
            ]
        return list(dict.fromkeys(schedules))

    def _shrunk(self, schedule: Schedule) -> Schedule:
        """Fewer stages and smaller tiles until they are likely to fit."""
        width = self.region.precision.itemsize * (self._features + schedule.values)
        field = "columns" if schedule.lowering == "streamed" else "rows"
        while getattr(schedule, field) * width * schedule.stages > _TILE_BYTES and getattr(schedule, field) > 16:
            smaller = {"stages": 2} if schedule.stages > 2 else {field: getattr(schedule, field) // 2}
            schedule = replace(schedule, **smaller)
        if schedule.rows * self._features * self.region.precision.itemsize > _TILE_BYTES // 2:
            return replace(schedule, rows=min(schedule.rows, 64), warps=4)
        return schedule

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        choices: dict[str, tuple[Any, ...]] = {
            "rows": (16, 32, 64, 128, 256),
            "values": tuple(size for size in (16, 32, 64, 128, 256) if size <= self._values),
            "warps": (2, 4, 8, 16),
            "stages": (1, 2, 3, 4, 5),
        }
        if self.region.precision.itemsize > 2:
            choices["exact_dots"] = (False, True)
        if lowering == "chunked":
            choices["segments"] = (1, 2, 4, 8, 16, 32)
        else:
            choices |= {"columns": (16, 32, 64, 128), "heads_first": (False, True), "max_registers": (None, 168, 128)}
            if self._surveyed:
                choices["survey"] = (False, True)
            if self.region.precision.itemsize == 2 and any(map(streamed.can_scan_by_dot, self.shape.running)):
                choices["scan_by_dot"] = (False, True)
        return choices

    def _draft(self, schedule: Schedule) -> KernelDraft:
        if schedule not in self._drafts:
            draft = KernelDraft(
                Arithmetic(self.region.precision.itemsize == 2, self.region.allow_tf32, schedule.exact_dots)
            )
            if schedule.lowering == "chunked" and self.recurrent:
                chunked.write(draft, self.recurrent, schedule)
            else:
                streamed.write(draft, self.shape, schedule)
            self._drafts[schedule] = draft
        return self._drafts[schedule]

    def build(self, schedule: Schedule) -> Kernel:
        return self._draft(schedule).kernel()

    def work(self, schedule: Schedule) -> Work:
        cost, specs = self._draft(schedule).cost, (*self.region.inputs, *self.region.output_specs)
        memory = sum(min(spec.span, prod(spec.shape)) * spec.dtype.itemsize for spec in specs)
        return Work(memory, cost.moved_bytes, cost.product_flops, cost.pointwise_flops)
