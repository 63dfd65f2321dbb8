"""Lists and ranges of sizes, as a command line gives them."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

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


def points_of(texts: Sequence[str]) -> list[Point]:
    """Every combination. Raises `BadInput`."""
    choices: dict[str, list[tuple[int, int, int | None]]] = {}
    for text in texts:
        name, separator, items = (part.strip() for part in text.partition("="))
        if not (name and separator):
            raise BadInput(f"{text!r} gives no size; {_FORM}")
        found = [choice for item in items.split(",") for choice in _choices(item, text)]
        choices[name] = list(dict.fromkeys([*choices.get(name, ()), *found]))
    if (count := math.prod(map(len, choices.values()))) > MOST_CALLS:
        raise BadInput(f"these sizes make {count:,} calls, and the limit is {MOST_CALLS}; a range makes only two")
    return [
        Point(*({name: x[part] for name, x in zip(choices, chosen) if x[part] is not None} for part in range(3)))  # type: ignore[misc]
        for chosen in itertools.product(*choices.values())
    ]


def _choices(item: str, text: str) -> list[tuple[int, int, int | None]]:
    """A range is compiled at its top, where it is tuned, and at its bottom, where the model may take another branch."""
    found = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:\.\.\s*([0-9]{1,10})\s*)?", item)
    low, high = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < low <= high <= MOST_SIZE:
        raise BadInput(f"{item.strip()!r} in {text!r} is no size or rising range from 1 to {MOST_SIZE:,}; {_FORM}")
    if low == high:
        return [(low, low, None)]
    least = max(low, 2)  # Dynamo compiles a size of 1 apart
    return [(high, high, low), (least, high, least + 1 if least == high else high), *[(1, high, None)] * (low == 1)]
