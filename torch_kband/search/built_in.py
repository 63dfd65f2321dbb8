"""The built-in proposer: it changes a kernel's settings."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.errors import KernelError
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.families import Family
from torch_kband.search.forecast import forecast
from torch_kband.search.strategies import STRATEGIES


class BuiltIn:
    """Each call gives a kernel that it has not given before, or None once it has no more for those arguments."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._settings: set[tuple[Family, Any]] = set()
        self._digests: set[str] = set()
        self._neighbours: dict[tuple[Attempt, str], list[Any]] = {}
        self._ranked: dict[tuple[Attempt, str], list[tuple[float, Any]]] = {}  # untried moves, the best forecast last

    def study(self, history: Sequence[Attempt]) -> None:
        """Forecast every untried move. From now on `improve` makes the most promising one, not a random one."""
        timed = [attempt for attempt in history if attempt.timed]
        moves = {(parent, strategy): self._moves(parent, strategy) for parent in timed for strategy in STRATEGIES}
        offered = [(parent.candidate.family, one) for (parent, _), settings in moves.items() for one in settings]
        times = _forecasts(timed, dict.fromkeys(offered))
        for (parent, strategy), settings in moves.items():
            ranked = [(times.get((parent.candidate.family, one), parent.milliseconds), one) for one in settings]
            self._ranked[parent, strategy] = sorted(ranked, key=lambda move: -move[0])

    def outlook(self, parent: Attempt, strategy: str) -> float | None:
        """The milliseconds forecast for what `improve` would give."""
        ranked = self._ranked[parent, strategy]
        while ranked and (parent.candidate.family, ranked[-1][1]) in self._settings:
            ranked.pop()
        return ranked[-1][0] if ranked else None

    def improve(self, parent: Attempt, strategy: str) -> Candidate | None:
        if (parent, strategy) in self._ranked:
            settings = [setting for _, setting in reversed(self._ranked[parent, strategy])]
        else:
            settings = self._moves(parent, strategy)
            self._rng.shuffle(settings)
        return self.first_new(parent.candidate.family, settings, parent, strategy)

    def _moves(self, parent: Attempt, strategy: str) -> list[Any]:
        family = parent.candidate.family
        if (parent, strategy) not in self._neighbours:
            self._neighbours[parent, strategy] = family.neighbours(parent.setting, strategy)
        return [setting for setting in self._neighbours[parent, strategy] if (family, setting) not in self._settings]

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
            except Exception as error:
                if family.text is None:
                    raise
                return Candidate(family, setting, None, f"cannot be derived: {error!r}", parent, strategy)
            if kernel.digest not in self._digests:
                self._digests.add(kernel.digest)
                return Candidate(family, setting, kernel, None, parent, strategy)
        return None

    def forget(self, candidate: Candidate) -> None:
        """It was never measured, so it may be given again."""
        self._settings.discard((candidate.family, candidate.setting))
        if candidate.kernel:
            self._digests.discard(candidate.kernel.digest)


def _forecasts(timed: Sequence[Attempt], untried: Iterable[tuple[Family, Any]]) -> dict[tuple[Family, Any], float]:
    """Each from the kernels of its own family and lowering. Without any, there is none."""
    groups = defaultdict(list)
    for family, setting in untried:
        groups[family, family.lowering(setting)].append(setting)
    times: dict[tuple[Family, Any], float] = {}
    for (family, lowering), settings in groups.items():
        if known := [one for one in timed if (one.candidate.family, one.candidate.lowering) == (family, lowering)]:
            tried, milliseconds = [family.to_dict(one.setting) for one in known], [one.milliseconds for one in known]
            hopes = forecast(tried, milliseconds, [family.to_dict(setting) for setting in settings])
            times.update(((family, setting), hope) for setting, hope in zip(settings, hopes))
    return times
