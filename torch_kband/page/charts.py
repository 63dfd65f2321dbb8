"""Where the marks of the two charts go, in the units of their SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch_kband.search.summary import Summary, Tried

WIDTH, HEIGHT = 400, 250
LEFT, RIGHT, TOP, BOTTOM = 56, 386, 20, 206
_MOST_TICKS = 7

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    ticks: Sequence[float]
    is_logarithmic: bool = True

    def at(self, value: float) -> float:
        value, low, high = (math.log(x) if self.is_logarithmic else x for x in (value, self.low, self.high))
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)


@dataclass(frozen=True)
class Curve:
    x: Axis
    y: Axis
    marks: list[tuple[int, Tried, Point]]  # a failure lies above the axes
    best: list[Point]  # the corners of a staircase
    finalist: Point | None


@dataclass(frozen=True)
class Roofline:
    x: Axis
    y: Axis
    roof: list[Point]
    kernel: Point
    operations: str  # the kind that takes longest at its peak rate
    intensity: float  # operations a byte
    rate: float  # in 1e12 operations a second
    of_roof: float
    is_memory_bound: bool


def curve_of(search: Summary) -> Curve | None:
    """None if no trial was timed."""
    timed = [(number, trial.milliseconds) for number, trial in enumerate(search.trials, 1) if trial.milliseconds]
    if not timed:
        return None
    count, times = len(search.trials), [time for _, time in timed]
    x = Axis(0, count + 0.5, LEFT, RIGHT, [n for n in _even_ticks(0, count, 1) if n], is_logarithmic=False)
    y = _logarithmic(min(times) / 1.12, max(times) * 1.2, BOTTOM, TOP)
    marks = [
        (number, trial, (x.at(number), y.at(trial.milliseconds) if trial.milliseconds else TOP / 3))
        for number, trial in enumerate(search.trials, 1)
        if trial.milliseconds or not trial.passed
    ]
    places = [x.at(number) for number, _ in timed] + [x.at(count)]
    steps = zip(places, places[1:], accumulate(times, min))
    best = [(place, y.at(time)) for start, end, time in steps for place in (start, end)]
    finalist = next((at for number, trial, at in marks if number - 1 == search.finalist and trial.passed), None)
    return Curve(x, y, marks, best, finalist)


def roofline_of(search: Summary) -> Roofline | None:
    """None unless the finalist has a time, and does some arithmetic."""
    work, peaks = search.work, search.peaks
    milliseconds = None if search.finalist is None else search.trials[search.finalist].milliseconds
    if not (milliseconds and work and peaks and all(vars(peaks).values())):
        return None
    kinds = {
        "tensor-core": (work.product_flops, peaks.product_flops),
        "pointwise": (work.pointwise_flops, peaks.pointwise_flops),
    }
    kind = max(kinds, key=lambda name: kinds[name][0] / kinds[name][1])
    if not (kinds[kind][0] and work.memory_bytes):
        return None
    intensity, rate = kinds[kind][0] / work.memory_bytes, kinds[kind][0] / milliseconds / 1e9
    peak, bandwidth = kinds[kind][1] / 1e12, peaks.memory_bytes / 1e12
    ridge = peak / bandwidth
    x = _logarithmic(min(intensity, ridge) / 8, max(intensity, ridge) * 5, LEFT, RIGHT)
    y = _logarithmic(min(rate / 2, x.low * bandwidth), max(rate, peak) * 2, BOTTOM, TOP)
    roof = [(x.at(place), y.at(min(peak, place * bandwidth))) for place in (x.low, ridge, x.high)]
    of_roof = rate / min(peak, intensity * bandwidth)
    return Roofline(x, y, roof, (x.at(intensity), y.at(rate)), kind, intensity, rate, of_roof, intensity < ridge)


def _logarithmic(low: float, high: float, start: float, end: float) -> Axis:
    if high < 5 * low:
        return Axis(low, high, start, end, _even_ticks(low, high))
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return Axis(low, high, start, end, ticks[:: math.ceil(len(ticks) / _MOST_TICKS)])


def _even_ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    wanted = max((high - low) / (_MOST_TICKS - 1), least_step)
    unit = 10.0 ** math.floor(math.log10(wanted))
    step = next(digit * unit for digit in (1, 2, 5, 10) if digit * unit >= wanted)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
