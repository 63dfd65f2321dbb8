"""The gate on backward kernels. Except in the last tests, a PyTorch function stands for the kernel."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
import torch.nn.functional as F

from benchmarks import workloads
from benchmarks.workloads import attention, recurrence
from tests.gradient_checks import cotangents_for, gradient_of
from torch_kband.backend.searching import other_lengths
from torch_kband.kernel.template import parse_template
from torch_kband.lower.derive import derive
from torch_kband.measure import blocks, gradient_plans, gradient_reference
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.client import Gate
from torch_kband.measure.defined import run_defined
from torch_kband.measure.examiner import cases_for
from torch_kband.measure.footprint import autograd_bytes
from torch_kband.measure.gradient_plans import ByPieces, BySlices, Whole, plan_for
from torch_kband.measure.loop_draws import LoopDrawer
from torch_kband.measure.pieces import pieces_of
from torch_kband.measure.protocol import GateError, Task, uses_atomics
from torch_kband.measure.slices import Cut, sliced
from torch_kband.measure.tolerance import Expected, Fault, IllConditioned, Unusable, limits_for
from torch_kband.measure.unrolled import overhead_milliseconds
from torch_kband.region.resize import resized
from torch_kband.region.run import run

CPU = torch.device("cpu")


def normal(*shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def exactly(region, inputs):
    return run_defined(region, inputs, torch.float64)


def faults(region, real, kernel, hard=False, **task):
    """By the name of the case. The kernel's results are rounded as the region's are."""
    cases, found = cases_for(Task(region, CPU, real, **task)), {}

    def check(case):
        try:
            case.check([x.to(spec.dtype) for x, spec in zip(kernel(case.region, case.inputs), region.output_specs)])
        except Fault as fault:
            found[case.name] = str(fault)
        except Unusable:
            if calmer := case.instead():
                check(calmer)

    for case in chain(cases.every(), cases.hard() if hard else ()):
        check(case)
    return found


def causal(scores):
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1), -torch.inf)


def biased(q, k, v, key_bias, temperature):
    return (causal((q @ (k + key_bias).mT).float() * temperature)).softmax(-1).to(v.dtype) @ v


def biased_by_hand(region, inputs):
    """It rounds as a kernel on tensor cores does."""
    q, k, v, key_bias, temperature, cotangent = (x.float() for x in inputs)

    def narrow(x):
        return x.to(region.precision).float()

    k = narrow(k + key_bias)
    weights = causal(q @ k.mT * temperature).softmax(-1)
    slopes = weights * (cotangent @ v.mT - (cotangent * narrow(narrow(weights) @ v)).sum(-1, keepdim=True))
    of_k = narrow(slopes).mT @ q * temperature
    of_temperature = (slopes * (q @ k.mT)).sum()
    return [narrow(slopes) @ k * temperature, of_k, narrow(weights).mT @ cotangent, of_k.sum((0, 1)), of_temperature]


def biased_case(dtype):
    inputs = [*normal(*[(2, 48, 16)] * 3, (16,), dtype=dtype), torch.tensor(0.25)]
    inputs[0] /= 4
    return gradient_of(biased, inputs).region, inputs


def gated(q, k, v, log_gate, state):
    rows = []
    for t in range(q.shape[1]):
        state = log_gate[:, t, None, None].exp() * state + k[:, t, :, None].float() * v[:, t, None, :].float()
        rows.append((q[:, t, :, None].float() * state).sum(1))
    return torch.stack(rows, 1).to(v.dtype), state


def gated_case(length, dtype=torch.bfloat16, device="cpu"):
    inputs = normal(*[(2, length, 8)] * 3, dtype=dtype, device=device) + normal((2, length), (2, 8, 8), device=device)
    inputs[3] = F.logsigmoid(inputs[3] + 3)
    return gradient_of(gated, inputs).region, inputs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gradient_that_is_zero_or_one_number_is_judged_by_its_terms(dtype):
    region, inputs = biased_case(dtype)
    assert faults(region, inputs, biased_by_hand) == {}


@pytest.mark.parametrize("number", range(5))
def test_one_wrong_gradient_fails(number):
    def kernel(region, inputs):
        found = biased_by_hand(region, inputs)
        found[number] = found[1][:, 1:].sum((0, 1)) if number == 3 else found[number] * (1.2 if number == 4 else 1.03)
        return found

    found = faults(*biased_case(torch.bfloat16), kernel)
    assert found and all(fault.startswith(f"out{number} ") for fault in found.values())


def test_a_gate_may_come_from_a_difference_of_rounded_terms():
    def kernel(region, inputs):
        found = exactly(region, inputs)
        terms = (inputs[0] * found[0]).sum(-1)
        found[3] += (terms.bfloat16() - terms) * (inputs[3].abs() > 1).any()
        return found

    assert faults(*gated_case(24), kernel) == {}


def without_state_cotangent(region, inputs):
    return exactly(region, [*inputs[:-1], torch.zeros_like(inputs[-1])])


def without_last_token(region, inputs):
    return exactly(
        region, [*inputs[:-2], inputs[-2].index_fill(1, torch.tensor(inputs[0].shape[1] - 1), 0), inputs[-1]]
    )


def forgetting_too_soon(region, inputs):
    found = exactly(region, inputs)
    return [*found[:4], exactly(region, [*inputs[:-1], torch.zeros_like(inputs[-1])])[4]]


def wrong_gate_at_resets(region, inputs):
    found = exactly(region, inputs)
    found[3] = found[3].where(inputs[3] > -50, found[3].roll(1, 1))
    return found


@pytest.mark.parametrize(
    ("kernel", "draw"),
    [
        (without_state_cotangent, Draw.FRESH),
        (without_last_token, Draw.LAST),
        (forgetting_too_soon, Draw.ALONE),
        (wrong_gate_at_resets, Draw.RESETS),
    ],
)
def test_mistakes_in_a_reversed_loop_fail(kernel, draw):
    assert draw.value in faults(*gated_case(24), kernel)


def test_a_cotangent_that_stops_at_a_far_chunk_fails():
    """Under ordinary gates nothing is left of it there."""

    def kernel(region, inputs):
        near = exactly(region, [*inputs[:-2], inputs[-2] * (torch.arange(96) < 80)[:, None], 0 * inputs[-1]])
        found = exactly(region, inputs)
        return [*(torch.cat([x[:, :8], y[:, 8:]], 1) for x, y in zip(near[:4], found)), near[4]]

    region, inputs = gated_case(96)
    inputs[3] *= 8
    cases = cases_for(Task(region, CPU, inputs))
    fresh, weak = cases.quick()
    fresh.check(kernel(region, fresh.inputs))
    with pytest.raises(Fault):
        weak.check(kernel(region, weak.inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tiny_gradient_must_not_be_zero(dtype):
    inputs = normal((2, 24, 8), (2, 24, 8), (24, 24), dtype=dtype)
    region = gradient_of(lambda q, k, bias: ((q @ k.mT).float() + 1e-9 * bias.float()).softmax(-1), inputs).region
    assert faults(region, inputs, exactly) == {}
    found = faults(region, inputs, lambda *args: [x * (x.abs() > 1e-7) for x in exactly(*args)])
    assert found[Draw.FRESH.value].startswith("out2 ")


def test_the_strides_of_a_cotangent_count():
    def kernel(region, inputs):
        return exactly(region, [*inputs[:3], inputs[3].as_strided((8, 8, 8), (64, 8, 1))])

    inputs = normal(*[(8, 8, 8)] * 3, dtype=torch.bfloat16)
    region = gradient_of(lambda q, k, v: ((q @ k.mT).tril() @ v).transpose(0, 1), inputs).region
    assert faults(region, inputs, exactly) == {}
    assert Draw.FRESH.value in faults(region, inputs, kernel)


def test_a_wrong_last_token_fails_at_a_ragged_length():
    def kernel(region, inputs):
        return (exactly if inputs[0].shape[1] % 8 == 0 else without_last_token)(region, inputs)

    region, inputs = gated_case(16)
    others = tuple(resized(region, {16: length}, CPU) for length in (1, 2, 19))
    assert faults(region, inputs, exactly, other_lengths=others) == {}
    found = faults(region, inputs, kernel, other_lengths=others)
    assert all(any(f"[2, {length}, 8]" in name for name in found) for length in (1, 2, 19))


def test_eager_runs_only_for_the_first_cases_and_for_a_kernel_that_needs_its_excuse(monkeypatch):
    precisions = []
    monkeypatch.setattr(
        gradient_reference,
        "run_defined",
        lambda *args, widen, **kwargs: precisions.append(widen) or run_defined(*args, widen, **kwargs),
    )
    assert faults(*gated_case(8), exactly, hard=True) == {}
    assert precisions.count(None) == 2 and precisions.count(torch.float64) > 12


@pytest.mark.slow
def test_a_draw_that_turns_out_ill_conditioned_gives_way_to_a_calmer_one(monkeypatch):
    def refuse(self, *args):
        if (inputs[3] == -torch.inf).any():
            raise IllConditioned("too hard")
        calibrate(self, *args)

    def kernel(wrong_at):
        def gradients(region, tensors):
            inputs[:] = tensors
            return [x * (2 if (tensors[3] <= wrong_at).any() else 1) for x in exactly(region, tensors)]

        return gradients

    (region, real), calibrate, draw = gated_case(24), Expected.calibrate_loop, LoopDrawer.draw
    inputs = list(real)
    monkeypatch.setattr(Expected, "calibrate_loop", refuse)
    monkeypatch.setattr(LoopDrawer, "draw", lambda *args: inputs.__setitem__(slice(None), draw(*args)) or list(inputs))
    assert faults(region, real, kernel(-torch.inf)) == {}
    assert list(faults(region, real, kernel(-1e30))) == ["resets (milder, less feedback)"]


def test_a_fading_gradient_is_scaled_by_its_neighbours():
    weights, noise, last = normal((16, 1024, 1), (16, 1024, 1), (16, 1, 32))
    weights[0, -1], noise[0, -1], last[0, 0, 0] = 0.3, 4, 4  # as happens somewhere among millions of elements
    usual = torch.linspace(-24, 0, 1024).exp()[:, None]
    truth, found = (usual * x * last for x in (weights, weights + 0.007 * noise))
    expected = Expected(truth, torch.bfloat16, limits_for(gated_case(2)[0], torch.bfloat16), strict=False)
    expected.bound = expected.limits.floor
    with pytest.raises(Fault):
        expected.check(found)
    expected.scale_by_neighbours()
    assert expected.check(found) == pytest.approx(0.007, rel=0.1)
    found[0, -1, 0] += 0.1 * last[0, 0, 0]
    with pytest.raises(Fault):
        expected.check(found)


def rectified(q, k, v):
    return (F.normalize(q, dim=-1) @ k.mT).relu().tril() @ v


def test_a_kink_may_fall_either_way_within_rounding_but_its_slope_counts():
    inputs = normal(*[(2, 96, 16)] * 3, dtype=torch.bfloat16)
    region = gradient_of(rectified, inputs).region

    def kernel(slope):
        def rounding(q, k, v):
            q = F.normalize(q, dim=-1)
            scores = (q + (q.bfloat16() - q).detach()) @ k.mT
            return (scores.relu() + slope * (scores - scores.detach()) * (scores < 0)).tril() @ v

        return lambda _, xs: torch.func.vjp(rounding, *(x.float() for x in xs[:3]))[1](xs[3].float())

    assert faults(region, inputs, kernel(0.0)) == {}
    assert Draw.FRESH.value in faults(region, inputs, kernel(0.1))


def test_ties_that_only_eager_has_need_no_copying_and_exact_ones_go_as_in_torch():
    inputs = normal((8, 64, 16), (8, 64, 16), dtype=torch.bfloat16)
    region = gradient_of(lambda q, k: (q @ k.mT).amax(-1), inputs).region
    assert faults(region, inputs, lambda region, xs: run(region, xs, torch.float32)) == {}
    inputs = [normal((8, 64))[0].round()]
    region = gradient_of(lambda x: x.clamp(min=0), inputs).region
    assert faults(region, inputs, lambda _, xs: [xs[1] * (xs[0] >= 0)]) == {}
    assert faults(region, inputs, lambda _, xs: [xs[1] * (xs[0] > 0)])


def test_where_autograd_gives_nan_the_other_gradients_still_count():
    def rooted(x, y):
        return torch.where(x > -1, (x + 1).sqrt(), 0) + y * y

    inputs = normal((8, 32), (8, 32))
    region = gradient_of(rooted, inputs).region
    assert exactly(region, [*inputs, inputs[0]])[0].isnan().any()
    assert faults(region, inputs, lambda *args: [x.nan_to_num() for x in exactly(*args)]) == {}
    assert faults(region, inputs, lambda *args: [2 * x for x in exactly(*args)])


def test_a_gradient_that_no_draw_can_verify_is_an_error():
    inputs = normal((8, 32), (8, 32))
    region = gradient_of(lambda x, y: (x - x).abs().sqrt() + y, inputs).region
    with pytest.raises(GateError, match="the gradient out0"):
        faults(region, inputs, exactly)


@pytest.mark.slow
def test_right_gradients_pass_the_hard_draws():
    assert faults(*biased_case(torch.bfloat16), biased_by_hand, hard=True) == {}
    assert faults(*gated_case(12), lambda region, xs: run(region, xs, torch.float32), hard=True) == {}


def attention_case(name, length=12):
    function = getattr(attention, name)
    shapes = {"log_gate": (2, 3, length), "input_gate": (2, 3, length), "sinks": (3,)}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    inputs = normal(*(shapes.get(name, (2, 3, length, 4)) for name in names))
    return gradient_of(function, inputs), inputs


ATTENTION = [name for name, x in vars(attention).items() if callable(x) and not name.startswith("_")]


@pytest.mark.parametrize("name", ATTENTION)
def test_a_slice_along_any_axis_is_that_part_of_the_output(name):
    gradient, inputs = attention_case(name)
    [whole] = run(gradient.forward, inputs, torch.float64)
    for cut in (Cut(0, 1, 2), Cut(1, 1, 3), Cut(2, 5, 9), Cut(2, 11, 12), Cut(3, 1, 3)):
        [part] = run(sliced(gradient.forward, 0, cut), inputs, torch.float64)
        torch.testing.assert_close(part, whole.narrow(cut.dim, cut.start, cut.stop - cut.start))


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTION)
def test_gradients_by_slices_need_less_memory_and_add_up(name):
    gradient, inputs = attention_case(name, 130)
    plan = plan_for(gradient, 0.7 * autograd_bytes(gradient.forward, torch.float64), CPU)
    assert isinstance(plan, BySlices)
    inputs += cotangents_for(gradient)
    torch.testing.assert_close(plan.run(inputs, exactly), exactly(gradient.region, inputs))


def test_when_memory_runs_out_the_truth_is_planned_anew(monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    gradient, inputs = attention_case("sigmoid", 100)
    monkeypatch.setattr(Whole, "run", exhausted)
    assert faults(gradient.region, inputs, exactly) == {}
    monkeypatch.setattr(BySlices, "run", exhausted)
    with pytest.raises(GateError, match="do not fit in memory"):
        faults(gradient.region, inputs, exactly)


def test_the_bound_on_an_unrolled_loop_counts_its_rows_of_gradients():
    gradient = gated_case(16)[0].gradient
    forward, two, every = gradient.forward, replace(gradient, wanted=(0, 1, 4)).region, gradient.region
    bounds = [overhead_milliseconds(region, {}) for region in (forward, two, every)]
    assert bounds == pytest.approx([bounds[0] * rows for rows in (1, 3, 5)])


def test_at_great_lengths_some_rows_have_cotangents(monkeypatch):
    monkeypatch.setattr(gradient_plans, "MOST_TRAFFIC", 1 << 18)
    gradient, inputs = attention_case("sigmoid", 100)
    [rows] = cases_for(Task(gradient.region, CPU, inputs)).quick()[0].inputs[3].any(-1)[0, :1]
    assert rows[0] and rows[-1] and rows.sum() < 50
    assert faults(gradient.region, inputs, exactly) == {}
    assert faults(gradient.region, inputs, lambda *args: [x * 1.001 for x in exactly(*args)])


@pytest.mark.parametrize("length", [128, 141])
def test_recomputed_blocks_give_the_gradients_of_single_steps(length, device, monkeypatch):
    captures, capture = [], blocks._captured
    monkeypatch.setattr(blocks, "_captured", lambda block: captures.append(capture(block)) or captures[-1])
    inputs = normal((2, length, 4), (4,), device=device)
    shared = gradient_of(recurrence.independent_rnn, inputs), inputs
    region, inputs = gated_case(length, torch.float32, device)
    for gradient, inputs in (shared, (region.gradient, inputs), (replace(region.gradient, given=(1,)), inputs)):  # noqa: B020
        tensors = [*inputs, *cotangents_for(gradient, device)]
        torch.testing.assert_close(exactly(gradient.region, tensors), run(gradient.region, tensors, torch.float64))
    assert [capture is not None for capture in captures] == ([True] * 6 if device == "cuda" else [])


def test_kept_blocks_serve_other_values_lengths_and_precisions(device, monkeypatch):
    made, make = [], blocks._Block
    monkeypatch.setattr(blocks, "_Block", lambda *args: made.append(1) or make(*args))
    with blocks.reusing_blocks():
        runs = []
        for length, widen in ((128, torch.float64), (133, torch.float64), (128, None)):
            inputs = [x * length / 100 for x in normal((2, length, 4), (4,), device=device)]
            gradient = gradient_of(recurrence.independent_rnn, inputs)
            for region, tensors in (
                (gradient.forward, inputs),
                (gradient.region, inputs + cotangents_for(gradient, device)),
            ):
                runs.append((run_defined(region, tensors, widen), run(region, tensors, widen)))
    torch.testing.assert_close(*zip(*runs))
    assert len(made) == 4


@pytest.mark.slow
def test_a_kernel_whose_inner_guesses_follow_the_length_is_checked_at_others():
    space = derive(resized(gated_case(19)[0], {19: 4096}, CPU))
    assert [other.inputs[0].shape[1] for other in other_lengths(space, CPU)] == [1091, 65]


def test_gradients_by_stretches_of_time_add_up():
    inputs = normal((2, 35, 3), (2, 35, 3), (3, 2), (2, 35, 2), (2, 35, 2))
    scan = gradient_of(recurrence.selective_scan, inputs), inputs
    region, others = gated_case(35, torch.float32)
    for gradient, inputs in (scan, (region.gradient, others)):
        tensors, plan = [*inputs, *cotangents_for(gradient)], ByPieces(gradient, pieces_of(gradient.forward, CPU))
        torch.testing.assert_close(plan.run(tensors, exactly), exactly(gradient.region, tensors))


PRODUCT = """
import triton
import triton.language as tl

@triton.jit
def pull(x, y, g, of_x, of_y, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    cotangent = tl.load(g + i, mask=i < n)
    tl.store(of_x + i, cotangent * tl.load(y + i, mask=i < n), mask=i < n)
    tl.store(of_y + i, cotangent * tl.load(x + i, mask=i < n), mask=i < n)

def plan(in0, in1, in2, out0, out1):
    pull[cdiv(in0.numel(), 64)](in0, in1, in2, out0, out1, in0.numel())
"""


@pytest.mark.slow
def test_the_gate_on_written_backward_kernels(device):
    inputs = normal((100,), (100,), device=device)
    region = gradient_of(torch.mul, inputs).region
    other = resized(region, {100: 7}, inputs[0].device)
    right, wrong, atomic = (
        parse_template(PRODUCT.replace(*change), region).kernel()
        for change in (("", ""), ("load(x", "load(y"), ("store(of_y", "atomic_add(of_y"))
    )
    assert [uses_atomics(kernel) for kernel in (right, atomic)] == [False, True]
    with Gate(Task(region, inputs[0].device, inputs, (other,)), workers=2) as gate:
        verdict, [time] = gate.verdict(right, written=True), gate.times([right], other)
        assert (verdict.fault, verdict.baseline) == (None, "inductor" if device == "cuda" else None)
        assert (time is not None) == (device == "cuda")
        assert "out1 has RMS error" in gate.verdict(wrong).fault
        assert "no atomics" in gate.check(atomic).fault


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["forgetting", "gated"])
def test_a_derived_backward_kernel_wins_its_race(name):
    """The memory limit makes the attention's truth come in slices. The loop is too long for Inductor."""
    inputs = normal(*[(2, 4, 1024, 32)] * 3, dtype=torch.bfloat16, device="cuda") + normal((2, 4, 1024), device="cuda")
    inputs[3] = F.logsigmoid(inputs[3] + 3)
    function = attention.forgetting
    if name == "gated":
        function, inputs[3] = recurrence.gated_linear, inputs[3][..., None].repeat(1, 1, 1, 32)
    space = derive(gradient_of(function, inputs).region)
    with Gate(Task(space.region, inputs[0].device, inputs), workers=4, memory_limit=1 << 29) as gate:
        verdict = gate.verdict(space.build(space.starts()[0]))
    assert verdict.fault is None and verdict.wins
    assert verdict.baseline == ("inductor" if name == "forgetting" else "lower bound")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", [*workloads.ATTENTION, *workloads.RECURRENCE])
def test_the_first_backward_kernel_passes_every_draw_at_full_size(name):
    inputs = workloads.make_inputs(function := workloads.ALL[name])
    space, device = derive(gradient_of(function, inputs).region), inputs[0].device
    with Gate(Task(space.region, device, inputs, other_lengths(space, device))) as gate:
        assert gate.check(space.build(space.starts()[0])).fault is None
