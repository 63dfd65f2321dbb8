"""Schedules that won elsewhere, as further first guesses of a search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_kband.cache.entry import Entry
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Schedule, Space, Work

MOST_SEEDS = 3


@dataclass(frozen=True)
class _Seeded:
    space: Space
    seeds: tuple[Schedule, ...]

    def starts(self) -> list[Schedule]:
        return list(dict.fromkeys([*self.seeds, *self.space.starts()]))

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return self.space.choices(lowering)

    def build(self, schedule: Schedule) -> Kernel:
        return self.space.build(schedule)

    def work(self, schedule: Schedule) -> Work:
        return self.space.work(schedule)


def seeded(space: Space, entries: Sequence[Entry]) -> Space:
    """Only the schedules are taken. The kernels are derived again, and measured like any others."""
    schedules = (entry.schedule for entry in entries if entry.schedule and not (entry.text or entry.withdrawn))
    seeds = tuple(dict.fromkeys(filter(None, (_nearest(space, schedule) for schedule in schedules))))
    return _Seeded(space, seeds[:MOST_SEEDS]) if seeds else space


def _nearest(space: Space, stored: Mapping[str, Any]) -> Schedule | None:
    """Another release may have other lowerings and other choices."""
    start = next((start for start in space.starts() if start.lowering == stored.get("lowering")), None)
    if start is None:
        return None
    choices = space.choices(start.lowering).items()
    return replace(start, **{name: x for name, values in choices for x in values if x == stored.get(name, ...)})
