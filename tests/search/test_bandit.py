import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from torch_kband.lower.schedule import Schedule, Work
from torch_kband.measure.protocol import Resources, Trial
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import DEFAULT, PUBLISHED, Bandit
from torch_kband.search.clusters import partition
from torch_kband.search.families import Derived
from torch_kband.search.roofline import estimate_peaks, signature


def timed(milliseconds, registers=64):
    trial = Trial(None, 0.0, milliseconds, Resources(registers, 1024, 128, 0.5))
    return Attempt(Candidate(Derived(None), Schedule("streamed"), None), trial)


def bandit_with(pool, policy=DEFAULT, sm=10.0, dram=10.0, l2=10.0):
    def used(attempt):
        return {name: share / attempt.milliseconds for name, share in (("sm", sm), ("dram", dram), ("l2", l2))}

    bandit = Bandit(policy, used, random.Random(0))
    for attempt in pool:
        bandit.add(attempt)
    return bandit


@pytest.mark.parametrize(
    ("used", "opened"),
    [
        ({"dram": 90}, {"tiling", "pipeline", "reordering", "algorithm"}),
        ({"sm": 95, "dram": 90, "l2": 80}, {"tiling", "algorithm"}),
    ],
)
def test_a_saturated_resource_closes_its_strategies(used, opened):
    bandit = bandit_with([timed(1.0)], **used)
    assert {bandit.pull().strategy for _ in range(20)} == opened


def test_a_rewarded_strategy_stays_ahead_across_reclustering():
    bandit = bandit_with([timed(1.0, registers) for registers in (32, 33, 128, 129, 254, 255)])
    pulled = Counter()
    for _ in range(60):
        pull = bandit.pull()
        bandit.reward(pull, timed(0.5 if pull.strategy == "pipeline" else 2.0))
        pulled[pull.strategy] += 1
    assert pulled["pipeline"] > 35


@pytest.mark.parametrize(("policy", "parent"), [(DEFAULT, 1.0), (PUBLISHED, 4.0)])
def test_the_default_builds_on_the_fastest_and_the_preset_on_headroom(policy, parent):
    bandit = bandit_with([timed(1.0), timed(4.0)], policy, sm=60, dram=60, l2=60)
    pulls = [bandit.pull() for _ in range(20)]
    assert {pull.parent.milliseconds for pull in pulls} == {parent}
    bandit.reward(pulls[0], timed(0.5))
    bandit.reward(pulls[1], replace(timed(0.5), trial=Trial("wrong", milliseconds=0.5)))
    assert (pulls[0].reward, pulls[1].reward) == (1 - 0.5 / parent, 0)


def test_clusters_group_like_kernels_and_survive_equal_ones():
    pool = [timed(1.0, registers) for registers in (30, 32, 34, 250, 252, 254)]
    found = {cluster.centre: cluster.members for cluster in partition(pool, 2, seed=0)}
    assert found == {pool[1]: pool[:3], pool[4]: pool[3:]}
    assert len(partition([timed(0.1) for _ in range(6)], 3, seed=0)) == 1


def test_the_roofline_of_an_h100(monkeypatch):
    clocks = {"clock_rate": 1_980_000, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, **clocks)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    used = signature(Work(3.35e9 / 2, 1e12, 1.07e12 / 4, 0), 1.0, estimate_peaks(torch.device("cuda")))
    assert used == pytest.approx({"dram": 50, "sm": 25, "l2": 100}, rel=0.01)


def test_without_the_mask_every_strategy_is_open():
    bandit = bandit_with([timed(1.0)], replace(DEFAULT, masked=False), sm=95, dram=90, l2=80)
    assert len({bandit.pull().strategy for _ in range(20)}) == 7


def test_a_forecast_outweighs_the_parents_time_and_no_move_means_no_pull():
    fast, slow = timed(1.0), timed(1.3)
    bandit = bandit_with([fast, slow])
    hopes = {(fast, "tiling"): 1.2, (fast, "pipeline"): 1.1, (slow, "pipeline"): 0.9}
    pull = bandit.pull(outlook=lambda parent, strategy: hopes.get((parent, strategy)))
    assert (pull.parent, pull.strategy) == (slow, "pipeline")
    assert bandit.pull(outlook=lambda parent, strategy: None) is None
