"""Which part of a graph's time each region takes, so that a search's budget can go where it pays."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.extraction import region_of
from torch_kband.backend.operations import Operation
from torch_kband.backend.regions import Candidate
from torch_kband.backend.timing import Probe, estimate, estimate_region, measure, probe_of
from torch_kband.region.graph import Region

BUDGET_SECONDS = 1.0


@dataclass(frozen=True)
class Share:
    """Of eager time, with all equal copies of the region in the graph counted."""

    of_step: float
    of_largest: float  # relative to the graph's costliest region


class Shares:
    """Measures at the first question, and only once."""

    def __init__(self, operations: list[Operation], candidates: list[Candidate]) -> None:
        self._operations, self._candidates = operations, candidates

    def of(self, region: Region) -> Share:
        return self._by_key[region.key]

    @cached_property
    def _by_key(self) -> dict[str, Share]:
        probes: dict[Node, Probe] = {}
        for operation in self._operations:
            if operation.call not in probes and (probe := probe_of(operation)):
                probes[operation.call] = probe
        seconds = _timed(Counter(probes.values()))
        calls: dict[str, set[Node]] = defaultdict(set)
        for candidate in self._candidates:
            if not candidate.problem:
                calls[region_of(candidate).key].update(member.call for member in candidate.members)
        taken = {key: sum(seconds[probes[call]] for call in own if call in probes) for key, own in calls.items()}
        whole, largest = sum(seconds[probe] for probe in probes.values()), max(taken.values())
        return {key: Share(min(own / whole, 1), own / largest) if own else Share(0, 0) for key, own in taken.items()}


def estimated_share(loop: Region, copies: int, others: list[Node], device: torch.device) -> Share:
    """Of a loop, from sizes alone, beside these nodes. Running it eagerly would take longer than the budget."""
    calls = [node for node in others if node.op.startswith("call") and dynamo.is_tensor(node)]
    specs = (dynamo.spec_of(x) for node in calls for x in (node, *node.all_input_nodes) if dynamo.is_tensor(x))
    rest = estimate(device, sum(spec.stored_bytes for spec in specs if spec), calls=len(calls))
    own = copies * estimate_region(loop, device)
    return Share(own / (own + rest), min(own / rest, 1) if rest else 1)


def _timed(counts: Counter[Probe]) -> dict[Probe, float]:
    """The likely costliest are measured first. What the budget does not reach keeps its estimate."""
    deadline, seconds = time.monotonic() + BUDGET_SECONDS, {}
    for probe in sorted(counts, key=lambda probe: -probe.estimate * counts[probe]):
        fits = time.monotonic() + 4 * probe.estimate < deadline
        seconds[probe] = (measure(probe) if fits else None) or probe.estimate
    return seconds
