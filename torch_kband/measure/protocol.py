"""What a search asks of the gate, and what it gets back."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torch_kband.kernel.plan import Kernel
from torch_kband.region.graph import Region

# Part of the cache key: raise it when the gate gets stricter, so that older verdicts are not trusted.
GATE_VERSION = 2
LOWER_BOUND = "lower bound"
ITS_OWN = "its own kernel"
OWN_MARGIN = 0.05  # a relative of the user's kernel may be as good as that, and win a race by chance
CLOSE_MARGIN = 0.01  # and so may a matrix product
UNRACED = "kband.unraced"  # among the options of a race: a right kernel wins whatever its time


def uses_atomics(kernel: Kernel) -> bool:
    """Whether its results may differ from run to run. A kernel file has no other way to name an atomic operation."""
    return any(
        isinstance(node, ast.Attribute) and node.attr.startswith("atomic_")
        for node in ast.walk(ast.parse(kernel.source))
    )


class GateError(Exception):
    """The gate itself cannot work, which says nothing about any kernel."""


@dataclass(frozen=True)
class Task:
    region: Region
    device: torch.device  # on a CPU, kernels are interpreted and nothing is timed
    real_inputs: Sequence[torch.Tensor] | None = None
    other_lengths: tuple[Region, ...] = ()  # the same function at other lengths, which a kernel must serve too
    inductor_options: tuple[tuple[str, Any], ...] = ()  # the user's mode and options, as Inductor settings
    runs_eagerly: bool = False  # without a kernel, as a marked long loop does
    is_close: bool = False  # Inductor is strong here, so only GPU time can tell who wins


@dataclass(frozen=True)
class Resources:
    """What the longest launch of a kernel takes from a multiprocessor."""

    registers: int
    shared_bytes: int
    threads: int
    occupancy: float  # share of the multiprocessor's warps that can be resident, from 0 to 1
    spills: int = 0


@dataclass(frozen=True)
class Trial:
    fault: str | None = None  # why the kernel was refused; None if it passed
    error: float | None = None  # RMS error relative to the truth's RMS, on the first inputs checked
    milliseconds: float | None = None  # GPU time
    resources: Resources | None = None


@dataclass(frozen=True)
class Verdict:
    """The full gate's answer. Times are whole calls, measured interleaved; None in the interpreter."""

    fault: str | None = None
    error: float | None = None
    milliseconds: float | None = None
    baseline_milliseconds: float | None = None
    baseline: str | None = None  # "inductor", `ITS_OWN`, or what stood in: "eager", "lower bound" or a scaled time
    margin: float = 0.0  # the share of the baseline's time that a winner must save

    @property
    def wins(self) -> bool:
        if self.fault is not None:
            return False
        if self.milliseconds is None or self.baseline_milliseconds is None:
            return True
        return self.milliseconds < self.baseline_milliseconds * (1 - self.least_gain)

    @property
    def least_gain(self) -> float:
        return OWN_MARGIN if self.baseline == ITS_OWN else self.margin


@dataclass(frozen=True)
class Baseline:
    """What a kernel has to beat. All None in the interpreter."""

    milliseconds: float | None = None  # GPU time, as in a `Trial`
    name: str | None = None  # as in a `Verdict`
    code: str | None = None  # Inductor's Triton kernels and the function that calls them


class Judge(Protocol):
    def trials(self, kernels: Sequence[Kernel], deadline: float) -> list[Trial | None]:
        """Compile in parallel, then check and time each. None for those not reached by `time.monotonic()` deadline."""

    def check(self, kernel: Kernel) -> Trial:
        """For a written kernel: every input case and the hard draws, then timed as in `trials`."""

    def verdict(self, kernel: Kernel, written: bool = False) -> Verdict:
        """Every input case, with the hard draws if `written`, the race against the baseline, and a check after it."""

    def baseline(self) -> Baseline:
        """Waits for Inductor's compile."""

    def profile(self, kernels: Sequence[Kernel]) -> list[dict[str, float] | None]:
        """The throughput of "sm", "dram" and "l2" in percent of peak. None where Nsight Compute does not give it."""
