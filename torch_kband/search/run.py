"""A whole search: from a region to a verified kernel, or the reasons why there is none."""

import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Space
from torch_kband.measure.protocol import GateError, Judge, Trial, Verdict
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import DEFAULT, Bandit, Policy, Pull
from torch_kband.search.brief import Brief
from torch_kband.search.built_in import BuiltIn
from torch_kband.search.consultation import Consultation, Consulted
from torch_kband.search.families import Derived, Family
from torch_kband.search.finalists import finalists
from torch_kband.search.journal import Journal
from torch_kband.search.priors import Priors
from torch_kband.search.progress import Progress
from torch_kband.search.roofline import Peaks, estimate_peaks
from torch_kband.search.rounds import Rounds
from torch_kband.search.signatures import Signatures
from torch_kband.search.text import shown

Verdicts = list[tuple[Candidate, Verdict]]


@dataclass(frozen=True)
class Outcome:
    finalist: Candidate | None  # the best kernel that passed the full gate, else the last that went to it
    verdict: Verdict | None  # on that kernel
    faults: tuple[str, ...]  # each once, those from the full gate first
    history: tuple[Attempt, ...]
    consulted: Consulted | None = None
    refuted: frozenset[Kernel] = frozenset()  # those that failed a trial or the full gate
    pulls: tuple[Pull, ...] = ()
    peaks: Peaks | None = None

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
            with rounds.shielded():
                rounds.adopt(family)
        if brief or known:
            with rounds.shielded():
                rounds.settle(thorough)
        if rounds.mishaps and not (consulted or rounds.best()):
            raise rounds.mishaps[-1]  # it says nothing about the region, so no loss may be cached
        progress.status = "verifying"
        verdicts += _until_one_passes(finalists(rounds.history, rounds.unreached, proposer), judge)
        outcome = _outcome(verdicts, rounds.history)
        outcome = replace(outcome, consulted=consulted, pulls=tuple(bandit.pulls), peaks=signatures.peaks)
        progress.status = _summary(outcome)
    if priors:
        priors.learn(bandit.pulls)
    return outcome


def _until_one_passes(candidates: Iterable[Candidate], judge: Judge) -> Verdicts:
    """Kernels come by GPU time, and a written one may lose on its launches alone. A derived one then races too."""
    verdicts: Verdicts = []
    mishap, lost = None, False
    for candidate in candidates:
        if lost and candidate.written:
            continue
        try:
            verdict = (
                judge.verdict(candidate.kernel, candidate.written) if candidate.kernel else Verdict(candidate.fault)
            )
        except GateError as error:
            if not candidate.written:
                raise
            mishap = error
            continue
        verdicts.append((candidate, verdict))
        if verdict.fault is None:
            if verdict.wins or not candidate.written:
                return verdicts
            lost = True
    if mishap and not lost:
        raise mishap
    return verdicts


def _outcome(verdicts: Verdicts, history: Sequence[Attempt]) -> Outcome:
    seen = [verdict.fault for _, verdict in verdicts] + [attempt.trial.fault for attempt in history]
    faults = tuple(dict.fromkeys(shown(fault) for fault in seen if fault is not None))
    passed = [pair for pair in verdicts if pair[1].fault is None]
    passed.sort(key=lambda pair: (pair[1].wins, -(pair[1].milliseconds or 0.0)))
    finalist, verdict = (passed or verdicts)[-1] if verdicts else (None, None)
    failed = [one for one, its in verdicts if its.fault] + [one.candidate for one in history if not one.correct]
    return Outcome(
        finalist, verdict, faults, tuple(history), refuted=frozenset(one.kernel for one in failed if one.kernel)
    )


def _summary(outcome: Outcome) -> str:
    verdict = outcome.verdict
    if verdict is None or verdict.fault is not None:
        return "no kernel passed the gate"
    if not verdict.milliseconds or not verdict.baseline_milliseconds:
        return "verified"
    speed = f"{verdict.baseline_milliseconds / verdict.milliseconds:.2f}x the speed of {verdict.baseline}"
    return speed if verdict.wins else f"not used, at {speed}"
