"""What the LLM is asked, and when the asking ends."""

import threading
import time
from itertools import count

import pytest
import torch

from tests.scripted_server import Hang, Raw, Reply, Status, in_turn
from tests.search.lab import takes, times
from tests.written import balance, balance_kernel, fenced
from torch_kband.measure.protocol import Verdict
from torch_kband.region.trace import trace_region
from torch_kband.search.bandit import DEFAULT
from torch_kband.search.rounds import WRITTEN_ROUND_SECONDS


def test_a_first_kernel_is_tuned_and_then_rewritten_under_one_strategy(lab):
    outcome = lab.search(in_turn(takes(4), takes(3.5)), rounds=2, llm_prices=(3.0, 15.0))
    first, rewrite = lab.prompts
    assert "triton_poi_fused_div" in first and "sigmoid" in first and "wgmma" in first
    assert "takes 4 ms" in rewrite and "ROWS = 8" in rewrite and "GPU time: 3.6 ms" in rewrite
    assert rewrite.count("this strategy: **") == 1
    assert times(outcome) == pytest.approx([3.6, 3.15])
    assert lab.judge.judged == [(outcome.kernel, True)]
    usage = outcome.consulted.usage
    assert usage.requests == 2
    assert usage.dollars == pytest.approx((3 * usage.prompt_tokens + 15 * usage.reply_tokens) / 1e6)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (takes("wrong"), "RMS error 0.5"),
        (fenced("import os\n" + balance_kernel()), "line 1"),
        (fenced("def kernel(:\n"), "line 1"),
        (Reply("```python\n" + balance_kernel()[:-30], finish_reason="length"), "cut off"),
    ],
    ids=["wrong", "forbidden", "garbled", "truncated"],
)
def test_a_failure_is_repaired_from_its_error(lab, reply, words):
    outcome = lab.search(in_turn(reply, takes(4)), rounds=2)
    assert lab.roles == ["first", "repair"]
    assert words in lab.prompts[1].partition("It was refused")[2]
    assert times(outcome) == [None, 3.6]


def test_repairs_end_and_a_new_kernel_is_asked_for(lab):
    outcome = lab.search(lambda prompt: takes("wrong"), rounds=5)
    assert lab.roles == ["first", "repair", "repair", "first", "repair"]
    assert (outcome.kernel, lab.judge.judged) == (None, [])


def test_knobs_that_do_not_fit_are_shrunk_without_the_llm(lab):
    assert times(lab.search(in_turn(takes(4, knobs="tune(64, 16)")), rounds=1)) == [4]


def test_a_setting_that_compiles_slowly_is_left_behind(lab):
    waits = []

    def trials(kernels, deadline):
        waits.append(deadline - time.monotonic())
        return [None if kernel.launches[0].arguments[-1] == "8" else lab.judge.check(kernel) for kernel in kernels]

    lab.judge.trials = trials
    assert times(lab.search(in_turn(takes(4)), rounds=1, seconds=600)) == [4]
    assert max(waits) <= WRITTEN_ROUND_SECONDS


def test_it_stops_asking_when_nothing_is_gained(lab):
    lab.search(lambda prompt: takes(9))
    assert len(lab.prompts) == 1 + DEFAULT.llm_patience


def test_it_stops_at_the_memory_floor(lab):
    lab.region = trace_region(balance, [torch.empty(10**7, 4, 4, device="meta")])
    lab.search(lambda prompt: takes(0.5))
    assert lab.roles == ["first"]


def test_a_tuned_kernel_that_fails_the_gate_yields_to_its_proven_relative(lab):
    lab.judge.verdict_fault = lambda kernel: "wrong" if kernel.launches[0].arguments[-1] == "8" else None
    outcome = lab.search(in_turn(takes(4)), rounds=1)
    assert [kernel.launches[0].arguments[-1] for kernel, _ in lab.judge.judged] == ["8", "4"]
    assert outcome.kernel == lab.judge.judged[1][0]


def test_a_derived_kernel_stands_when_every_written_one_fails_the_gate(lab):
    lab.lift()
    lab.judge.verdict_fault = lambda kernel: "wrong" if "takes" in kernel.source else None
    outcome = lab.search(lambda prompt: takes(4.5), rounds=4)
    assert set(lab.roles) == {"rewrite"}
    assert "def streamed(" in lab.prompts[0]
    assert (outcome.finalist.lowering, outcome.kernel) == ("streamed", lab.judge.judged[-1][0])


def test_requests_are_in_flight_while_a_kernel_is_measured(lab):
    measuring, arrivals, overlapped = threading.Event(), count(), []

    def respond(prompt):
        if next(arrivals):
            overlapped.append(measuring.wait(60))
        return takes(9)

    lab.judge.before_trial = measuring.set
    lab.search(respond, rounds=3, llm_concurrency=3)
    assert overlapped == [True, True]


def test_the_parent_is_profiled_and_only_a_digest_is_sent(lab):
    lab.search(lambda prompt: takes(4), rounds=2, seconds=600, profile=True)
    assert "(measured by Nsight Compute): SM 11, DRAM 22, L2 33." in lab.prompts[1]
    assert len(lab.judge.profiled) == len(set(lab.judge.profiled)) < len(lab.judge.measured)


def test_the_token_budget_ends_the_requests(lab):
    outcome = lab.search(lambda prompt: takes(9), budget_tokens=12_000)
    assert 1 <= len(lab.prompts) <= 3
    assert outcome.consulted.usage.tokens <= 12_000
    assert outcome.consulted.finished


@pytest.mark.parametrize(
    "fault", [Status(500), Status(401), Raw(b"<html>"), Hang()], ids=["500", "401", "html", "hang"]
)
@pytest.mark.slow
def test_an_endpoint_that_fails_leaves_the_derived_kernel(lab, fault):
    lab.lift()
    outcome = lab.search(lambda prompt: fault, seconds=8 if isinstance(fault, Hang) else 60)
    assert outcome.finalist.lowering == "streamed" and outcome.kernel
    assert len(outcome.consulted.troubles) == 1
    assert not outcome.consulted.finished


def test_a_written_kernel_that_loses_on_its_launches_yields_to_the_derived_one(lab):
    lab.lift()
    lab.judge.verdict = lambda kernel, written: Verdict(None, 1e-3, 12.0 if written else 5.0, 10.0, "inductor")
    outcome = lab.search(in_turn(takes(4.5)), rounds=1)
    assert outcome.kernel and outcome.finalist.lowering == "streamed"
