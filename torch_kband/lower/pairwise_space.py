"""The kernels that can be derived for a score matrix: its lowerings, their schedules, and first guesses among them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from torch_kband.formula.errors import Unsupported
from torch_kband.lift.lifter import lift
from torch_kband.lower import chunked, streamed
from torch_kband.lower.columns import masks_to_survey, survey_pays
from torch_kband.lower.factorise import factorise
from torch_kband.lower.lowerings import Lowering, LoweringSpace
from torch_kband.lower.pairwise import Pairwise, recognise
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft, cdiv, tile_size
from torch_kband.region.graph import Region

_STREAMED_STARTS = (
    Schedule("streamed", rows=64, columns=64, warps=4, heads_first=True),
    Schedule("streamed", rows=128, columns=64, warps=4, max_registers=168, heads_first=True),
    Schedule("streamed", rows=128, columns=64, warps=8, heads_first=True),
    Schedule("streamed", rows=64, columns=32, warps=4, max_registers=128, heads_first=True),
    Schedule("streamed", rows=64, columns=64, warps=4, max_registers=128),
    Schedule("streamed", rows=128, columns=64, warps=8),
    Schedule("streamed", rows=128, columns=128, warps=8),
    Schedule("streamed", rows=64, columns=128, warps=4),
    Schedule("streamed", rows=64, columns=32, warps=4, stages=2),
)
_CHUNKED_STARTS = (
    Schedule("chunked", rows=64, values=32, warps=4, stages=4),
    Schedule("chunked", rows=64, values=64, warps=4, segments=4, hoist=True, side_stages=4),
    Schedule("chunked", rows=128, values=64, warps=8, stages=4, segments=2),
    Schedule("chunked", rows=64, values=64, warps=4, segments=4, hoist=True, side_stages=4, transposed=True),
    Schedule("chunked", rows=64, values=64, warps=4, stages=6, segments=2, transposed=True),
    Schedule("chunked", rows=64, values=64, warps=4, segments=4, transposed=True),
    Schedule("chunked", rows=64, values=64, stages=2, segments=6, hoist=True, side_stages=3, max_registers=168),
    Schedule("chunked", rows=128, values=32, warps=4),
    Schedule("chunked", rows=64, values=16, warps=4),
)
_HEADS = 64  # in the whole batch, that these suit. Fewer get more segments, where those join summaries
# Shared memory for the tiles of columns in flight, and for the rows that stay.
_COLUMN_BYTES, _ROW_BYTES = 128 * 1024, 64 * 1024


class _Tiling:
    """What both lowerings choose among, and what fits."""

    def __init__(self, shape: Pairwise, arithmetic: Arithmetic) -> None:
        self._shape, self._narrow = shape, arithmetic.narrow
        self._values = tile_size(shape.channel.extent) if shape.channel else 16
        self._features = sum(tile_size(dot.index.extent) for dot in shape.dots)

    def choices(self) -> dict[str, tuple[Any, ...]]:
        choices: dict[str, tuple[Any, ...]] = {
            "rows": (16, 32, 64, 128, 256),
            "values": tuple(size for size in (16, 32, 64, 128, 256) if size <= self._values),
            "warps": (2, 4, 8, 16),
            "stages": (1, 2, 3, 4, 5, 6, 8),
            "max_registers": (None, 168, 128),
        }
        return choices if self._narrow else choices | {"exact_dots": (False, True)}

    def _fitted(self, schedules: Iterable[Schedule]) -> list[Schedule]:
        return list(dict.fromkeys(map(self._shrunk, schedules)))

    def _shrunk(self, schedule: Schedule) -> Schedule:
        """Fewer stages and smaller tiles, until they are likely to fit."""
        itemsize = 2 if self._narrow else 8  # a float32 operand is kept as two TF32 parts
        field, limit, copies = "columns", _COLUMN_BYTES, 1
        if schedule.lowering == "chunked":  # queries pass through too, and keys may do so in two layouts
            field, limit, copies = "rows", _COLUMN_BYTES + _ROW_BYTES, 3 if schedule.scan_by_dot else 2
        width = itemsize * (copies * self._features + schedule.values)
        while getattr(schedule, field) * width * schedule.stages > limit and getattr(schedule, field) > 16:
            halved: dict[str, Any] = {field: getattr(schedule, field) // 2}
            schedule = replace(schedule, **({"stages": min(schedule.stages - 1, 4)} if schedule.stages > 2 else halved))
        while schedule.rows * self._features * itemsize > _ROW_BYTES and schedule.rows > 16:
            schedule = replace(schedule, rows=schedule.rows // 2)
        schedule = replace(schedule, side_stages=min(schedule.side_stages, schedule.stages + 1))
        return schedule if schedule.rows > 64 else replace(schedule, warps=4)


class StreamedPairs(_Tiling):
    def __init__(self, shape: Pairwise, arithmetic: Arithmetic) -> None:
        super().__init__(shape, arithmetic)
        self._surveyed = masks_to_survey(shape, streamed.passes(shape))
        self._can_stop = any(streamed.can_stop(shape, sweeps) for sweeps in streamed.passes(shape))

    def starts(self) -> list[Schedule]:
        survey = survey_pays(self._shape, self._surveyed)
        by_dot, values = "scan_by_dot" in self.choices(), min(self._values, 128)
        schedules = [
            replace(start, values=values, survey=survey, scan_by_dot=by_dot, early_stop=self._can_stop)
            for start in _STREAMED_STARTS
        ]
        if self._surveyed:
            schedules.append(replace(schedules[0], survey=not survey))
        return self._fitted(schedules)

    def choices(self) -> dict[str, tuple[Any, ...]]:
        choices = super().choices() | {"columns": (16, 32, 64, 128), "heads_first": (False, True)}
        if self._surveyed:
            choices["survey"] = (False, True)
        if self._can_stop:
            choices["early_stop"] = (False, True)
        if self._narrow and any(map(streamed.can_scan_by_dot, self._shape.running)):
            choices["scan_by_dot"] = (False, True)
        return choices

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        streamed.write(draft, self._shape, schedule)


class ChunkedPairs(_Tiling):
    def __init__(self, shape: Pairwise, arithmetic: Arithmetic) -> None:
        super().__init__(shape, arithmetic)
        if (form := factorise(shape)) is None:
            raise Unsupported("the weights do not factorise")
        self._form = form

    def starts(self) -> list[Schedule]:
        offered, heads = self.choices(), prod(index.extent for index in self._shape.batch)
        most = max(count for count in offered["segments"] if count <= max(cdiv(self._shape.row.extent, 128), 2))

        def adapted(start: Schedule) -> Schedule:
            hoist = start.hoist and "hoist" in offered
            segments = cdiv(start.segments, cdiv(self._values, 64))  # wider heads fill the card with their channels
            return replace(
                start,
                values=min(start.values, self._values),
                segments=min(segments * max(_HEADS // heads, 1), most) if hoist else segments,
                hoist=hoist,
                transposed=start.transposed and "transposed" in offered,
                scan_by_dot=hoist and "scan_by_dot" in offered,
            )

        return self._fitted(map(adapted, _CHUNKED_STARTS))

    def choices(self) -> dict[str, tuple[Any, ...]]:
        return super().choices() | chunked.choices(self._form, self._narrow)

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        chunked.write(draft, self._form, schedule)


# The most promising first, and the most general last.
LOWERINGS: Mapping[str, Callable[[Pairwise, Arithmetic], Lowering]] = {
    "chunked": ChunkedPairs,
    "streamed": StreamedPairs,
}


class PairwiseSpace(LoweringSpace):
    starts_beside_chunked = 2  # short sequences are faster streamed

    def __init__(self, region: Region) -> None:
        shape = recognise(lift(region))
        super().__init__(region, shape, {name: partial(make, shape) for name, make in LOWERINGS.items()}, ())
