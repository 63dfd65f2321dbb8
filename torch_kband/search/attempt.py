"""A kernel on its way through a search."""

import math
from dataclasses import dataclass
from typing import Any

from torch_kband.kernel.plan import Kernel
from torch_kband.measure.protocol import Trial
from torch_kband.search.families import Family


@dataclass(frozen=True, eq=False)
class Candidate:
    family: Family
    setting: Any  # a schedule, or the values of knobs
    kernel: Kernel | None  # None if it could not be built
    fault: str | None = None  # why not
    parent: "Attempt | None" = None
    strategy: str | None = None  # None for a start or a repair

    @property
    def lowering(self) -> str:
        return self.family.lowering(self.setting)

    @property
    def written(self) -> bool:
        """Whether somebody's text is behind it, so that nothing is known of it until the gate has seen it."""
        return self.family.text is not None


@dataclass(frozen=True, eq=False)
class Attempt:
    candidate: Candidate
    trial: Trial

    @property
    def setting(self) -> Any:
        return self.candidate.setting

    @property
    def name(self) -> str:
        """The same in every run."""
        return self.candidate.kernel.digest[:8] if self.candidate.kernel else ""

    @property
    def correct(self) -> bool:
        return self.trial.fault is None

    @property
    def milliseconds(self) -> float:
        """Infinite for a failure, so that it sorts last and earns nothing."""
        if self.trial.fault is not None or self.trial.milliseconds is None:
            return math.inf
        return max(self.trial.milliseconds, 1e-6)

    @property
    def timed(self) -> bool:
        return self.milliseconds < math.inf
