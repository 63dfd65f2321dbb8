"""What a few watched runs of a function tell about all other sizes, if it uses its sizes only to count and compare.

At every place in the code, the notes of a short run then begin those of a long one. So what happens at a step depends
on its number alone, and a long recording covers shorter ones. The exception is a test such as `length <= limit`, whose
outcome can be worked out at any size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_kband.backend.dynamic.template import Misfit, Template, corners
from torch_kband.backend.dynamic.watch import Run
from torch_kband.region.family import Sizes

_MARGIN = 64  # steps past the largest number, so that what it sets off shows in a recording


@dataclass(frozen=True)
class Habits:
    differences: Template[tuple[int, ...]]  # between the two sides of each test of a size
    signs: tuple[int, ...]  # of those, in the watched runs
    # Nothing new can happen past this size, because the function handles no such number and keeps no count of its own.
    horizon: float

    def hold_at(self, sizes: Sizes) -> bool:
        return _signs(self.differences.at(sizes)) == self.signs


def watched_sizes(low: Sizes, high: Sizes) -> list[Sizes]:
    """The first shows whether what is fitted to the others is right."""
    return [tuple((a + b) // 2 for a, b in zip(low, high)), *corners(low, high)]


def habits_of(low: Sizes, high: Sizes, runs: Sequence[Run]) -> Habits:
    """From a run at each of the `watched_sizes`. Raises `Misfit` if the function uses a size in any other way."""
    longest = runs[-1].notes
    if any(run.notes.keys() != longest.keys() for run in runs):
        raise Misfit
    tests = [at for at, notes in longest.items() if any(notes[: len(x.notes[at])] != x.notes[at] for x in runs)]
    first, *others = [tuple(_only_difference(run.notes[at]) for at in tests) for run in runs]
    differences = Template(low, high, others)
    if differences.at(watched_sizes(low, high)[0]) != first or any(_signs(x) != _signs(first) for x in others):
        raise Misfit
    counts = any(
        isinstance(note, str)
        for at, notes in longest.items()
        for note in set(notes).difference(runs[1].notes[at])  # new in the longest run
    )
    largest = max(set.intersection(*(run.numbers for run in runs)), default=0)
    return Habits(differences, _signs(first), math.inf if counts else largest + _MARGIN)


def _only_difference(notes: Sequence[int | str]) -> int:
    if len(set(notes)) > 1 or isinstance(notes[0], str):
        raise Misfit
    return notes[0]


def _signs(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple((x > 0) - (x < 0) for x in numbers)
