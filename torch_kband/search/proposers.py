"""Where candidates come from."""

import random
from collections.abc import Iterable
from typing import Protocol

from torch_kband.formula.errors import Unsupported
from torch_kband.lower.schedule import Schedule, Space
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.strategies import neighbours, repairs


class Proposer(Protocol):
    """Each call gives a kernel that it has not given before, or None once it has no more for those arguments."""

    def improve(self, parent: Attempt, strategy: str) -> Candidate | None: ...

    def repair(self, failed: Attempt) -> Candidate | None: ...


class ScheduleProposer:
    """Changes the schedule, and has the compiler derive the kernel."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        self._space, self._rng = space, rng
        self._schedules: set[Schedule] = set()
        self._digests: set[str] = set()

    def improve(self, parent: Attempt, strategy: str) -> Candidate | None:
        schedules = neighbours(self._space, parent.schedule, strategy)
        self._rng.shuffle(schedules)
        return self.first_new(schedules, parent, strategy)

    def repair(self, failed: Attempt) -> Candidate | None:
        return self.first_new(repairs(self._space, failed.schedule), failed)

    def first_new(
        self, schedules: Iterable[Schedule], parent: Attempt | None = None, strategy: str | None = None
    ) -> Candidate | None:
        for schedule in schedules:
            if schedule in self._schedules:
                continue
            self._schedules.add(schedule)
            try:
                kernel = self._space.build(schedule)
            except Unsupported as reason:
                return Candidate(schedule, None, f"cannot be derived: {reason}", parent, strategy)
            if kernel.digest not in self._digests:
                self._digests.add(kernel.digest)
                return Candidate(schedule, kernel, None, parent, strategy)
        return None
