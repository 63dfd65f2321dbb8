"""Checking packs: evidence by compiling, then results on the GPU if it is the pack's, else in the interpreter."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_kband.kernel.runner import architecture
from torch_kband.measure.channel import Broken, borrow, shelve
from torch_kband.search.techniques.technique import SIDES, Pack, Technique

REQUEST_SECONDS = 180.0
MOST_WORKERS = 8
_MODULE = "torch_kband.search.techniques.worker"


@dataclass(frozen=True)
class Finding:
    evidence: str
    before: int
    after: int
    holds: bool


@dataclass
class Outcome:
    pack: str
    technique: str
    target: str
    findings: list[Finding] = field(default_factory=list)  # none if the kernels did not compile
    verified: str | None = None  # "gpu", "interpreter", or such as "interpreter, before only"
    milliseconds: dict[str, float] = field(default_factory=dict)  # of "before" and "after", on a GPU
    faults: list[str] = field(default_factory=list)


def check_packs(packs: Sequence[Pack], device: torch.device) -> list[Outcome]:
    """One outcome for each technique of each pack, whatever happens to the others."""
    present = architecture(device)
    jobs = [
        (technique, Outcome(pack.name, technique.name, pack.target), device.type == "cuda" and pack.is_for(present))
        for pack in packs
        for technique in pack.techniques
    ]

    def without_gpu(technique: Technique, outcome: Outcome, on_gpu: bool) -> None:
        _count_evidence(technique, outcome, present if on_gpu else None)
        if outcome.findings and technique.interpret and not on_gpu:
            _verify(technique, outcome, torch.device("cpu"))

    threads = ThreadPoolExecutor(min(MOST_WORKERS, len(os.sched_getaffinity(0))))
    try:
        list(threads.map(lambda job: without_gpu(*job), jobs))
    finally:
        threads.shutdown(cancel_futures=True)
    # One at a time, or the timings would disturb each other.
    for technique, outcome, on_gpu in jobs:
        if outcome.findings and on_gpu:
            _verify(technique, outcome, device)
    return [outcome for _, outcome, _ in jobs]


def _count_evidence(technique: Technique, outcome: Outcome, runs_on: str | None) -> None:
    counts = _ask(outcome, "count_evidence", technique, outcome.target, runs_on)
    if counts is None:
        return
    for evidence, before, after in zip(technique.evidence, counts["before"], counts["after"]):
        outcome.findings.append(Finding(str(evidence), before, after, evidence.holds(before, after)))
        if not evidence.holds(before, after):
            outcome.faults.append(f"expected that {evidence}, but found {before} before and {after} after")


def _verify(technique: Technique, outcome: Outcome, device: torch.device) -> None:
    milliseconds = _ask(outcome, "verify", technique, device)
    if milliseconds is not None:
        interpreted = "interpreter" + (
            "" if set(technique.interpret) == set(SIDES) else f", {technique.interpret[0]} only"
        )
        outcome.verified, outcome.milliseconds = "gpu" if device.type == "cuda" else interpreted, milliseconds


def _ask(outcome: Outcome, *request: Any) -> dict[str, Any] | None:
    """A worker's reply, or None with the reason among the outcome's faults."""
    channel, reply = None, None
    try:
        channel = borrow(_MODULE)
        channel.send(*request)
        message = channel.receive(REQUEST_SECONDS)
        if message is None:
            raise Broken(f"no result after {REQUEST_SECONDS:.0f} s")
        if "fault" in message["reply"]:
            raise Broken(message["reply"]["fault"])
        reply = message["reply"]
        shelve(channel, _MODULE)
    except Broken as error:
        outcome.faults.append(str(error))
    finally:
        # A faulty kernel may have damaged the process's memory.
        if channel and reply is None:
            channel.kill()
    return reply
