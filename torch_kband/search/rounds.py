"""The timed part of a search: draw a batch, measure it, learn, and know when to stop."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import islice, zip_longest
from typing import Any

from torch_kband.measure.protocol import Judge, Resources, Trial
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import BUILT_IN, Bandit, Pull
from torch_kband.search.built_in import BuiltIn
from torch_kband.search.families import OWN, Family
from torch_kband.search.journal import Journal, amount
from torch_kband.search.progress import Progress
from torch_kband.search.strategies import STRATEGIES, footprint

GAIN = 0.01
PATIENCE = 2  # rounds
GRACE = 1 / 2  # of the budget, on top of it, for first guesses that it did not reach
LARGEST_BATCH = 12
CLIMB_ROUNDS = 3
HOPELESS_LAG = 3.0  # times the best time; knobs do not close such a gap
WRITTEN_ROUND_SECONDS = 25.0  # a knob that unrolls a loop can take minutes to compile
_SHORT_ROUND_SECONDS = 3.0
_LONGEST_ROUND_SECONDS = 600.0
_TOO_LARGE = "needs too much"


def batch_size() -> int:
    """One candidate for each core that can compile it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores - 2, 4), LARGEST_BATCH)


class Rounds:
    def __init__(
        self, judge: Judge, bandit: Bandit, proposer: BuiltIn, progress: Progress, deadline: float, journal: Journal
    ) -> None:
        self.history: list[Attempt] = []
        self.unreached: list[Candidate] = []
        self.mishaps: list[Exception] = []
        self.judge, self.bandit, self.progress, self.deadline, self.journal = judge, bandit, progress, deadline, journal
        self._proposer = proposer
        self._pulls: dict[Candidate, Pull] = {}
        self._best = math.inf
        self._expected_seconds = 0.0
        self._settled = {str(event.get("best")) for event in journal.earlier("settled")}

    def best(self, family: str | None = None) -> Attempt | None:
        """The fastest correct kernel, of all or of one family."""
        own = (one for one in self.history if one.correct and family in (None, one.candidate.family.name))
        return min(own, key=lambda attempt: attempt.milliseconds, default=None)

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """For work on somebody's text. Whatever that does to the gate or to kband, the kernels so far must stand."""
        try:
            yield
        except Exception as error:
            self.mishaps.append(error)

    def start(self, family: Family) -> None:
        """Measure the compiler's first guesses."""
        began = time.monotonic()
        self._restore(family)
        starts = self._starts(family)
        self._measure(starts, self.deadline)
        first = next((start for start in starts if start.kernel), None)
        if first in self.unreached and self._best == math.inf:
            self._measure([self.unreached.pop(0)], math.inf)
        if self.unreached and time.monotonic() >= self.deadline:
            # A slow start of the worker must not leave a hasty choice in the cache.
            waiting, self.unreached = self.unreached, []
            self._measure(waiting, time.monotonic() + GRACE * (self.deadline - began))
        # The first batch also waited for the worker, so it says little about the next.
        self._expected_seconds = min(time.monotonic() - began, _SHORT_ROUND_SECONDS)

    def settle(self, thorough: bool = False, size: int | None = None) -> None:
        """Rounds of the built-in proposer, until they gain nothing."""
        if not thorough and (best := self.best()) and best.name in self._settled:
            return
        finished = stale = 0
        while thorough or stale < PATIENCE:
            # Most of a round is still worth having: the judge returns what it measured by the deadline.
            if time.monotonic() + 0.75 * self._expected_seconds >= self.deadline:
                return
            size, before = size or batch_size(), self._best
            # A lowering whose starts all failed may yet be the fastest, so it gets a share of the early rounds.
            batch = self._draw(size, size if before == math.inf else size // 2 if finished < PATIENCE else 0)
            if not batch:
                break
            began = time.monotonic()
            self._measure(batch, self.deadline)
            self._expected_seconds = time.monotonic() - began
            finished += 1
            stale = stale + 1 if self._best > before * (1 - GAIN) else 0
        if best := self.best():
            self._settled.add(best.name)
            self.journal.write("settled", best=best.name)

    def adopt(self, family: Family, parent: Attempt | None = None, lag: float = HOPELESS_LAG) -> Attempt | None:
        """Put somebody's text through every case, and tune it. Its best kernel, else its failure; None if it is old."""
        known = len(self.history)
        self._restore(family)
        if len(self.history) == known:
            candidate = self._proposer.first_new(family, family.starts()[:1], parent)
            while candidate:
                self._record(Attempt(candidate, self._check(candidate)))
                too_large = _TOO_LARGE in (self.history[-1].trial.fault or "") and time.monotonic() < self.deadline
                candidate = self._proposer.repair(self.history[known]) if too_large else None
            if (best := self.best(family.name)) and best.timed:
                self._measure(self._starts(family, best), self.deadline)
                self._climb(family, lag)
        return self.best(family.name) or next(iter(self.history[known:]), None)

    def _check(self, candidate: Candidate) -> Trial:
        return self.judge.check(candidate.kernel) if candidate.kernel else Trial(candidate.fault)

    def _starts(self, family: Family, parent: Attempt | None = None) -> list[Candidate]:
        return [start for one in family.starts() if (start := self._proposer.first_new(family, [one], parent))]

    def _climb(self, family: Family, lag: float) -> None:
        """The bandit stays near the fastest kernel, and would judge a new idea by its author's guess at the knobs."""
        before = math.inf
        for _ in range(CLIMB_ROUNDS):
            best = self.best(family.name)
            assert best is not None
            if best.milliseconds > min(before * (1 - GAIN), self._best * lag):
                return
            before = best.milliseconds
            moves = zip_longest(*(family.neighbours(best.setting, strategy) for strategy in STRATEGIES))
            offers = (self._proposer.first_new(family, [move], best) for group in moves for move in group if move)
            self._measure(list(islice(filter(None, offers), batch_size())), self.deadline)

    def _draw(self, size: int, most_repairs: int) -> list[Candidate]:
        batch = list(islice(self._repairs(), most_repairs))
        outlook = None
        if self.bandit.policy.forecast_weight:
            self._proposer.study(self.history)
            outlook = self._proposer.outlook
        while len(batch) < size and time.monotonic() < self.deadline and (pull := self.bandit.pull(BUILT_IN, outlook)):
            if candidate := self._proposer.improve(pull.parent, pull.strategy):
                self._pulls[candidate] = pull
                batch.append(candidate)
            else:
                self.bandit.retract(pull)
        return batch

    def _repairs(self) -> Iterator[Candidate]:
        """For the lowerings that have no correct kernel, from their smallest failures."""
        own = [attempt for attempt in self.history if attempt.candidate.family.name == OWN]
        working = {attempt.candidate.lowering for attempt in own if attempt.correct}
        failures = [attempt for attempt in own if attempt.candidate.lowering not in working]
        for failed in sorted(failures, key=lambda attempt: footprint(attempt.setting)):
            while candidate := self._proposer.repair(failed):
                yield candidate

    def _measure(self, batch: list[Candidate], deadline: float) -> None:
        kernels = [candidate.kernel for candidate in batch if candidate.kernel]
        longest = WRITTEN_ROUND_SECONDS if any(one.written for one in batch) else _LONGEST_ROUND_SECONDS
        deadline = min(deadline, time.monotonic() + longest)
        trials = iter(self.judge.trials(kernels, deadline) if kernels else ())
        for candidate in batch:
            trial = next(trials) if candidate.kernel else Trial(candidate.fault)
            if trial is None:
                self.unreached.append(candidate)
            else:
                self._record(Attempt(candidate, trial))

    def _record(self, attempt: Attempt) -> None:
        candidate = attempt.candidate
        self._learn(attempt, self._pulls.pop(candidate, None))
        self.journal.write(
            "attempt",
            name=attempt.name,
            family=candidate.family.name,
            setting=candidate.family.to_dict(candidate.setting),
            parent=candidate.parent and candidate.parent.name,
            strategy=candidate.strategy,
            trial=asdict(attempt.trial),
        )

    def _learn(self, attempt: Attempt, pull: Pull | None) -> None:
        self.history.append(attempt)
        self.progress.trials = len(self.history)
        if pull:
            self.bandit.reward(pull, attempt)
        if attempt.timed:
            self.bandit.add(attempt)
            self.progress.best_milliseconds = self._best = min(self._best, attempt.milliseconds)

    def _restore(self, family: Family) -> None:
        """What an earlier run measured. The winner goes through the full gate again, so none of it is trusted."""
        named = {attempt.name: attempt for attempt in self.history}
        for event in self.journal.earlier("attempt"):
            with suppress(Exception):  # a damaged line, whose setting the compiler may refuse in any way
                if event["family"] != family.name:
                    continue
                trial, parent, name = _trial_from(event["trial"]), named.get(event["parent"]), event["name"]
                strategy = event["strategy"] if event["strategy"] in STRATEGIES else None
                candidate = self._proposer.first_new(family, [family.from_dict(event["setting"])], parent, strategy)
                if candidate is None:
                    continue
                if (attempt := Attempt(candidate, trial)).name != name:  # its text or the compiler changed
                    self._proposer.forget(candidate)
                    continue
                named[attempt.name] = attempt
                pull = self.bandit.note(BUILT_IN, parent, strategy) if parent and parent.timed and strategy else None
                self._learn(attempt, pull)


def _trial_from(facts: dict[str, Any]) -> Trial:
    used = facts["resources"] and Resources(**{name: amount(value) for name, value in facts["resources"].items()})
    trial = replace(Trial(**facts), resources=used or None)
    amount(used.threads if used else 1, least=1)
    amount(0 if trial.milliseconds is None else trial.milliseconds)
    if not isinstance(trial.fault, str | None):
        raise ValueError("a fault is text")
    return trial
