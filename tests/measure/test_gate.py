"""Right kernels pass the gate, and each kind of wrong kernel fails it."""

import time
from dataclasses import replace

import pytest
import torch

from tests.measure import chunked
from tests.measure.chunked import STORE
from torch_kband.measure import remote
from torch_kband.measure.client import Gate, GateError, workers_started
from torch_kband.measure.protocol import Task
from torch_kband.region.trace import trace_region

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def open_gate(task, **limits):
    """Eager is the baseline, which spares each test a compile by Inductor."""
    return Gate(task, workers=4, baseline_seconds=0, **limits)


def trial(gate, kernel):
    return gate.trials([kernel], time.monotonic() + 600)[0]


@pytest.fixture
def misbehaving(monkeypatch):
    monkeypatch.setattr(remote, "WORKER", "tests.measure.misbehaving")
    return lambda deed: chunked.kernel("import triton\n", f"import triton  # {deed}\n")


@pytest.fixture(scope="module", params=DEVICES)
def gate(request):
    with open_gate(chunked.task(chunked.inputs(device=request.param))) as gate:
        yield gate


def test_a_right_bfloat16_kernel_passes(gate):
    result, verdict = trial(gate, chunked.kernel()), gate.verdict(chunked.kernel())
    assert (result.fault, verdict.fault) == (None, None)
    assert 0.001 < result.error == verdict.error < 0.004
    if gate.task.device.type == "cuda":
        assert 0 < result.milliseconds < 1
        assert result.resources.threads == 128
        assert 0 < result.resources.occupancy <= 1
        assert verdict.baseline in ("eager", "inductor")
    else:
        assert (result.milliseconds, verdict.milliseconds) == (None, None)
    assert verdict.wins


BROKEN = {
    "last token wrong": (
        chunked.kernel(STORE, STORE.replace("result", "tl.where(time[:, None] == T - 1, result * 0.8, result)")),
        "largest error",
    ),
    "old state dropped": (chunked.kernel("state * tl.exp(last) + ", ""), "on weak decay"),
    "overflow under strong decay": (
        chunked.kernel("tl.exp(total[:, None] - total[None, :])", "tl.exp(total)[:, None] * tl.exp(-total)[None, :]"),
        "on extreme decay",
    ),
    "output never written": (chunked.kernel(STORE, STORE.replace("inside", "(time < T - 1)")), "never written"),
    "nothing launched": (chunked.kernel(grid="0"), "never written"),
    "inputs overwritten": (chunked.kernel(STORE, f"{STORE}; {STORE.replace('out', 'q')}"), "writes the input in0"),
    "reads past the end": (
        chunked.kernel("tl.load(v + place, mask=inside[:, None], other=0.0)", "tl.load(v + place)"),
        "of shapes",
    ),
    "writes past the end": (chunked.kernel(STORE, "tl.store(out + place, result)"), "writes out of bounds"),
    "right on one shape only": (chunked.kernel("head * T", "head * 128"), "of shapes"),
    "right on the first call only": (
        chunked.kernel(
            STORE,
            "before = tl.load(out + place, mask=inside[:, None], other=0.0).to(tl.float32); "
            "tl.store(out + place, tl.where(tl.abs(before) < 1e30, before, result), mask=inside[:, None])",
        ),
        "a later call",
    ),
    "does not compile": (chunked.kernel("tl.cumsum(gate, 0)", "tl.cumsum(gate, missing=0)"), "missing"),
    "host code": (chunked.kernel("import triton\n", "import triton\nprint(1)\n"), "the top level holds only"),
    "malformed plan": (chunked.kernel(grid="in9.shape[0]"), "unknown tensor"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_fails(gate, name):
    kernel, reason = BROKEN[name]
    verdict = gate.verdict(kernel)
    assert reason in (verdict.fault or "it passed")
    assert not verdict.wins


def test_trials_answer_in_order_and_stop_at_the_deadline(gate):
    kernels = [BROKEN["old state dropped"][0], chunked.kernel(), BROKEN["malformed plan"][0]]
    assert [result.fault is None for result in gate.trials(kernels, time.monotonic() + 600)] == [False, True, False]
    assert gate.trials(kernels, time.monotonic()) == [None] * 3


@pytest.mark.slow
def test_prints_do_not_reach_the_parent(misbehaving):
    with open_gate(chunked.task(chunked.inputs(32))) as gate:
        assert trial(gate, misbehaving("print")).fault is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_zeros_fail_where_the_truth_is_tiny(device):
    q, k, v, gates = chunked.inputs(device=device)
    with open_gate(chunked.task([q, k, v * 1e-12, gates])) as gate:
        assert "RMS error 1 " in trial(gate, chunked.kernel("out + place, result", "out + place, result * 0")).fault
        assert trial(gate, chunked.kernel()).fault is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_float32_needs_more_than_tf32_unless_allowed(device):
    task, coarse = chunked.task(chunked.inputs(dtype=torch.float32, device=device)), chunked.kernel("tf32x3", "tf32")
    with open_gate(task) as gate:
        assert gate.verdict(chunked.kernel()).fault is None
        assert "RMS error" in trial(gate, coarse).fault
    with open_gate(replace(task, region=replace(task.region, allow_tf32=True))) as gate:
        assert trial(gate, coarse).fault is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("zeros", [True, False])
def test_real_inputs_may_be_zeros_or_absent(device, zeros):
    task = chunked.task([torch.zeros_like(x) for x in chunked.inputs(device=device)], lengths=(0,))
    with open_gate(task if zeros else replace(task, real_inputs=None)) as gate:
        assert gate.verdict(chunked.kernel()).fault is None
        assert "RMS error" in trial(gate, BROKEN["old state dropped"][0]).fault


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_rows_are_sampled_when_the_truth_does_not_fit(device):
    with open_gate(chunked.task(chunked.inputs(256, device=device)), memory_limit=1 << 20) as gate:
        assert gate.verdict(chunked.kernel()).fault is None
        assert "sampled rows" in trial(gate, BROKEN["last token wrong"][0]).fault
        gap = chunked.kernel(STORE, STORE.replace("inside", "(inside & (time != 77))"))
        assert "32 elements of out0 are never written" in trial(gate, gap).fault


def test_a_formula_with_no_usable_draw_is_an_error():
    region = trace_region(lambda q, k, v, gates: q * 0, chunked.inputs())
    with open_gate(Task(region, torch.device("cpu"))) as gate, pytest.raises(GateError, match="all zeros"):
        trial(gate, chunked.kernel())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_an_endless_loop_is_killed_and_the_gate_goes_on(device):
    spin = "while tl.load(gates, volatile=True) < 1:\n            tl.store(out, 0.0)\n        time = start + step"
    with open_gate(chunked.task(chunked.inputs(32, device=device)), kernel_seconds=3) as gate:
        before = workers_started()
        assert "no end after 3 s" in trial(gate, chunked.kernel("time = start + step", spin)).fault
        assert trial(gate, chunked.kernel()).fault is None
        assert workers_started() == before + 1


def test_a_crash_is_the_kernels_fault(misbehaving):
    crash = misbehaving("crash")
    with open_gate(chunked.task(chunked.inputs(32))) as gate:
        assert "while the kernel ran: the process died" in trial(gate, crash).fault


@pytest.mark.gpu
def test_an_illegal_access_is_the_kernels_fault():
    wild = chunked.kernel("tl.store(out + place,", "tl.store(out + place + 2**44,")
    with open_gate(chunked.task(chunked.inputs(device="cuda"))) as gate:
        assert "while the kernel ran" in trial(gate, wild).fault
        assert trial(gate, chunked.kernel()).fault is None


@pytest.mark.gpu
def test_work_on_a_side_stream_fails(misbehaving):
    with open_gate(chunked.task(chunked.inputs(device="cuda"))) as gate:
        assert trial(gate, misbehaving("side stream")).fault is not None


@pytest.mark.gpu
def test_the_race_is_against_inductor():
    with Gate(chunked.task(chunked.inputs(2048, device="cuda", heads=64)), baseline_seconds=300) as gate:
        verdict = gate.verdict(chunked.kernel())
    assert (verdict.fault, verdict.baseline) == (None, "inductor")
    assert verdict.wins


@pytest.mark.slow
def test_running_out_of_memory_is_not_the_kernels_fault(misbehaving):
    with open_gate(chunked.task(chunked.inputs(32))) as gate, pytest.raises(GateError, match="out of memory"):
        trial(gate, misbehaving("starve"))
