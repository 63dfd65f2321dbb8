"""The timed part of a search: draw a batch, measure it, learn, and know when to stop."""

import math
import os
import time
from collections.abc import Iterator, Sequence

from torch_kband.measure.protocol import Judge, Trial
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import Bandit, Pull
from torch_kband.search.progress import Progress
from torch_kband.search.proposers import Proposer
from torch_kband.search.strategies import footprint

GAIN = 0.01
PATIENCE = 2  # rounds
GRACE = 1 / 3  # of the budget, on top of it, for first guesses that it did not reach
_SHORT_ROUND_SECONDS = 3.0
_LONGEST_ROUND_SECONDS = 600.0


def batch_size() -> int:
    """One candidate for each core that can compile it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores - 2, 4), 12)


class Rounds:
    def __init__(
        self, judge: Judge, bandit: Bandit, proposers: Sequence[Proposer], progress: Progress, deadline: float
    ) -> None:
        self.history: list[Attempt] = []
        self.unreached: list[Candidate] = []
        self._judge, self._bandit, self._proposers = judge, bandit, proposers
        self._progress, self._deadline = progress, deadline
        self._pulls: dict[Candidate, Pull] = {}
        self._best = math.inf

    def run(self, starts: list[Candidate], thorough: bool) -> None:
        began = time.monotonic()
        self._measure(starts, self._deadline)
        first = next((start for start in starts if start.kernel), None)
        if first in self.unreached:
            self._measure([self.unreached.pop(0)], math.inf)
        if self.unreached and time.monotonic() >= self._deadline:
            # A slow start of the worker must not leave a hasty choice in the cache.
            waiting, self.unreached = self.unreached, []
            self._measure(waiting, time.monotonic() + GRACE * (self._deadline - began))
        # The first batch also waited for the worker, so it says little about the next.
        expected_seconds = min(time.monotonic() - began, _SHORT_ROUND_SECONDS)
        finished = stale = 0
        # Most of a round is still worth having: the judge returns what it measured by the deadline.
        while time.monotonic() + 0.75 * expected_seconds < self._deadline and (thorough or stale < PATIENCE):
            size, before = batch_size(), self._best
            # A lowering whose starts all failed may yet be the fastest, so it gets a share of the early rounds.
            batch = self._draw(size, size if before == math.inf else size // 2 if finished < PATIENCE else 0)
            if not batch:
                break
            began = time.monotonic()
            self._measure(batch, self._deadline)
            expected_seconds = time.monotonic() - began
            finished += 1
            stale = stale + 1 if self._best > before * (1 - GAIN) else 0

    def _draw(self, size: int, most_repairs: int) -> list[Candidate]:
        batch = [repair for _, repair in zip(range(most_repairs), self._repairs())]
        while len(batch) < size and time.monotonic() < self._deadline and (pull := self._bandit.pull()):
            offers = (proposer.improve(pull.parent, pull.strategy) for proposer in self._proposers)
            if candidate := next(filter(None, offers), None):
                self._pulls[candidate] = pull
                batch.append(candidate)
            else:
                self._bandit.retract(pull)
        return batch

    def _repairs(self) -> Iterator[Candidate]:
        """For the lowerings that have no correct kernel, from their smallest failures."""
        working = {attempt.schedule.lowering for attempt in self.history if attempt.timed}
        failures = [attempt for attempt in self.history if attempt.schedule.lowering not in working]
        for failed in sorted(failures, key=lambda attempt: footprint(attempt.schedule)):
            for proposer in self._proposers:
                while candidate := proposer.repair(failed):
                    yield candidate

    def _measure(self, batch: list[Candidate], deadline: float) -> None:
        kernels = [candidate.kernel for candidate in batch if candidate.kernel]
        deadline = min(deadline, time.monotonic() + _LONGEST_ROUND_SECONDS)
        trials = iter(self._judge.trials(kernels, deadline) if kernels else ())
        for candidate in batch:
            trial = next(trials) if candidate.kernel else Trial(candidate.fault)
            if trial is None:
                self.unreached.append(candidate)
            else:
                self._record(Attempt(candidate, trial))

    def _record(self, attempt: Attempt) -> None:
        self.history.append(attempt)
        self._progress.trials = len(self.history)
        if pull := self._pulls.pop(attempt.candidate, None):
            self._bandit.reward(pull, attempt)
        if attempt.timed:
            self._bandit.add(attempt)
            self._progress.best_milliseconds = self._best = min(self._best, attempt.milliseconds)
