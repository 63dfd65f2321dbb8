"""Lists and ranges of sizes, as a command line gives them."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_CALLS = 256
MOST_SIZE = 2**31 - 1
_FORM = "write NAME=512,1024 for a list, NAME=128..4096 for a range, or both with commas between them"


class BadInput(Exception):
    """The message says what is wrong with what the user gave."""


@dataclass(frozen=True)
class Point:
    """The sizes of one call."""

    values: dict[str, int] = field(default_factory=dict)
    tops: dict[str, int] = field(default_factory=dict)  # of the ranges, and the values of the other sizes
    others: dict[str, int] = field(default_factory=dict)  # for each size that is dynamic, another value in its range

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}{' (dynamic)' * (name in self.others)}" for name, value in self.values.items())


class _Choice(NamedTuple):
    value: int
    top: int
    other: int | None = None


def points_of(texts: Sequence[str]) -> list[Point]:
    """Every combination. Raises `BadInput`."""
    choices: dict[str, list[_Choice]] = {}
    for text in texts:
        name, separator, items = (part.strip() for part in text.partition("="))
        if not (name and separator):
            raise BadInput(f"{text!r} gives no size; {_FORM}")
        found = [choice for item in items.split(",") for choice in _choices(item, text)]
        choices[name] = list(dict.fromkeys([*choices.get(name, ()), *found]))
    if (count := math.prod(map(len, choices.values()))) > MOST_CALLS:
        raise BadInput(f"these sizes make {count:,} calls, and the limit is {MOST_CALLS}; a range makes only two")
    return [_point(dict(zip(choices, chosen))) for chosen in itertools.product(*choices.values())]


def _point(chosen: dict[str, _Choice]) -> Point:
    return Point(
        {name: x.value for name, x in chosen.items()},
        {name: x.top for name, x in chosen.items()},
        {name: x.other for name, x in chosen.items() if x.other is not None},
    )


def _choices(item: str, text: str) -> list[_Choice]:
    """A range is compiled at its top, where it is tuned, and at its bottom, where the model may take another branch."""
    found = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:\.\.\s*([0-9]{1,10})\s*)?", item)
    low, high = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < low <= high <= MOST_SIZE:
        raise BadInput(f"{item.strip()!r} in {text!r} is no size or rising range from 1 to {MOST_SIZE:,}; {_FORM}")
    if low == high:
        return [_Choice(low, low)]
    least = max(low, 2)  # Dynamo compiles a size of 1 apart
    bottom = [_Choice(least, high, high)] if least < high else []
    return [_Choice(high, high, low), *bottom, *([_Choice(1, high)] if low == 1 else [])]
