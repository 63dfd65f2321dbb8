"""The kinds of change that the bandit chooses among, and what each does to a schedule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_kband.lower.schedule import Schedule, Space


@dataclass(frozen=True)
class Strategy:
    resource: str | None  # "sm", "dram" or "l2": what it needs to spare; None if it changes the work itself
    moves: tuple[tuple[str, ...], ...]  # the fields of one move step up or down together
    advice: str  # what an LLM is asked to do


def _moves(text: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(move.split("+")) for move in text.split())


# The first six names and their resources are KernelBand's. The seventh, and all the moves, are kband's.
STRATEGIES = {
    "tiling": Strategy(
        "l2",
        _moves("rows columns rows+warps rows+columns side_rows side_columns terms span"),
        "Change how the work is cut into programs and tiles, so that data is reused and the card is full.",
    ),
    "vectorization": Strategy(
        "dram",
        _moves("warps side_warps assembly"),
        "Make each thread move and compute more at once: wide contiguous accesses, fewer masks, 16-bit operands, "
        "cheaper instructions for the same result.",
    ),
    "fusion": Strategy(
        "dram",
        _moves("values values+warps segments values+segments hoist sink apart splits warp_splits"),
        "Merge launches, passes, reductions or matrix products, so that less is stored, reloaded or recomputed.",
    ),
    "access layout": Strategy(
        "dram",
        _moves("heads_first transposed group descriptors"),
        "Change the order and the layout in which memory is read and tiles are held, so that accesses coalesce and no"
        " tile changes its layout.",
    ),
    "pipeline": Strategy(
        "sm",
        _moves("stages side_stages programs flatten"),
        "Overlap loads with arithmetic, and tensor cores with the other units.",
    ),
    "reordering": Strategy(
        "sm",
        _moves("max_registers side_registers halves two_blocks"),
        "Reorder the arithmetic: hoist what does not change, shorten dependency chains and live ranges, and take the "
        "expensive operations out of the inner loop.",
    ),
    "algorithm": Strategy(
        None,
        _moves("scan_by_dot exact_dots survey early_stop unroll two_trips fp8_dots reordered"),
        "Do less work for the same function: another factorisation, an identity that removes expensive operations, or"
        " skipping work that cannot change the result.",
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
