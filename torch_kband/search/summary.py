"""What is kept of a finished search, so that a later process can still show how it went."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torch_kband.cache.record import DAMAGE
from torch_kband.lower.schedule import Work
from torch_kband.search.roofline import Peaks

if TYPE_CHECKING:
    from torch_kband.search.run import Outcome

_LEAST, _MOST = 1e-9, 1e24  # of any number but 0, so that ratios and their logarithms are finite


@dataclass(frozen=True)
class Tried:
    lowering: str
    strategy: str | None  # None for a start or a repair
    passed: bool
    milliseconds: float | None  # GPU time


@dataclass(frozen=True)
class ArmTotals:
    """Over all clusters, which are drawn anew during a search."""

    proposer: str
    strategy: str
    pulls: int
    gains: int  # the pulls that earned a reward
    reward: float


@dataclass(frozen=True)
class Summary:
    trials: tuple[Tried, ...]
    arms: tuple[ArmTotals, ...] = ()
    finalist: int | None = None  # its place among the trials
    work: Work | None = None  # of the finalist, if it was timed
    peaks: Peaks | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"trials": [*map(asdict, self.trials)], "arms": [*map(asdict, self.arms)]}

    @staticmethod
    def from_dict(data: Any) -> "Summary | None":
        """None if it is missing or ill-shaped. It may come from a bundle, and no kernel depends on it."""
        try:
            trials = tuple(
                Tried(str(x["lowering"]), x["strategy"] and str(x["strategy"]), bool(x["passed"]), _time(x))
                for x in data["trials"]
            )
            arms = tuple(
                ArmTotals(str(x["proposer"]), str(x["strategy"]), *map(_amount, (x["pulls"], x["gains"], x["reward"])))
                for x in data["arms"]
            )
            finalist = None if data["finalist"] is None else range(len(trials)).index(data["finalist"])
            return Summary(trials, arms, finalist, _amounts(Work, data["work"]), _amounts(Peaks, data["peaks"]))
        except DAMAGE:
            return None


def summary_of(outcome: "Outcome") -> Summary:
    trials = tuple(
        Tried(x.candidate.lowering, x.candidate.strategy, x.correct, x.milliseconds if x.timed else None)
        for x in outcome.history
    )
    rewards = defaultdict(list)
    for pull in outcome.pulls:
        rewards[pull.proposer, pull.strategy].append(pull.reward)
    arms = tuple(ArmTotals(*arm, len(own), sum(x > 0 for x in own), sum(own)) for arm, own in rewards.items())
    place = next((n for n, attempt in enumerate(outcome.history) if attempt.candidate is outcome.finalist), None)
    if place is None or not (last := outcome.history[place]).timed:
        return Summary(trials, arms, place)
    return Summary(trials, arms, place, last.candidate.family.work(last.setting), outcome.peaks)


def _amount(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 <= value < _MOST:
        raise ValueError("no amount")
    return value if value > _LEAST else 0


def _time(trial: dict[str, Any]) -> float | None:
    return _amount(trial["milliseconds"] or 0) or None


def _amounts(kind: Any, data: dict[str, Any] | None) -> Any:
    return None if data is None else kind(**{name: _amount(data[name]) for name in kind.__dataclass_fields__})
