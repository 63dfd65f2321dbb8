"""What was found for each file, and KernelBench's figures over all of them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any

BASELINES = ("eager", "inductor")
THRESHOLDS = {"fast_1": 1.0, "fast_1.2": 1.2}


@dataclass
class Row:
    file: str
    correct: bool = False
    note: str | None = None  # why it is not correct, or what limits its figures
    error: float | None = None  # the largest relative RMS error of any output
    regions: list[dict[str, Any]] | None = None  # None if kband did not compile it
    milliseconds: dict[str, float] = field(default_factory=dict)  # GPU time, by contender

    @property
    def replaced(self) -> int:
        return sum(region["status"] == "replaced" for region in self.regions or ())

    def speedup(self, baseline: str) -> float | None:
        if not (self.correct and self.milliseconds.get("kband")):
            return None
        if baseline == "inductor" and not self.replaced:
            return 1.0  # both ran Inductor's code, so any difference is noise
        theirs = self.milliseconds.get(baseline)
        return theirs / self.milliseconds["kband"] if theirs else None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"speedups": {baseline: self.speedup(baseline) for baseline in BASELINES}}


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    """Shares are of all the files. A mean is of those that have a speed-up, which only correct ones do."""
    correct = sum(row.correct for row in rows)
    against = {baseline: _against(rows, baseline) for baseline in BASELINES}
    return {"files": len(rows), "correct": correct, "share_correct": correct / len(rows), "against": against}


def _against(rows: Sequence[Row], baseline: str) -> dict[str, float] | None:
    speedups = [x for row in rows if (x := row.speedup(baseline)) is not None]
    if not speedups:
        return None
    shares = {name: sum(x > least for x in speedups) / len(rows) for name, least in THRESHOLDS.items()}
    return shares | {"geometric_mean": geometric_mean(speedups), "timed": len(speedups)}
