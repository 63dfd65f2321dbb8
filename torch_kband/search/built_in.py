"""The built-in proposer: it changes a kernel's settings."""

import random
from collections.abc import Iterable
from typing import Any

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.errors import KernelError
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.families import Family


class BuiltIn:
    """Each call gives a kernel that it has not given before, or None once it has no more for those arguments."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._settings: set[tuple[Family, Any]] = set()
        self._digests: set[str] = set()

    def improve(self, parent: Attempt, strategy: str) -> Candidate | None:
        family = parent.candidate.family
        settings = family.neighbours(parent.setting, strategy)
        self._rng.shuffle(settings)
        return self.first_new(family, settings, parent, strategy)

    def repair(self, failed: Attempt) -> Candidate | None:
        family = failed.candidate.family
        return self.first_new(family, family.repairs(failed.setting), failed)

    def first_new(
        self, family: Family, settings: Iterable[Any], parent: Attempt | None = None, strategy: str | None = None
    ) -> Candidate | None:
        for setting in settings:
            if (family, setting) in self._settings:
                continue
            self._settings.add((family, setting))
            try:
                kernel = family.build(setting)
            except (Unsupported, KernelError) as reason:
                return Candidate(family, setting, None, f"cannot be derived: {reason}", parent, strategy)
            if kernel.digest not in self._digests:
                self._digests.add(kernel.digest)
                return Candidate(family, setting, kernel, None, parent, strategy)
        return None

    def forget(self, candidate: Candidate) -> None:
        """It was never measured, so it may be given again."""
        self._settings.discard((candidate.family, candidate.setting))
        if candidate.kernel:
            self._digests.discard(candidate.kernel.digest)
