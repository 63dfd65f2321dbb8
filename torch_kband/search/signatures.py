"""How busy each kernel keeps the card: from Nsight Compute where there is time for it, else from the roofline."""

import time
from collections.abc import Sequence

from torch_kband.measure.protocol import Judge
from torch_kband.search.attempt import Attempt
from torch_kband.search.roofline import Peaks, Signature, signature

LEAST_SECONDS_LEFT = 45.0  # one call of the profiler takes about ten
MOST_TIME_SHARE = 0.2


class Signatures:
    def __init__(self, peaks: Peaks, profiler: Judge | None, deadline: float) -> None:
        self.peaks, self._profiler, self._deadline = peaks, profiler, deadline
        self._estimated: dict[Attempt, Signature] = {}
        self._counted: dict[Attempt, Signature | None] = {}
        self._began, self._seconds = time.monotonic(), 0.0

    def __call__(self, attempt: Attempt) -> Signature:
        if attempt not in self._estimated:
            work = attempt.candidate.family.work(attempt.setting)
            self._estimated[attempt] = signature(work, attempt.milliseconds, self.peaks)
        return self._counted.get(attempt) or self._estimated[attempt]

    def is_counted(self, attempt: Attempt) -> bool:
        return self._counted.get(attempt) is not None

    def profile(self, attempts: Sequence[Attempt], urgent: bool = False) -> None:
        """Read the counters of those not read yet. Unless `urgent`, profiling keeps to its share of the time."""
        now = time.monotonic()
        new = {one: kernel for one in attempts if one not in self._counted and (kernel := one.candidate.kernel)}
        affordable = urgent or self._seconds <= MOST_TIME_SHARE * (now - self._began)
        if self._profiler and new and affordable and self._deadline - now >= LEAST_SECONDS_LEFT:
            self._counted.update(zip(new, self._profiler.profile(list(new.values()))))
            self._seconds += time.monotonic() - now
