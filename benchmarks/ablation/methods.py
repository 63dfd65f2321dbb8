"""The searches that are compared. All begin with the table's first guesses."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.ablation.table import Table, Tabulated
from torch_kband.kernel.plan import Kernel
from torch_kband.measure.protocol import Trial
from torch_kband.search.bandit import DEFAULT, PUBLISHED, Arm, Bandit, Policy
from torch_kband.search.built_in import BuiltIn
from torch_kband.search.journal import Journal
from torch_kband.search.progress import Progress
from torch_kband.search.roofline import estimate_peaks
from torch_kband.search.rounds import LARGEST_BATCH, Rounds
from torch_kband.search.signatures import Signatures
from torch_kband.search.strategies import STRATEGIES

NEAR = 1.03  # times the table's best
PLOTTED_TRIALS = 100

Lags = list[float]  # each trial's time over the table's best, in the order drawn; infinite for a failure

_H200 = SimpleNamespace(
    major=9, minor=0, multi_processor_count=132, clock_rate=1980000, memory_clock_rate=3201000, memory_bus_width=6016
)
with mock.patch.object(torch.cuda, "get_device_properties", return_value=_H200):
    _PEAKS = estimate_peaks(torch.device("cuda"))


class _RoundRobin(Bandit):
    def choose(self, arms: Sequence[Arm]) -> Arm:
        order = list(STRATEGIES)
        last = order.index(self.pulls[-1].strategy) if self.pulls else -1
        return min(arms, key=lambda arm: (order.index(arm.strategy) - last - 1) % len(order))


class _RandomArm(Bandit):
    def choose(self, arms: Sequence[Arm]) -> Arm:
        (arm,) = self._rng.choices(arms, [len(arm.penalties) for arm in arms])
        return replace(arm, penalties={self._rng.choice(list(arm.penalties)): 0.0})


class _Enough(Exception):
    pass


class _Recorder:
    """A judge that ends the search once there is nothing more to learn from it."""

    def __init__(self, table: Table, least_trials: float) -> None:
        self.lags: Lags = []
        self._table, self._least_trials = table, least_trials

    def trials(self, kernels: Sequence[Kernel], deadline: float) -> list[Trial]:
        trials = self._table.trials(kernels, deadline)
        self.lags += [(trial.milliseconds or math.inf) / self._table.best for trial in trials]
        if len(self.lags) >= self._least_trials and min(self.lags) <= NEAR:
            raise _Enough
        return trials


def search(
    table: Table, seed: int, policy: Policy = DEFAULT, kind: type[Bandit] = Bandit, own_stop: bool = False
) -> Lags:
    """Unless `own_stop`, it goes on until it is near the best or has no move left."""
    rng, judge = random.Random(seed), _Recorder(table, math.inf if own_stop else PLOTTED_TRIALS)
    bandit = kind(policy, Signatures(_PEAKS, None, math.inf), rng)
    rounds = Rounds(judge, bandit, BuiltIn(rng), Progress("", math.inf), math.inf, Journal())
    with suppress(_Enough):
        rounds.start(Tabulated(table))
        rounds.settle(thorough=not own_stop, size=LARGEST_BATCH)
    return judge.lags


def random_choice(table: Table, seed: int) -> Lags:
    kernels = [table.build(schedule) for schedule in table.rows]
    random.Random(seed).shuffle(kernels)
    judge = _Recorder(table, math.inf)
    judge.trials(list(dict.fromkeys([*map(table.build, table.starts()), *kernels])), math.inf)
    return judge.lags


METHODS: dict[str, Callable[[Table, int], Lags]] = {
    "default": search,
    "published preset": partial(search, policy=PUBLISHED),
    "no clusters": partial(search, policy=replace(DEFAULT, clusters=1)),
    "no mask": partial(search, policy=replace(DEFAULT, masked=False)),
    "no forecast": partial(search, policy=replace(DEFAULT, forecast_weight=0)),
    "round-robin": partial(search, policy=replace(DEFAULT, clusters=1, masked=False), kind=_RoundRobin),
    "random arm": partial(
        search, policy=replace(DEFAULT, clusters=1, masked=False, forecast_weight=0), kind=_RandomArm
    ),
    "random choice": random_choice,
}
