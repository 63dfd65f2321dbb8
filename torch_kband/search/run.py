"""A whole search: from a region to a verified kernel, or the reasons why there is none."""

import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Space
from torch_kband.measure.protocol import Judge, Trial, Verdict
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import DEFAULT, Bandit, Policy
from torch_kband.search.brief import Brief
from torch_kband.search.built_in import BuiltIn
from torch_kband.search.consultation import Consultation, Consulted
from torch_kband.search.families import Derived, Family
from torch_kband.search.finalists import finalists
from torch_kband.search.journal import Journal
from torch_kband.search.priors import Priors
from torch_kband.search.progress import Progress
from torch_kband.search.roofline import estimate_peaks
from torch_kband.search.rounds import Rounds
from torch_kband.search.signatures import Signatures

Verdicts = list[tuple[Candidate, Verdict]]


@dataclass(frozen=True)
class Outcome:
    finalist: Candidate | None  # the last kernel that went to the full gate, if any did
    verdict: Verdict | None  # on that kernel
    faults: tuple[str, ...]  # each once, those from the full gate first
    history: tuple[Attempt, ...]
    consulted: Consulted | None = None

    @property
    def kernel(self) -> Kernel | None:
        """None unless it won."""
        return self.finalist.kernel if self.finalist and self.verdict and self.verdict.wins else None

    @property
    def slower(self) -> bool:
        """Whether it lost the race with a correct kernel, rather than finding none."""
        return self.verdict is not None and self.verdict.fault is None and not self.verdict.wins


def search(
    space: Space | None,
    judge: Judge,
    *,
    budget_seconds: float,
    device: torch.device,
    label: str,
    thorough: bool = False,
    seed: int = 0,
    policy: Policy = DEFAULT,
    brief: Brief | None = None,
    known: Sequence[Family] = (),
    journal: Journal | None = None,
    priors: Priors | None = None,
    profile: bool = False,
) -> Outcome:
    """`space` is None for a region that does not lift, and `brief` for a search without an LLM.

    `known` are kernels that were written for the region before.
    """
    deadline = time.monotonic() + budget_seconds
    rng = random.Random(seed)
    proposer, own, on_gpu = BuiltIn(rng), space and Derived(space), device.type == "cuda"
    verdicts: Verdicts = []
    if own and not on_gpu:
        verdicts = _until_one_passes(filter(None, (proposer.first_new(own, [one]) for one in own.starts())), judge)
        if verdicts[-1][1].fault is None or not (brief or known):
            return _outcome(verdicts, [Attempt(one, Trial(verdict.fault, verdict.error)) for one, verdict in verdicts])

    signatures = Signatures(estimate_peaks(device), judge if profile and on_gpu else None, deadline)
    bandit = Bandit(policy, signatures, rng, priors, signatures.profile)
    with Progress(label, budget_seconds) as progress:
        rounds = Rounds(judge, bandit, proposer, progress, deadline, journal or Journal())
        if own and on_gpu:
            rounds.start(own)
            rounds.settle(thorough and not (brief or known))
        consulted = Consultation(brief, rounds, signatures, policy).run(known) if brief else None
        for family in () if brief else known:
            rounds.adopt(family)
        if brief or known:
            rounds.settle(thorough)
        progress.status = "verifying"
        verdicts += _until_one_passes(finalists(rounds.history, rounds.unreached, proposer), judge)
        outcome = replace(_outcome(verdicts, rounds.history), consulted=consulted)
        progress.status = _summary(outcome)
    if priors:
        priors.learn(bandit.pulls)
    return outcome


def _until_one_passes(candidates: Iterable[Candidate], judge: Judge) -> Verdicts:
    verdicts = []
    for candidate in candidates:
        kernel = candidate.kernel
        verdicts.append((candidate, judge.verdict(kernel, candidate.written) if kernel else Verdict(candidate.fault)))
        if verdicts[-1][1].fault is None:
            break
    return verdicts


def _outcome(verdicts: Verdicts, history: Sequence[Attempt]) -> Outcome:
    seen = [verdict.fault for _, verdict in verdicts] + [attempt.trial.fault for attempt in history]
    faults = tuple(dict.fromkeys(fault for fault in seen if fault is not None))
    finalist, verdict = verdicts[-1] if verdicts else (None, None)
    return Outcome(finalist, verdict, faults, tuple(history))


def _summary(outcome: Outcome) -> str:
    verdict = outcome.verdict
    if verdict is None or verdict.fault is not None:
        return "no kernel passed the gate"
    if not verdict.milliseconds or not verdict.baseline_milliseconds:
        return "verified"
    speed = f"{verdict.baseline_milliseconds / verdict.milliseconds:.2f}x the speed of {verdict.baseline}"
    return speed if verdict.wins else f"not used, at {speed}"
