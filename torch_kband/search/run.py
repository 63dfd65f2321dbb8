"""A whole search: from a region's space of schedules to a verified kernel, or the reasons why there is none."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Schedule, Space
from torch_kband.measure.protocol import Judge, Trial, Verdict
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import DEFAULT, Bandit, Policy
from torch_kband.search.progress import Progress
from torch_kband.search.proposers import ScheduleProposer
from torch_kband.search.roofline import estimate_peaks, signature
from torch_kband.search.rounds import Rounds
from torch_kband.search.strategies import arithmetic, neighbours

MOST_VERDICTS = 4


@dataclass(frozen=True)
class Outcome:
    kernel: Kernel | None  # None unless it won
    schedule: Schedule | None  # of the last kernel that went to the full gate, if any did
    verdict: Verdict | None  # on that kernel
    faults: tuple[str, ...]  # each once, those from the full gate first
    history: tuple[Attempt, ...]

    @property
    def slower(self) -> bool:
        """Whether it lost the race with a correct kernel, rather than finding none."""
        return self.verdict is not None and self.verdict.fault is None and not self.verdict.wins


def search(
    space: Space,
    judge: Judge,
    *,
    budget_seconds: float,
    device: torch.device,
    label: str,
    thorough: bool = False,
    seed: int = 0,
    policy: Policy = DEFAULT,
) -> Outcome:
    deadline = time.monotonic() + budget_seconds
    rng = random.Random(seed)
    proposer = ScheduleProposer(space, rng)
    starts = filter(None, (proposer.first_new([schedule]) for schedule in space.starts()))
    if device.type == "cpu":
        return _first_that_passes(starts, judge)

    peaks = estimate_peaks(device)
    bandit = Bandit(policy, lambda attempt: signature(space.work(attempt.schedule), attempt.milliseconds, peaks), rng)
    with Progress(label, budget_seconds) as progress:
        rounds = Rounds(judge, bandit, [proposer], progress, deadline)
        rounds.run(list(starts), thorough)
        progress.status = "verifying"
        timed = sorted((attempt for attempt in rounds.history if attempt.timed), key=lambda one: one.milliseconds)
        ranked = [attempt.candidate for attempt in timed] + rounds.unreached
        verdicts = []
        for candidate in islice(_finalists(ranked, space, proposer), MOST_VERDICTS):
            verdicts.append((candidate, _verdict(candidate, judge)))
            if verdicts[-1][1].fault is None:
                break
        outcome = _outcome(verdicts, rounds.history)
        progress.status = _summary(outcome)
    return outcome


def _first_that_passes(starts: Iterator[Candidate], judge: Judge) -> Outcome:
    verdicts = []
    for start in starts:
        verdicts.append((start, _verdict(start, judge)))
        if verdicts[-1][1].fault is None:
            break
    return _outcome(verdicts, [Attempt(start, Trial(verdict.fault, verdict.error)) for start, verdict in verdicts])


def _finalists(ranked: list[Candidate], space: Space, proposer: ScheduleProposer) -> Iterator[Candidate]:
    """Who goes to the full gate while all before have failed it. Other arithmetic goes first, measured or not."""
    failed = set()
    candidate = ranked[0] if ranked else None
    while candidate:
        yield candidate
        failed.add(arithmetic(candidate.schedule))
        ranked = [other for other in ranked if other is not candidate]
        variants = neighbours(space, candidate.schedule, "algorithm")
        candidate = (
            next((other for other in ranked if arithmetic(other.schedule) not in failed), None)
            or proposer.first_new(variant for variant in variants if arithmetic(variant) not in failed)
            or next(iter(ranked), None)
        )


def _verdict(candidate: Candidate, judge: Judge) -> Verdict:
    return judge.verdict(candidate.kernel) if candidate.kernel else Verdict(candidate.fault)


def _outcome(verdicts: Sequence[tuple[Candidate, Verdict]], history: Sequence[Attempt]) -> Outcome:
    seen = [verdict.fault for _, verdict in verdicts] + [attempt.trial.fault for attempt in history]
    faults = tuple(dict.fromkeys(fault for fault in seen if fault is not None))
    if not verdicts:
        return Outcome(None, None, None, faults, tuple(history))
    last, verdict = verdicts[-1]
    return Outcome(last.kernel if verdict.wins else None, last.schedule, verdict, faults, tuple(history))


def _summary(outcome: Outcome) -> str:
    verdict = outcome.verdict
    if verdict is None or verdict.fault is not None:
        return "no kernel passed the gate"
    if not verdict.milliseconds or not verdict.baseline_milliseconds:
        return "verified"
    speed = f"{verdict.baseline_milliseconds / verdict.milliseconds:.2f}x the speed of {verdict.baseline}"
    return speed if verdict.wins else f"not used, at {speed}"
