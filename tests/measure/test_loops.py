"""The gate on regions with a loop. Except in the last tests, a PyTorch function stands for the kernel."""

from dataclasses import replace

import pytest
import torch

from tests.region.loop_parts import LOOPS, Parts, loop_and_inputs, normal, twice
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.measure import blocks, defined
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.client import Gate
from torch_kband.measure.defined import run_defined
from torch_kband.measure.footprint import peak_bytes
from torch_kband.measure.loop_cases import LoopCases
from torch_kband.measure.loop_draws import drawer_for
from torch_kband.measure.pieces import pieces_of
from torch_kband.measure.protocol import GateError, Task
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.measure.unrolled import overhead_milliseconds, steps_compiled_in
from torch_kband.region.resize import resized
from torch_kband.region.run import run

CPU = torch.device("cpu")


def cases(region, real):
    return {case.name: case for case in LoopCases(Task(region, CPU, real), None).every()}


def faults(region, real, kernel):
    found = []
    for name, case in cases(region, real).items():
        try:
            case.check(kernel(*case.inputs))
        except Fault:
            found.append(name)
    return found


@pytest.mark.parametrize("name", ["delta", "swapped", "counted"])
@pytest.mark.parametrize("length", [128, 141])
def test_blocks_give_what_single_steps_do(name, length, device, monkeypatch):
    captures, capture = [], blocks._captured
    monkeypatch.setattr(blocks, "_captured", lambda block: captures.append(capture(block)) or captures[-1])
    region, inputs = loop_and_inputs(name, length, device=device)
    for widen in (None, torch.float64):
        torch.testing.assert_close(run_defined(region, inputs, widen), run(region, inputs, widen))
    assert [capture is not None for capture in captures] == ([True, True] if device == "cuda" else [])


def test_a_step_that_waits_for_the_device_still_runs(device):
    parts = replace(LOOPS["spikes"], step=lambda state, x: twice(state.masked_fill(x > 1, x[0]) + x))
    inputs = parts.inputs(130, device=device)
    torch.testing.assert_close(run_defined(parts.region(inputs), inputs), parts(*inputs))


def test_an_index_in_a_loop_is_checked_before_its_use():
    parts = Parts(None, lambda x, at: ([x], [at], []), lambda state, at: (state + state[at],))
    inputs = [normal(4), torch.zeros(5, 4, dtype=torch.long)]
    region = parts.region(inputs)
    assert drawer_for(region, inputs, CPU).draw(Draw.FRESH)[1].unique().tolist() == [0, 1, 2, 3]
    with pytest.raises(Unusable, match="out of range"):
        run_defined(region, [inputs[0], inputs[1] + 4])


def test_a_state_that_keys_read_is_tried_on_gates_above_one():
    region, inputs = loop_and_inputs("delta", 40)
    assert cases(region, inputs)[Draw.GROWING.value].inputs[3].max() > 0.125
    assert Draw.GROWING.value not in cases(*loop_and_inputs("gated", 40))


ROLES = {
    "gated": "DATA DATA DATA LOG_GATE STATE",
    "delta": "DATA KEY DATA LOG_GATE STRENGTH",
    "low rank": "DATA KEY KEY DATA",
    "selective": "DATA GATE_LOGIT GATE_LOGIT DATA",
    "step times rate": "DATA LOG_GATE LOG_GATE",
    "plain gate": "DATA GATE STATE",
    "masked": "DATA MASK",
    "average": "DATA DATA GATE_LOGIT",
    "network": "DATA KEY",
}


@pytest.mark.parametrize("name", ROLES)
def test_roles_are_seen_through_the_loop_with_or_without_values(name):
    region, inputs = loop_and_inputs(name)
    for real in (inputs, None):
        assert " ".join(role.kind.name for role in drawer_for(region, real, CPU).roles) == ROLES[name]


@pytest.mark.parametrize("example", ["zeros", *(pytest.param(x, marks=pytest.mark.slow) for x in ("real", "absent"))])
@pytest.mark.parametrize("name", LOOPS)
def test_float32_passes_on_every_draw_and_zeros_do_not(name, example):
    region, inputs = loop_and_inputs(name, 40, 16)
    real = {"real": inputs, "zeros": [torch.zeros_like(x) for x in inputs], "absent": None}[example]
    found = cases(region, real)
    for case in found.values():
        case.check(LOOPS[name](*case.inputs))
    with pytest.raises(Fault):
        next(iter(found.values())).check([torch.zeros_like(x) for x in LOOPS[name](*inputs)])
    if "GATE" in ROLES.get(name, ""):
        assert {"weak decay", "strong decay", "extreme decay", "resets"} <= {x.partition(" (")[0] for x in found}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delta", "low rank"])
def test_long_delta_rules_are_checked_without_an_example(name):
    [first, *_] = LoopCases(Task(loop_and_inputs(name, 600, 16)[0], CPU), None).quick()
    assert first.informative and first.name in ("fresh inputs", "fresh inputs (less feedback)")


def test_the_hard_values_are_drawn():
    logs, plain = (cases(*loop_and_inputs(name, 40)) for name in ("gated", "plain gate"))
    assert {-torch.inf, torch.tensor(-1e30).item()} <= set(logs["resets"].inputs[3].flatten().tolist())
    assert (plain["resets"].inputs[1] == 0).any() and (plain["resets"].inputs[1] < 0).any()
    by_channel = logs["extreme decay"].inputs[3].mean(1)
    assert by_channel.min() < -19 and by_channel.max() > -1


def test_a_kernel_that_takes_gates_for_positive_fails():
    parts = LOOPS["plain gate"]
    assert faults(*loop_and_inputs("plain gate"), lambda x, gate, state: parts(x, gate.abs(), state)) == ["resets"]


def test_a_kernel_that_ignores_resets_by_a_mask_fails():
    region, (x, done) = loop_and_inputs("masked", 40)
    assert "resets" in faults(region, [x, done & False], lambda x, done: LOOPS["masked"](x, done & False))


@pytest.mark.slow
def test_a_state_that_eager_keeps_in_bfloat16_is_judged_by_the_truth():
    parts = LOOPS["plain gate"]
    inputs = [x.bfloat16() for x in parts.inputs(600)]
    region = parts.region(inputs)
    assert not faults(region, inputs, lambda *given: [x.bfloat16() for x in parts(*(x.float() for x in given))])
    assert "weak decay" in faults(region, inputs, parts)


def test_a_spike_may_fall_either_way_only_within_rounding_of_its_threshold():
    region, [x] = loop_and_inputs("spikes", 60, 8)
    x[:2, 0] = torch.tensor([0.7, 1 - 0.9 * 0.7])
    case = cases(region, [x])["the real inputs"]
    results = [LOOPS["spikes"](x + (x == x[1, 0]) * by) for by in (-2e-7, 2e-7)]
    assert results[0][1][1, 0] != results[1][1][1, 0]
    for result in results:
        case.check(result)
    results[0][1][30, 3] = 1 - results[0][1][30, 3]
    with pytest.raises(Fault):
        case.check(results[0])


def test_chaos_is_refused_clearly():
    parts = replace(LOOPS["spikes"], step=lambda state, x: twice((20 * state + x + 1).sin()))
    inputs = parts.inputs(80)
    with pytest.raises(GateError, match="chaotic"):
        cases(parts.region(inputs), inputs)


def test_a_growing_state_does_not_set_the_scale():
    parts = replace(LOOPS["network"], step=lambda state, x, weights: twice(state @ weights + x))
    inputs = [normal(100, 2, 4), 1.5 * torch.eye(4)]
    assert next(iter(cases(parts.region(inputs), inputs))) == "fresh inputs (less feedback)"


def test_memory_counts_the_loop_and_a_truth_that_does_not_fit_is_refused():
    region, inputs = loop_and_inputs("gated", 2, 64)
    assert peak_bytes(region, torch.float64) > 5 * 8 * inputs[-1].numel()
    with pytest.raises(GateError, match="does not fit in memory"):
        LoopCases(Task(region, CPU, inputs), 1000)


@pytest.mark.parametrize("name", LOOPS)
def test_a_run_in_pieces_is_right_or_not_offered(name, monkeypatch):
    monkeypatch.setattr(defined, "available_bytes", lambda device: 0)
    region, inputs = loop_and_inputs(name, 37)
    assert (pieces_of(region, CPU) is None) == (name in ("swapped", "windows", "counted"))
    torch.testing.assert_close(run_defined(region, inputs), LOOPS[name](*inputs))


def test_factors_that_do_not_fit_are_built_in_pieces():
    inputs = [normal(2, 64, 64), normal(2, 64, 64), normal(64, 32), normal(2, 64, 32)]
    region = LOOPS["selective"].region(inputs)
    assert LoopCases(Task(region, CPU, inputs), peak_bytes(region, torch.float64) // 2).quick()


@pytest.mark.parametrize(
    ("step", "roles"),
    [
        (lambda state, k, gate: ((torch.eye(4) - k[:, None] @ k[None]) @ state + gate,), "KEY DATA"),
        (lambda state, k, gate: (gate.diag_embed() @ state + k,), "DATA GATE"),
        (lambda state, k, gate: ((2 * gate.log()).exp() * state + k,), "DATA GATE"),
        (lambda state, k, gate: (torch.lerp(state, k, gate.sigmoid()),), "DATA GATE_LOGIT"),
        (lambda state, k, gate: (torch.logaddexp(state + gate, k),), "DATA LOG_GATE"),
    ],
)
def test_roles_in_other_spellings(step, roles):
    parts = Parts(None, lambda k, gate: ([k.new_zeros(4, 4)], [k, gate], []), step)
    region = parts.region([normal(9, 4), normal(9, 4)])
    assert " ".join(role.kind.name for role in drawer_for(region, None, CPU).roles) == roles


def test_inductors_least_overhead_counts_only_what_it_cannot_fuse():
    products, pointwise = (loop_and_inputs(name, 640)[0] for name in ("network", "plain gate"))
    assert overhead_milliseconds(products, {}) == pytest.approx(640 * (2e-3 + 2e-4))
    assert overhead_milliseconds(pointwise, {}) == pytest.approx(10 * 2e-3 + 640 * 2e-4)
    assert overhead_milliseconds(products, {"coordinate_descent_tuning": True}) < 0.2
    assert overhead_milliseconds(pointwise, {"triton.cudagraphs": True}) == pytest.approx(10 * 5e-4)
    assert 16 < steps_compiled_in(products, 32) < 256


SOURCE = """import triton
import triton.language as tl

@triton.jit
def chunks(x, gates, first, out, last, T: tl.constexpr, D: tl.constexpr, C: tl.constexpr):
    step = tl.arange(0, C)
    dim = tl.arange(0, D)
    state = tl.load(first + dim)
    for start in range(0, T, C):
        inside = (start + step < T)[:, None]
        place = (start + step)[:, None] * D + dim[None, :]
        value = tl.load(x + place, mask=inside, other=0.0)
        gate = tl.load(gates + place, mask=inside, other=0.0)
        if tl.min(tl.sum(gate, 0), 0) > -8.0:
            total = tl.cumsum(gate, 0)
            result = tl.exp(total) * (state[None, :] + tl.cumsum(value * tl.exp(-total), 0))
        else:
            result = tl.zeros((C, D), tl.float32)
            for t in range(C):
                here = (step == t)[:, None]
                state = tl.exp(tl.sum(tl.where(here, gate, 0.0), 0)) * state + tl.sum(tl.where(here, value, 0.0), 0)
                result = tl.where(here, state[None, :], result)
        state = tl.sum(tl.where((step == C - 1)[:, None], result, 0.0), 0)
        tl.store(out + place, result, mask=inside)
    tl.store(last + dim, state)
"""
DECAYING = Parts(
    lambda t, w: (normal(t, w), -torch.rand(t, w) / 4, torch.zeros(w)),
    lambda x, gates, first: ([first], [x, gates], []),
    lambda state, x, gate: twice(gate.exp() * state + x),
)
BROKEN = {
    "old state dropped": ("state[None, :] + tl", "state[None, :] * (start == 0) + tl", "fresh"),
    "overflow": ("> -8.0", "< 1.0", "extreme decay"),
    "reset mishandled": ("tl.where(here, gate, 0.0)", "here * gate", "resets"),
    "state dropped in the careful path": (
        "            result = tl.zeros",
        "            state *= 0.0\n            result = tl.zeros",
        "decay",
    ),
    "final state wrong": ("last + dim, state", "last + dim, state * 1.01", "out0"),
    "initial state ignored": ("tl.load(first + dim)", "tl.zeros((D,), tl.float32)", "fresh"),
    "right at one length only": ("range(0, T, C)", "range(0, T - T % C, C)", "of shapes"),
}


def kernel(old="", new=""):
    assert old in SOURCE
    arguments = ("in0", "in1", "in2", "out1", "out0", "in0.shape[0]", "in0.shape[1]", "8")
    return Kernel(SOURCE.replace(old, new), (Launch("chunks", ("1",), arguments),))


def open_gate(device, length, **limits):
    inputs = DECAYING.inputs(length, device=device)
    region = DECAYING.region(inputs)
    return Gate(Task(region, inputs[0].device, inputs, (resized(region, {length: 11}, inputs[0].device),)), 4, **limits)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gate(request):
    with open_gate(request.param, 24 if request.param == "cpu" else 256, baseline_seconds=0) as gate:
        yield gate


@pytest.mark.slow
def test_a_right_kernel_passes(gate):
    verdict = gate.verdict(kernel(), written=True)
    assert verdict.fault is None and verdict.wins
    assert verdict.baseline in (("lower bound", "eager") if gate.task.device.type == "cuda" else (None,))


@pytest.mark.slow
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_is_refused(gate, name):
    old, new, reason = BROKEN[name]
    assert reason in gate.verdict(kernel(old, new)).fault


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("length", "baseline"), [(16, "inductor"), (4096, "inductor, scaled from")])
def test_inductor_is_raced_on_as_many_steps_as_it_can_compile(length, baseline):
    """One program that takes eight steps at a time is too slow for the lower bound under CUDA graphs."""
    gate = open_gate("cuda", length)
    gate.task = replace(gate.task, inductor_options=(("triton.cudagraphs", length > 16),))
    with gate:
        assert gate.verdict(kernel()).baseline.startswith(baseline)
