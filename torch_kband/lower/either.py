"""Two spaces of kernels for one region."""

from collections.abc import Mapping
from typing import Any

from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import RegionSpace, Schedule, Work

_STARTS_OF_THE_OTHER = 3


class TiledOr:
    """The tiled kernels, and as runners-up those of a space with other lowerings."""

    def __init__(self, tiled: RegionSpace, other: RegionSpace) -> None:
        self.region, self._tiled, self._other = tiled.region, tiled, other

    def _of(self, lowering: str) -> RegionSpace:
        return self._tiled if lowering == "tiled" else self._other

    def starts(self) -> list[Schedule]:
        return self._tiled.starts() + self._other.starts()[:_STARTS_OF_THE_OTHER]

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return self._of(lowering).choices(lowering)

    def build(self, schedule: Schedule) -> Kernel:
        return self._of(schedule.lowering).build(schedule)

    def work(self, schedule: Schedule) -> Work:
        return self._of(schedule.lowering).work(schedule)

    def inner_schedules(self, schedule: Schedule) -> list[Schedule]:
        return self._of(schedule.lowering).inner_schedules(schedule)

    def build_alike(self, schedule: Schedule, inner: list[Schedule]) -> Kernel:
        return self._of(schedule.lowering).build_alike(schedule, inner)

    @property
    def length(self) -> int:
        return self._tiled.length

    def stretched(self, length: int) -> dict[int, int]:
        return self._tiled.stretched(length)
