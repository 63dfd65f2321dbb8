"""A table of timings, standing in for the compiler and the GPU."""

import ast
import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from benchmarks.ablation.tabulate import GRIDS
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Schedule, Work
from torch_kband.measure.protocol import Resources, Trial
from torch_kband.search.families import Derived


class Table:
    """A `Space`, and the part of a `Judge` that rounds of the built-in proposer use."""

    def __init__(self, path: Path) -> None:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        self.rows = {Schedule(row["lowering"], **_read(row, Schedule)): row for row in rows}
        self._starts = [schedule for schedule, row in self.rows.items() if row["start"] == "True"]
        self._kernels = {row["kernel"]: Kernel(row["kernel"], ()) for row in rows}
        # Schedules that give the same kernel are one trial, as they are in a search.
        self.results = {row["kernel"]: _trial(row) for row in reversed(rows)}
        self.best = min(trial.milliseconds or math.inf for trial in self.results.values())

    def starts(self) -> list[Schedule]:
        return self._starts

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return GRIDS[lowering] if lowering == self._starts[0].lowering else {}

    def build(self, schedule: Schedule) -> Kernel:
        return self._kernels[self.rows[schedule]["kernel"]]

    def work(self, schedule: Schedule) -> Work:
        return Work(**_read(self.rows[schedule], Work))

    def trials(self, kernels: Sequence[Kernel], deadline: float) -> list[Trial]:
        return [self.results[kernel.source] for kernel in kernels]


class Tabulated(Derived):
    """The product's moves, less those that leave the table."""

    space: Table

    def neighbours(self, setting: Schedule, strategy: str) -> list[Schedule]:
        return [other for other in super().neighbours(setting, strategy) if other in self.space.rows]

    def repairs(self, setting: Schedule) -> Iterator[Schedule]:
        return (other for other in super().repairs(setting) if other in self.space.rows)


def _read(row: Mapping[str, str], record: type) -> dict[str, Any]:
    names = (field.name for field in fields(record) if field.name in row.keys() - {"lowering"})
    return {name: ast.literal_eval(row[name] or "None") for name in names}


def _trial(row: Mapping[str, str]) -> Trial:
    if not row["milliseconds"]:
        return Trial("did not fit, or was wrong")
    return Trial(None, 0.0, float(row["milliseconds"]), Resources(**_read(row, Resources)))
