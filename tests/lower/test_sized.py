"""Kernels with run-time sizes, against the function in float64 at sizes that they were not derived for."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_matches, split_in_time
from tests.families import all_gradients, assert_right, backward_family, family_of, runner_of, sized_space
from tests.gradient_checks import true_gradients
from torch_kband.backend.sized_search import checked_sizes, variant
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.kernel.template import as_text, parse_template
from torch_kband.lower.sized.fitting import Fitter
from torch_kband.lower.sized.samples import CEILINGS, samples
from torch_kband.region.family import Family, FreeSize

BATCH_AND_TIME = [(0, 0), (0, 1)]


def qkv(batch, time, dim=16):
    return [torch.randn(batch, time, dim) / 2 for _ in range(3)]


def gated(batch, time):
    return [*qkv(batch, time), F.logsigmoid(torch.randn(batch, time) + 2)]


def distances(q, k):
    return torch.arange(q.shape[1], device=q.device)[:, None] - torch.arange(k.shape[1], device=q.device)


def causal(q, k, v):
    return (q @ k.mT).masked_fill(distances(q, k) < 0, -math.inf).softmax(-1) @ v


def growing_window(q, k, v):
    near = (distances(q, k) >= 0) & (distances(q, k) <= q.shape[1] // 3)
    return (q @ k.mT).masked_fill(~near, -math.inf).softmax(-1) @ v


def fixed_window(q, k, v):
    return torch.where(distances(q, k).abs() < 70, (q @ k.mT).sigmoid(), 0.0) @ v


def scaled_by_length(q, k, v):
    time = q.shape[1]
    return (q @ k.mT * math.log(time) + distances(q, k) / time).tanh() @ v * (time + 1) ** -0.5


def mirrored(q, k, v):
    return (q @ k.flip(1).mT).tril().square() @ v


def shifted(q, k, v):
    return (q[:, 1:] @ k[:, :-1].mT).tril() @ v[:, 1:]


def last_rows(q, k, v):
    return (q[:, 5:] @ k.mT).softmax(-1) @ v


def decayed(q, k, v, log_gate):
    total = log_gate.cumsum(-1)
    return (q @ k.mT * (total[:, :, None] - total[:, None]).masked_fill(distances(q, k) < 0, -math.inf).exp()) @ v


def leaky(q, k, v, log_gate):
    state, rows = torch.zeros_like(q[:, 0]), []
    for t in range(q.shape[1]):
        state = state * log_gate[:, t, None].exp() + k[:, t]
        rows.append(state * q[:, t] + v[:, t])
    return torch.stack(rows, 1), state


def squashed(q, k, v, log_gate):
    state, rows = torch.zeros_like(q[:, 0]), []
    for t in range(q.shape[1]):
        state = (state * log_gate[:, t, None].exp() + k[:, t] * v[:, t]).tanh()
        rows.append(state * q[:, t])
    return torch.stack(rows, 1)


def corrected(q, k, v, log_gate):
    state, rows = q.new_zeros(q.shape[0], 16, 16), []
    for t in range(q.shape[1]):
        key = k[:, t, :, None] / 4
        state = state * log_gate[:, t, None, None].exp()
        state = state + key * (v[:, t, None] - (key * state).sum(1, keepdim=True))
        rows.append((q[:, t, :, None] * state).sum(1))
    return torch.stack(rows, 1), state


LOOPS = (leaky, squashed, corrected)
FORMULAS = (growing_window, fixed_window, scaled_by_length, mirrored, shifted, decayed, *LOOPS)


def family_and_inputs(function, gradients=False):
    make = gated if function.__code__.co_argcount == 4 else qkv
    loop = function in LOOPS and ("with gradients" if gradients else True)
    return family_of(function, make, BATCH_AND_TIME, (2, 9), loop), make


def one_of_each_lowering(space):
    return {start.lowering: start for start in reversed(space.starts())}.values()


@pytest.fixture(scope="module")
def causal_space():
    return sized_space(family_and_inputs(causal)[0])


@pytest.mark.slow
@pytest.mark.parametrize("function", FORMULAS)
def test_one_kernel_is_right_at_every_size(function):
    family, make = family_and_inputs(function)
    space = sized_space(family)
    assert space.lengths == [1]
    assert space.least == (1, 2 if function is shifted else 1)
    for schedule in one_of_each_lowering(space):
        runner = runner_of(space, schedule)
        longer = [(1, 65), (1, 128), (1, 257)] if function not in LOOPS else [(1, 65)] * (schedule == space.starts()[0])
        for sizes in [(1, space.least[1]), (2, 2), (3, 3), (2, 16), *longer]:
            assert_right(runner, function, make(*sizes))


@pytest.mark.slow
@pytest.mark.parametrize("function", [shifted, decayed])
def test_segments_share_out_every_length(function):
    family, make = family_and_inputs(function)
    space = sized_space(family)
    for schedule in split_in_time(space, segments=6):
        runner = runner_of(space, schedule)
        for sizes in [(1, 2), (2, 17), (1, 96), (1, 97), (1, 211)]:
            assert_right(runner, function, make(*sizes))
    short = family.at((64, 9))
    assert sum(buffer.bytes for buffer in bind(space.build(schedule), short).buffers) < short.stored_bytes


@pytest.mark.slow
@pytest.mark.parametrize("function", [growing_window, decayed, leaky, corrected])
def test_one_backward_kernel_is_right_at_every_size(function):
    forward, make = family_and_inputs(function, gradients=True)
    space = sized_space(backward_family(forward))
    runner = runner_of(space)
    for sizes in [(3, 2), (1, 65), *([] if function in LOOPS else [(1, 128)])]:
        inputs, own = make(*sizes), all_gradients(forward.at(sizes))
        cotangents = [torch.randn(spec.shape) for spec in own.forward.output_specs]
        assert_matches(runner(*inputs, *cotangents), true_gradients(function, inputs, own, cotangents))


@pytest.mark.slow
@pytest.mark.parametrize("traced", [(5, 9), (9, 5)])
def test_two_lengths_are_served_in_the_orders_that_were_derived(traced):
    def make(rows, columns):
        return [torch.randn(2, size, 16) for size in (rows, columns, columns)]

    def with_a_past(q, k, v):
        return torch.where(distances(q, k) + (k.shape[1] - q.shape[1]) >= 0, (q @ k.mT).sigmoid(), 0.0) @ v

    runner = runner_of(sized_space(family_of(with_a_past, make, [(0, 1), (1, 1)], traced)))
    for sizes in [(1, 1), (1, 70), (64, 64), (65, 66), (30, 200), (2, 1), (200, 30), (66, 65)]:
        in_order = sizes[0] == sizes[1] or (sizes[0] < sizes[1]) == (traced[0] < traced[1])
        assert runner.serves(*make(*sizes)) or not in_order
        if runner.serves(*make(*sizes)):
            assert_right(runner, with_a_past, make(*sizes))


def test_sizes_that_give_other_shapes_go_to_the_fallback():
    space = sized_space(family_of(last_rows, lambda time: qkv(2, time), [(0, 1)], (9,)))
    runner = runner_of(space, fallback=lambda *inputs: ["fallback"])
    assert [runner(*qkv(2, time)) for time in (0, 1, 5)] == [["fallback"]] * 3
    assert runner(*qkv(3, 9)) == runner(*qkv(2, 9)[:1], *qkv(2, 8)[1:]) == ["fallback"]
    assert_right(runner, last_rows, qkv(2, 6))


def test_a_stated_range_and_a_multiple_are_kept_to():
    def pooled(q, k, v):
        return (q @ k.unflatten(1, (-1, 4))[:, :, 0].mT).softmax(-1) @ v[:, ::4]

    family = family_of(pooled, lambda time: qkv(1, time), [(0, 1)], (32,), least=8, most=512)
    runner = runner_of(sized_space(family))
    assert [time for time in (4, 8, 10, 100, 512, 516) if runner.serves(*qkv(1, time))] == [8, 100, 512]
    assert_right(runner, pooled, qkv(1, 100))


@pytest.mark.slow
def test_a_number_that_follows_no_rule_is_refused():
    def odd(q, k, v):
        return (q @ k.mT * (2 + math.sin(q.shape[1]))).softmax(-1) @ v

    with pytest.raises(Unsupported, match="no rule was found"):
        sized_space(family_of(odd, lambda time: qkv(1, time), [(0, 1)], (9,)))


def test_any_strides_and_alignment_are_taken(causal_space, monkeypatch):
    from torch_kband.kernel import sized_runner

    runner, copies, copy_into = runner_of(causal_space), [], sized_runner.copy_into
    monkeypatch.setattr(sized_runner, "copy_into", lambda target, values: copies.append(copy_into(target, values)))
    q, _, v = qkv(2, 5)
    assert_right(runner, causal, [q, torch.randn(2, 40, 16)[:, :5], v[:1].expand(2, 5, 16)])
    assert not copies  # a slice of a longer cache is read in place
    odd_gaps, unaligned = torch.randn(2, 83)[:, :80].view(2, 5, 16), torch.randn(161)[1:].view(2, 5, 16)
    assert_right(runner, causal, [q.mT.contiguous().mT, odd_gaps, unaligned])
    assert len(copies) == 3


def test_all_sizes_share_two_binaries(causal_space):
    kernel, rng = causal_space.build(causal_space.starts()[0]), random.Random(0)
    sizes = [(1, 1), (16, 16), (1, 64), (4000, 2**20), (2**20, 512)]
    sizes += [(rng.randint(1, 33), rng.randint(1, 8192)) for _ in range(10)]
    [*calls] = (call for x in sizes for call in bind(kernel, causal_space.family.at(x)).calls)
    binaries = {tuple(x if x.type == "constexpr" else replace(x, value=0) for x in call.arguments) for call in calls}
    assert len(binaries) == 2
    assert (
        len(
            variant(
                causal_space, causal_space.starts()[0], "", checked_sizes(causal_space, torch.device("cpu"))
            ).examples
        )
        == 2
    )


def test_tensors_past_32_bits_are_served_and_new_sizes_derive_nothing(causal_space):
    runner, traces = runner_of(causal_space), causal_space.family._region_at.cache_info().misses
    for batch, time in [(4000, 2**20), (2**20, 1000), (1, 2**20 + 1)]:
        assert runner.serves(*[torch.empty(batch, time, 16, device="meta")] * 3)
    assert not runner.serves(*[torch.empty(1, 2**21, 16, device="meta")] * 3)
    assert causal_space.family._region_at.cache_info().misses == traces


def test_the_kernel_reads_back_from_its_file(causal_space):
    kernel, region = causal_space.build(causal_space.starts()[0]), causal_space.family.at((2, 9))
    assert bind(parse_template(as_text(kernel, region), region).kernel(), region) == bind(kernel, region)


@pytest.mark.slow
def test_loads_stay_wide_with_run_time_sizes():
    def make(batch, time):
        return [x.bfloat16() for x in qkv(batch, time, 24)]

    space = sized_space(family_of(scaled_by_length, make, BATCH_AND_TIME, (2, 9)))
    for sizes in [(3, 67), (3, 128)]:
        [compiled] = compile_kernel(space.build(space.starts()[0]), space.family.at(sizes), cuda_target((9, 0)))
        assert "cp.async" in compiled.ptx and "ld.global.b16" not in compiled.ptx


@pytest.mark.parametrize("seed", range(20))
def test_a_fitted_number_is_right_at_small_sizes(seed):
    rng = random.Random(seed)
    a, c, period, shift = rng.randint(1, 70), rng.randint(-99, 99), rng.choice([2, 3, 8, 64, 100]), rng.randint(-2, 1)
    family = Family([FreeSize(0, 0, 1), FreeSize(0, 1, 1)], lambda sizes: sizes)
    fitter, large = Fitter(family), samples(family, [1], CEILINGS[0])
    rules = [
        lambda b, t: a * t + c,
        lambda b, t: t - b + c,
        lambda b, t: a * b * (t + c),
        lambda b, t: a * ((t + shift) // period) + c,
        lambda b, t: b * -(-t // period),
        lambda b, t: -t % period,
    ]
    for rule in rules:
        text = fitter.integer({at: rule(*at) for at in large}, lambda at, rule=rule: rule(*at))
        assert [fitter.value(text, (3, t)) for t in range(1, 210)] == [rule(3, t) for t in range(1, 210)], text


@pytest.mark.gpu
def test_the_last_rows_of_more_than_two_billion_elements_are_right():
    def make(batch, time):
        return [x.bfloat16() for x in qkv(batch, time, 64)]

    cuda = torch.device("cuda")
    space = sized_space(family_of(causal, make, BATCH_AND_TIME, (2, 9), device=cuda), cuda)
    x = torch.randn(2**18, 131, 64, dtype=torch.bfloat16, device=cuda).mul_(0.25)
    [result] = runner_of(space, device=cuda)(x, x, x)
    assert_matches(result[-2:], causal(*[x[-2:].double()] * 3), torch.bfloat16)
