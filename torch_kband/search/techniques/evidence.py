"""Counting, in a kernel compiled for a pack's target, what shows that a technique took effect."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import compile_kernel, named_target
from torch_kband.kernel.plan import Kernel
from torch_kband.region.graph import Region
from torch_kband.search.techniques.technique import Evidence

# Comments and debugging records repeat the kernel's own names, which must not pass for instructions.
_NOT_CODE = {
    "ptx": re.compile(r"//.*|\.section\s+\.debug[\s\S]*"),
    "amdgcn": re.compile(r";.*|\.amdgpu_metadata[\s\S]*"),
}
_LABEL = re.compile(r"\s*([\w.$]+):")
_BRANCH = re.compile(r"\b(?:bra(?:\.uni)?|s_c?branch\w*)\s+([\w.$]+)")


class Build:
    def __init__(self, kernel: Kernel, region: Region, target: str) -> None:
        binding = bind(kernel, region)
        self._launches = launches = compile_kernel(kernel, region, named_target(target))
        self.resources = {
            "registers": max((launch.registers for launch in launches), default=0),
            "spills": max((launch.spills for launch in launches), default=0),
            "shared_bytes": max((launch.shared_bytes for launch in launches), default=0),
            "programs": max((math.prod(call.grid) for call in binding.calls), default=0),
            "launches": len(launches),
            "buffer_bytes": sum(buffer.bytes for buffer in binding.buffers),
        }

    def count(self, evidence: Evidence) -> int:
        if not evidence.pattern:
            return self.resources[evidence.subject]
        listings = self._sass if evidence.subject == "sass" else [getattr(x, evidence.subject) for x in self._launches]
        return sum(count_matches(listing, evidence) for listing in listings)

    @cached_property
    def _sass(self) -> list[str]:
        return [launch.sass() for launch in self._launches]


def count_matches(listing: str, evidence: Evidence) -> int:
    """The lines of code that match."""
    lines = _NOT_CODE.get(evidence.subject, _NOT_CODE["ptx"]).sub("", listing).splitlines()
    numbers = _in_loops(lines) if evidence.in_loops else range(len(lines))
    code = (lines[number] for number in numbers if not lines[number].lstrip().startswith("."))
    return sum(bool(re.search(evidence.pattern, line)) for line in code)


def _in_loops(lines: Sequence[str]) -> set[int]:
    """The lines between a label and a branch back to it."""
    labels: dict[str, int] = {}
    inside: set[int] = set()
    for number, line in enumerate(lines):
        if label := _LABEL.match(line):
            labels[label[1]] = number
        if (branch := _BRANCH.search(line)) and branch[1] in labels:
            inside.update(range(labels[branch[1]], number + 1))
    return inside
