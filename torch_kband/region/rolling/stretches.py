"""Finds where the tape repeats, and covers those stretches with loops."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np

from torch_kband.region.rolling import first_steps
from torch_kband.region.rolling.body import Body, Irregular
from torch_kband.region.rolling.columns import agreeing
from torch_kband.region.rolling.values import Tape

MIN_STEPS = 8
MAX_PERIOD = 1024  # calls of one step, not counting views and casts
MAX_LOOPS = 256
FEW_STEPS = 32  # an inner loop up to this length stays unrolled in the body of an outer one
_MIN_REPEATS = 6  # first steps may still join
_LOOP_COST = 24  # in calls, when ways to cover a stretch are compared


class Stretch(NamedTuple):
    start: int
    stop: int
    period: int

    @property
    def repeats(self) -> int:
        return (self.stop - self.start) // self.period


class Fault(NamedTuple):
    """A long stretch that stays unrolled."""

    position: int
    steps: int
    step: int
    what: str


@dataclass
class _Cover:
    cost: int
    bodies: list[Body] = field(default_factory=list)
    fault: Fault | None = None


def find_loops(tape: Tape) -> tuple[list[Body], list[Fault]]:
    """Both in the order of the tape."""
    taken, bodies, faults = np.zeros(len(tape.calls), dtype=bool), list[Body](), list[tuple[Stretch, Fault]]()

    def order(x: Stretch) -> tuple[bool, int]:
        return (False, x.period) if x.repeats > FEW_STEPS else (True, x.start - x.stop)

    for found in sorted(_stretches([x.kind for x in tape.calls]), key=order):
        for start, stop in _runs(~taken[found.start : found.stop], _MIN_REPEATS * found.period):
            stretch = Stretch(found.start + start, found.start + stop, found.period)
            if len(bodies) >= MAX_LOOPS:
                faults.append((stretch, Fault(stretch.start, stretch.repeats, 0, f"{MAX_LOOPS} loops came before")))
                continue
            cover = _best_cover(tape, stretch)
            bodies += cover.bodies
            faults += [(stretch, cover.fault)] if cover.fault else []
            for body in cover.bodies:
                taken[body.start : body.stop] = True
    for body in bodies:
        first_steps.extend(body, lambda position: not taken[position])
    left = [fault for x, fault in faults if np.count_nonzero(~taken[x.start : x.stop]) >= FEW_STEPS * x.period]
    left = left or list(_changing_shapes(tape, lambda x: not taken[x.start : x.stop].any()))
    return sorted((x for x in bodies if x.steps >= MIN_STEPS), key=lambda x: x.start), sorted(left)


def _runs(flags: np.ndarray, shortest: int) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop) for start, stop in edges[edges[:, 1] - edges[:, 0] >= shortest].tolist()]


def _stretches(items: Sequence[Hashable]) -> list[Stretch]:
    """The longest stretches that repeat, each with its shortest period."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(item, len(numbers)) for item in items], dtype=np.int32)
    found: dict[tuple[int, int], int] = {}
    for period in range(1, min(MAX_PERIOD, len(tokens) // _MIN_REPEATS) + 1):
        equal, block = tokens[period:] == tokens[:-period], 2 * period
        if equal[: len(equal) // block * block].reshape(-1, block).all(1).any():  # far quicker than what follows
            for start, stop in _runs(equal, (_MIN_REPEATS - 1) * period):
                found.setdefault((start, stop + period), period)
    return [Stretch(start, stop, period) for (start, stop), period in found.items()]


def _changing_shapes(tape: Tape, is_unrolled: Callable[[Stretch], bool]) -> Iterator[Fault]:
    """Stretches in which only the names of the calls repeat."""
    for stretch in _stretches([x.kind.name for x in tape.calls]):
        if stretch.repeats >= FEW_STEPS and is_unrolled(stretch):
            start, stop, period = stretch
            columns = ([x.kind for x in tape.calls[first:stop:period]] for first in range(start, start + period))
            step, name = min((1 + agreeing(kinds[1:], repeat(kinds[1])), kinds[0].name) for kinds in columns)
            if step < stretch.repeats:
                yield Fault(start, stretch.repeats, step, f"aten.{name} has other shapes, dtypes or options")


def _best_cover(tape: Tape, stretch: Stretch) -> _Cover:
    """A step may be several periods long, and calls before or after the loop may happen to continue the pattern."""
    start, stop, shortest = stretch
    best, fault = _Cover(2 * (stop - start) + 2 * _LOOP_COST), None
    for multiple in range(1, min(FEW_STEPS, stretch.repeats // _MIN_REPEATS, MAX_PERIOD // shortest) + 1):
        period = shortest * multiple
        if period >= best.cost or sum(x.length > FEW_STEPS for x in best.bodies) * 2 > len(best.bodies):
            break
        for offset in dict.fromkeys(((stop - start) % period, 0)):
            cover = _cover(tape, Stretch(start + offset, stop, period))
            cover.cost += 2 * offset
            fault = fault or cover.fault
            best = cover if cover.bodies and cover.cost < best.cost else best
    best.fault = fault
    return best


def _cover(tape: Tape, stretch: Stretch) -> _Cover:
    cover, step, misses, period = _Cover(2 * (stretch.stop - stretch.start)), 0, 0, stretch.period
    while stretch.repeats - step >= _MIN_REPEATS and len(cover.bodies) < MAX_LOOPS:
        body, error = _longest(tape, stretch.start + step * period, period, stretch.repeats - step)
        if error and not cover.fault:
            cover.fault = Fault(stretch.start, stretch.repeats, step + error.step, error.what)
        if body:
            cover.bodies.append(body)
            cover.cost += _LOOP_COST + period + len(body.initial) + body.odd_rows - 2 * period * body.length
            step, misses = step + body.length, 0
        else:
            step, misses = step + 2 ** max(misses - 8, 0), misses + 1
    return cover


def _longest(tape: Tape, start: int, period: int, most: int) -> tuple[Body | None, Irregular | None]:
    """Tries growing lengths, so that a stretch with many breaks still takes linear time."""
    length, error = min(most, 2 * FEW_STEPS), None
    while length >= _MIN_REPEATS:
        try:
            body = Body(tape, start, period, length)
        except Irregular as found:
            error = found
            most = length = min(found.step, length - 1)
        else:
            if length == most:
                return body, error
            length = most if most < 32 * length else 8 * length
    return None, error
