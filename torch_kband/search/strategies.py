"""The kinds of change that the bandit chooses among, and what each does to a schedule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_kband.lower.schedule import Schedule, Space


@dataclass(frozen=True)
class Strategy:
    resource: str | None  # "sm", "dram" or "l2": what it needs to spare; None if it changes the work itself
    moves: tuple[tuple[str, ...], ...]  # the fields of one move step up or down together


# The first six names and their resources are KernelBand's. The seventh, and all the moves, are kband's.
STRATEGIES = {
    "tiling": Strategy(
        "l2",
        (
            *(("rows",), ("columns",), ("rows", "warps"), ("rows", "columns")),
            *(("side_rows",), ("side_columns",), ("terms",), ("span",)),
        ),
    ),
    "vectorization": Strategy("dram", (("warps",), ("side_warps",), ("assembly",))),
    "fusion": Strategy(
        "dram",
        (
            *(("values",), ("values", "warps"), ("segments",), ("values", "segments")),
            *(("hoist",), ("sink",), ("apart",), ("splits",), ("warp_splits",)),
        ),
    ),
    "access layout": Strategy("dram", (("heads_first",), ("transposed",), ("group",), ("descriptors",))),
    "pipeline": Strategy("sm", (("stages",), ("side_stages",), ("programs",), ("flatten",))),
    "reordering": Strategy("sm", (("max_registers",), ("side_registers",), ("halves",), ("two_blocks",))),
    "algorithm": Strategy(
        None,
        (("scan_by_dot",), ("exact_dots",), ("survey",), ("unroll",), ("two_trips",), ("fp8_dots",), ("reordered",)),
    ),
}
_FOOTPRINT_FIELDS = ("stages", "columns", "rows", "values", "terms", "side_stages", "side_columns", "side_rows")


def neighbours(space: Space, schedule: Schedule, strategy: str) -> list[Schedule]:
    """The schedules one move away."""
    choices = space.choices(schedule.lowering)
    found = [
        _stepped(schedule, fields, direction, choices) for fields in STRATEGIES[strategy].moves for direction in (1, -1)
    ]
    if strategy == "algorithm":
        found += [start for start in space.starts() if start.lowering != schedule.lowering]
    return [other for other in dict.fromkeys(found) if other != schedule]


def repairs(space: Space, schedule: Schedule) -> Iterator[Schedule]:
    """What to try for a schedule that failed: less on chip first, then other arithmetic."""
    choices = space.choices(schedule.lowering)
    yield _stepped(schedule, _FOOTPRINT_FIELDS, -1, choices)
    yield from (_stepped(schedule, (field,), -1, choices) for field in _FOOTPRINT_FIELDS)
    yield from neighbours(space, schedule, "algorithm")


def footprint(schedule: Schedule) -> int:
    """Grows with the shared memory that a schedule needs."""
    return schedule.stages * schedule.columns * schedule.rows * schedule.values * schedule.terms


def arithmetic(schedule: Schedule) -> tuple[object, ...]:
    """Schedules that agree on this round alike, so they tend to share a numeric fault."""
    choices = (schedule.scan_by_dot, schedule.exact_dots, schedule.two_trips, schedule.fp8_dots, schedule.reordered)
    return schedule.lowering, schedule.assembly, *choices


def _stepped(
    schedule: Schedule, fields: Sequence[str], direction: int, choices: Mapping[str, tuple[Any, ...]]
) -> Schedule:
    changes = {field: step(getattr(schedule, field), direction, choices.get(field, ())) for field in fields}
    return replace(schedule, **changes)


def step(value: Any, direction: int, values: tuple[Any, ...]) -> Any:
    if value not in values:  # a start may lie between the choices
        return values[0 if direction < 0 else -1] if values else value
    position = values.index(value) + direction
    return values[position] if 0 <= position < len(values) else value
