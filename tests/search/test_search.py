import json
import math
import random
import re
import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.schedule import Schedule, Work
from torch_kband.measure.protocol import Resources, Trial, Verdict
from torch_kband.search import built_in, finalists, progress, rounds, run, signatures
from torch_kband.search.bandit import DEFAULT, PUBLISHED
from torch_kband.search.priors import Priors
from torch_kband.search.run import search
from torch_kband.search.summary import Summary, summary_of

CHOICES = {
    "rows": (16, 32, 64, 128, 256),
    "columns": (16, 32, 64, 128),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3, 4),
    "heads_first": (False, True),
    "exact_dots": (False, True),
}
STARTS = [Schedule("streamed", rows, columns) for rows, columns in product((64, 128), (32, 64, 128))]
BEST = Schedule("streamed", rows=256, columns=64, warps=8, stages=2)


class World:
    """A space, a judge and a clock. Time grows with the distance from one best schedule."""

    def __init__(self):
        self.now, self.batches, self.judged, self.schedules = 0.0, [], [], {}
        self.first_guesses, self.fields, self.best, self.baseline = STARTS, CHOICES, BEST, 100.0
        self.unsupported = self.trial_fault = self.verdict_fault = lambda schedule: None

    def monotonic(self):
        return self.now

    def starts(self):
        return self.first_guesses

    def choices(self, lowering):
        return self.fields

    def build(self, schedule):
        if self.unsupported(schedule):
            raise Unsupported("too wide")
        kernel = Kernel(repr(replace(schedule, heads_first=False)), ())  # a field that changes nothing
        self.schedules.setdefault(kernel, schedule)
        return kernel

    def work(self, schedule):
        return Work(1e8, 1e11 / schedule.rows, 1e11, 1e9)

    def milliseconds(self, schedule):
        ratios = [getattr(schedule, name) / getattr(self.best, name) for name in ("rows", "columns", "warps", "stages")]
        distance = sum(abs(math.log2(ratio)) for ratio in ratios) + 9 * (schedule.lowering != self.best.lowering)
        return 1.2 ** (distance + 5 * schedule.exact_dots)

    def trials(self, kernels, deadline):
        self.now += 2 if self.batches else 12
        self.batches.append([self.schedules[kernel] for kernel in kernels])
        results = []
        for schedule in self.batches[-1]:
            self.now += 0.1
            used = Resources(schedule.rows, schedule.columns * schedule.stages, 32 * schedule.warps, 0.25)
            fault = self.trial_fault(schedule)
            trial = Trial(fault) if fault else Trial(None, 1e-3, self.milliseconds(schedule), used)
            results.append(trial if self.now <= deadline else None)
        return results

    def verdict(self, kernel, written=False):
        schedule = self.schedules[kernel]
        self.judged.append(schedule)
        return Verdict(self.verdict_fault(schedule), 1e-3, self.milliseconds(schedule), self.baseline, "inductor")

    def search(self, budget_seconds=60, device="cuda", label="layer", **options):
        self.now, self.batches, self.judged = 0.0, [], []
        return search(self, self, budget_seconds=budget_seconds, device=torch.device(device), label=label, **options)


@pytest.fixture
def world(monkeypatch):
    world = World()
    for module in (run, rounds, progress, signatures):
        monkeypatch.setattr(module, "time", world)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(rounds, "batch_size", lambda: 12)
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return world


def test_its_summary_counts_every_pull_and_survives_storage(world):
    summary = summary_of(outcome := world.search())
    assert Summary.from_dict(json.loads(json.dumps(summary.to_dict()))) == summary
    assert summary.trials[summary.finalist].milliseconds == 1.0 and summary.work == world.work(BEST)
    for arm in summary.arms:
        own = [one for one in outcome.history if one.candidate.strategy == arm.strategy]
        assert arm.pulls == len(own) >= arm.gains >= arm.reward
    assert sum(arm.pulls for arm in summary.arms) == len(summary.trials) - len(STARTS)
    assert any(arm.gains for arm in summary.arms)


@pytest.mark.parametrize("seed", range(12))
def test_it_finds_the_best_and_tries_no_kernel_twice(world, seed):
    rng = random.Random(seed)
    world.best = Schedule("streamed", **{name: rng.choice(CHOICES[name]) for name in list(CHOICES)[:4]})
    outcome = world.search(seed=seed)
    assert outcome.kernel == world.build(world.best)
    assert len({attempt.candidate.kernel for attempt in outcome.history}) == len(outcome.history) < 100
    assert all(getattr(one.setting, name) in CHOICES[name] for one in outcome.history for name in CHOICES)
    assert world.batches[0] == STARTS
    assert max(map(len, world.batches)) == 12


@pytest.mark.parametrize("policy", [DEFAULT, PUBLISHED])
def test_a_seed_fixes_the_search(world, policy):
    tried = [[one.setting for one in world.search(25, seed=seed, policy=policy).history] for seed in (1, 1, 2)]
    assert tried[0] == tried[1] != tried[2]


def test_the_first_start_is_measured_whatever_the_budget(world):
    outcome = world.search(0)
    assert [attempt.setting for attempt in outcome.history] == [outcome.finalist.setting] == STARTS[:1]


def test_an_unreached_start_stands_in_for_a_failed_one(world):
    world.trial_fault = lambda schedule: "out of shared memory" if schedule == STARTS[0] else None
    assert world.search(0).kernel == world.build(STARTS[1])


@pytest.mark.parametrize(("budget", "batches"), [(13, 1), (17, 2), (20, 3)])
def test_no_round_begins_that_cannot_finish(world, budget, batches):
    world.search(budget, thorough=True)
    assert len(world.batches) == batches
    assert world.now <= budget


def test_only_a_thorough_search_goes_on_without_gains(world):
    world.best = STARTS[0]
    world.search()
    assert len(world.batches) == 3
    world.search(thorough=True)
    assert world.now > 55


def test_it_stops_when_the_moves_are_used_up(world):
    world.fields = {"stages": (2, 3, 4)}
    assert len(world.search(1e9, thorough=True).history) == 3 * len(STARTS)


@pytest.mark.parametrize("others", [[], [Schedule("chunked")]])
def test_a_lowering_whose_starts_all_fail_is_shrunk(world, others):
    def fault(schedule):
        fits = schedule.lowering == "chunked" or schedule.rows * schedule.columns * schedule.stages <= 1024
        return None if fits else "out of shared memory"

    world.first_guesses, world.trial_fault = STARTS + others, fault
    outcome = world.search()
    assert world.batches[1][0] == Schedule("streamed", rows=32, columns=16, stages=2)
    assert outcome.kernel is not None
    assert (outcome.finalist.setting.lowering, outcome.faults) == ("streamed", ("out of shared memory",))


def test_a_schedule_that_cannot_be_built_is_a_failed_trial(world):
    world.unsupported = lambda schedule: schedule.rows == 64
    outcome = world.search()
    assert outcome.kernel == world.build(BEST)
    assert outcome.history[0].trial.fault == "cannot be derived: too wide"


def test_when_every_trial_fails_there_is_no_verdict(world):
    world.trial_fault = lambda schedule: "wrong"
    outcome = world.search(20)
    assert (outcome.kernel, outcome.verdict, outcome.faults, outcome.slower) == (None, None, ("wrong",), False)


@pytest.mark.parametrize("budget", [0, 60])
def test_after_a_fault_other_arithmetic_goes_next(world, budget):
    world.verdict_fault = lambda schedule: None if schedule.exact_dots else "inexact"
    outcome = world.search(budget)
    assert [schedule.exact_dots for schedule in world.judged] == [False, True]
    assert (outcome.kernel, outcome.faults) == (world.build(world.judged[1]), ("inexact",))


def test_only_a_few_go_to_the_full_gate(world):
    world.verdict_fault = lambda schedule: "wrong"
    outcome = world.search()
    assert (outcome.kernel, outcome.slower, len(set(world.judged))) == (None, False, finalists.MOST_VERDICTS)


def test_a_slower_kernel_ends_the_search(world):
    world.baseline = 0.5
    outcome = world.search()
    assert (outcome.kernel, outcome.slower, len(world.judged)) == (None, True, 1)


def test_the_interpreter_takes_the_first_start_that_passes(world, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.cluster", None)
    world.unsupported = lambda schedule: schedule == STARTS[0]
    world.verdict_fault = lambda schedule: "wrong" if schedule == STARTS[1] else None
    assert world.search(device="cpu").kernel == world.build(STARTS[2])
    assert (world.batches, world.judged, capsys.readouterr().err) == ([], STARTS[1:3], "")


def test_a_log_gets_two_plain_lines(world, capsys):
    world.search(label="[/bold] x[i]\n:smile:")
    captured = capsys.readouterr()
    first, last = captured.err.splitlines()
    assert (captured.out, first) == ("", "kband: [/bold] x[i] :smile:: searching for up to 60 s")
    assert re.search(r"100.00x the speed of inductor \(\d+ s, \d+ trials, best 1 ms\)$", last)


def test_a_terminal_gets_a_live_line_without_markup(world, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    world.search(label="[/bold]")
    shown = capsys.readouterr().err
    assert "\r" in shown
    assert "kband: [/bold]: 100.00x" in shown


def test_the_preset_makes_no_forecast(world, monkeypatch):
    monkeypatch.delattr(built_in, "forecast")
    assert len(world.search(policy=PUBLISHED).history) > len(STARTS)


def test_a_search_leaves_priors_for_the_next(world, tmp_path):
    parent = world.search(priors=Priors(tmp_path / "priors.json")).history[0]
    learnt, start = (Priors(path).reward("built-in", parent, "tiling") for path in (tmp_path / "priors.json", None))
    assert learnt > start
