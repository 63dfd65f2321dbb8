"""A kernel on its way through a search."""

import math
from dataclasses import dataclass

from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Schedule
from torch_kband.measure.protocol import Trial


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    kernel: Kernel | None  # None if it could not be written
    fault: str | None = None  # why not
    parent: "Attempt | None" = None
    strategy: str | None = None  # None for a start or a repair


@dataclass(frozen=True, eq=False)
class Attempt:
    candidate: Candidate
    trial: Trial

    @property
    def schedule(self) -> Schedule:
        return self.candidate.schedule

    @property
    def milliseconds(self) -> float:
        """Infinite for a failure, so that it sorts last and earns nothing."""
        if self.trial.fault is not None or self.trial.milliseconds is None:
            return math.inf
        return max(self.trial.milliseconds, 1e-6)

    @property
    def timed(self) -> bool:
        return self.milliseconds < math.inf
