"""From a region to the operator that stands for it, with a backward pass where gradients are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from torch_kband.backend.autograd import Operator, training_operator
from torch_kband.backend.ledger import Attempt, Ledger
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.shares import Share
from torch_kband.backend.splice import blank_operator, eager_operator, operator_for
from torch_kband.measure.protocol import uses_atomics
from torch_kband.region.graph import Gradient, Region

LONG = 32  # steps, from which their launches alone make a loop worth a kernel, and Inductor slow to compile it


class Halves(Protocol):
    """Operators without gradients, for a forward region and for its `Gradient.region` alike."""

    @property
    def ledger(self) -> Ledger: ...

    @property
    def device(self) -> torch.device: ...

    def kernel(self, attempt: Attempt, region: Region) -> Operator:
        """Fills in the attempt, as `Ledger.kernel` does. Raises `Kept`."""

    def plain(self, region: Region) -> Operator | None:
        """For a half without a kernel. None leaves its ATen calls to Inductor, which takes the traced sizes."""


@dataclass(frozen=True)
class StaticHalves:
    ledger: Ledger
    device: torch.device
    real_inputs: Callable[[], Sequence[torch.Tensor] | None]  # of the forward region
    share: Callable[[], Share]
    unlifted: str | None = None

    def kernel(self, attempt: Attempt, region: Region) -> Operator:
        kernel = self.ledger.kernel(attempt, region, self.device, self.real_inputs, self.share, self.unlifted)
        if (job := self.ledger.job).settings.capture_dir:
            return (blank_operator if job.is_throwaway else eager_operator)(region, self.device)
        return operator_for(kernel, region, self.device)

    def plain(self, region: Region) -> Operator | None:
        return eager_operator(region, self.device) if _is_long(region) else None


def operator_of(
    halves: Halves, attempt: Attempt, region: Region, gradient: Gradient | None, recomputes: bool = False
) -> Operator:
    """Raises `Kept`. `recomputes` says that a kept region would run eagerly, and again for its gradients."""
    attempt.runs_eagerly = recomputes
    if gradient is None:
        return _forward(halves, attempt, region)
    forward, lost = None, None
    try:
        forward = _forward(halves, attempt, region)
    except Kept as kept:
        if kept.cause is not Cause.SLOWER or _is_long(region):
            raise
        lost = kept
    with halves.ledger.backward_of(attempt) as second:
        backward: Operator | None = halves.kernel(second, gradient.region)
    if second.report.reason:
        # Autograd's own backward pass needs no second forward pass, so elsewhere this pair cannot win.
        if lost or (halves.ledger.is_for_gpu(halves.device) and not recomputes):
            raise lost or Kept(Cause.NEEDS_GRADIENTS, f"its backward pass {second.report.reason}")
        backward, second.kernel = halves.plain(gradient.region), None  # one may have been found, and not load
    elif not (recomputes or attempt.saves_memory):
        _check_race(attempt.report, second.report)
    if lost:
        forward, attempt.report.lowering, attempt.report.error = halves.plain(region), None, None
        attempt.report.reason = f"only its backward pass is replaced, as its forward pass {lost}"
    return training_operator(gradient, forward, backward)


def eager_operator_of(region: Region, gradient: Gradient | None, device: torch.device) -> Operator:
    """Runs the region call by call, out of Inductor's sight, and again for its gradients."""
    forward = eager_operator(region, device)
    return training_operator(gradient, forward, eager_operator(gradient.region, device)) if gradient else forward


def _forward(halves: Halves, attempt: Attempt, region: Region) -> Operator:
    """Dynamo compiles again when the setting changes. No backward kernel with atomics passes the gate."""
    operator, report = halves.kernel(attempt, region), attempt.report
    is_slower = report.milliseconds != report.best_milliseconds  # as one that was cached to save memory may be
    if report.milliseconds and is_slower and not attempt.saves_memory:
        times = f"{report.milliseconds:.3g} ms against {report.baseline_milliseconds:.3g} ms"
        raise Kept(Cause.SLOWER, f"the best kernel takes {times} for {report.baseline}")
    if torch.are_deterministic_algorithms_enabled() and attempt.kernel and uses_atomics(attempt.kernel):
        raise Kept(Cause.NOT_DETERMINISTIC, "its kernel uses atomics, whose order differs from run to run")
    return operator


def _check_race(forward: RegionReport, backward: RegionReport) -> None:
    """The backward kernel's baseline is both passes. The interpreter has no times."""
    if forward.best_milliseconds is None or backward.milliseconds is None or backward.baseline_milliseconds is None:
        return
    if (total := forward.best_milliseconds + backward.milliseconds) >= backward.baseline_milliseconds:
        times = f"{total:.3g} ms against {backward.baseline_milliseconds:.3g} ms"
        raise Kept(Cause.SLOWER, f"forward and backward take {times} for {backward.baseline}")


def _is_long(region: Region) -> bool:
    return any(loop.length >= LONG for loop in region.forward.loops)
