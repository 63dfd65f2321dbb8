"""Which baseline a kernel races. Scripted workers stand for those on a GPU."""

import pytest
import torch

from tests.gradient_checks import gradient_of
from tests.measure.test_gradients import gated_case
from torch_kband.kernel.plan import Kernel
from torch_kband.measure.protocol import LOWER_BOUND, UNRACED, Baseline, GateError, Task
from torch_kband.measure.rivals import Inductor, UnrolledInductor

CPU = torch.device("cpu")


class Worker:
    def __init__(self, ready=True, **replies):
        self.ready, self.replies, self.ended = ready, replies, False

    def ready_by(self, deadline, patient):
        if self.ready is None:
            raise GateError("it cannot compile")
        return self.ready

    def ask(self, request, *arguments):
        return dict(zip(("milliseconds", "baseline", "code"), self.replies[request]))

    def close(self):
        self.ended = True

    kill = close


def examiner(milliseconds, on_gpu=None):
    times = {"race": [milliseconds], "trial": [on_gpu or milliseconds]}
    return Worker(**times, time_eager=[90.0, "eager"], unrolled_bound=[3.0, LOWER_BOUND])


def inductor(ready=True):
    return Worker(ready, describe=[4.0, "inductor", "code"], race=[5.0, "inductor"])


def raced(rival):
    verdict = rival.race(Kernel("", ()))
    return verdict.baseline, verdict.baseline_milliseconds


@pytest.mark.parametrize(
    ("later", "baseline"), [(True, ("inductor", 5)), (False, ("eager", 90)), (None, ("eager", 90))]
)
def test_a_late_compile_counts_if_it_ends_before_the_race(later, baseline):
    worker, task = inductor(ready=False), Task(gradient_of(torch.sin, [torch.ones(4)]).region, CPU)
    rival = Inductor(task, examiner(1.0), lambda region: worker, 1.0)
    assert (rival.describe(), worker.ended) == (Baseline(90, "eager"), False)
    worker.ready = later
    assert (raced(rival), worker.ended) == (baseline, not later)
    assert rival.describe().code == ("code" if later else None)


@pytest.mark.parametrize(
    ("backward", "milliseconds", "seconds", "baseline"),
    [
        (False, 2.0, 1, (LOWER_BOUND, 3)),
        (True, 1.0, 1, (LOWER_BOUND, 3)),
        (True, 2.0, 1, ("eager", 90)),
        (True, 2.0, 11, ("inductor, scaled from 4 steps", 20)),
        (True, 2.0, 100, ("inductor", 5)),
    ],
)
def test_a_long_loop_gets_a_closer_baseline_only_if_its_passes_miss_the_bound(
    backward, milliseconds, seconds, baseline
):
    region = gated_case(20)[0]
    task = Task(region if backward else region.forward, CPU)
    assert raced(UnrolledInductor(task, examiner(milliseconds), lambda region: inductor(), seconds)) == baseline


def test_inductor_is_not_waited_for_where_the_loop_would_run_eagerly():
    task = Task(gated_case(20)[0], CPU, runs_eagerly=True)
    assert raced(UnrolledInductor(task, examiner(2.0), None, 11)) == ("eager", 90)


def test_a_disturbed_race_against_the_bound_goes_by_gpu_time():
    rival = UnrolledInductor(Task(gated_case(20)[0], CPU), examiner(6.0, on_gpu=1.0), None, 1)
    verdict = rival.race(Kernel("", ()))
    assert (verdict.wins, verdict.milliseconds, verdict.baseline) == (True, 1, LOWER_BOUND)


@pytest.mark.parametrize(
    ("milliseconds", "changes", "wins"),
    [
        (4.99, {}, True),
        (4.99, {"is_close": True}, False),
        (4.9, {"is_close": True}, True),
        (9.0, {"is_close": True, "inductor_options": ((UNRACED, True),)}, True),
    ],
)
def test_a_close_race_needs_a_margin_and_saving_memory_needs_no_win(milliseconds, changes, wins):
    task = Task(gradient_of(torch.sin, [torch.ones(4)]).forward, CPU, **changes)
    assert Inductor(task, examiner(milliseconds), lambda region: inductor(), 1.0).race(Kernel("", ())).wins == wins
