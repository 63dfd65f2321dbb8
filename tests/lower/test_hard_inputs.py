"""Inputs on which attention kernels are known to go wrong."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks import workloads
from benchmarks.workloads import attention
from tests import formulas
from tests.checks import assert_kernels_match, assert_matches, followed_by_nan, kernel_results, split_in_time, truth_of
from torch_kband.lift.sampling import sample_rows
from torch_kband.region.trace import trace_region

BOTH_LOWERINGS = [attention.scalar_gated, attention.forgetting]
GATED = [attention.scalar_gated, attention.forgetting, attention.matrix_lstm]


def draw(function, device, batch=1, heads=2, time=65, dim=16, dtype=torch.float32):
    return list(workloads.make_inputs(function, batch, heads, time, dim, dtype, device))


@pytest.mark.parametrize("function", BOTH_LOWERINGS)
def test_strided_inputs(function, device):
    q, _ = torch.randn(2, 3, 65, 64, device=device).chunk(2, -1)
    k = torch.randn(2, 1, 65, 32, device=device).expand(2, 3, 65, 32)
    v = torch.randn(2, 65, 3, 33, device=device)[..., 1:].transpose(1, 2)
    gate = F.logsigmoid(torch.randn(2, 65, 3, device=device) + 3).transpose(1, 2)
    assert_kernels_match(function, [q, k, v, gate])


@pytest.mark.parametrize("time", [2, 63, 65, 129])
@pytest.mark.parametrize("function", [*GATED, attention.stick_breaking, attention.normalized_linear])
def test_ragged_lengths_read_nothing_past_the_end(function, time, device):
    assert_kernels_match(function, [followed_by_nan(x) for x in draw(function, device, time=time)])


@pytest.mark.parametrize(("rows", "columns", "segments"), [(80, 80, 4), (96, 32, 1), (96, 32, 2), (32, 96, 2)])
def test_whole_chunks_past_the_last_column_are_not_read(rows, columns, segments, device):
    inputs = [followed_by_nan(torch.randn(1, length, 16, device=device)) for length in (rows, columns, columns)]
    assert_kernels_match(attention.causal_linear, inputs, partial(split_in_time, segments=segments))


@pytest.mark.parametrize(("key", "value"), [(8, 8), (48, 60), (100, 48), (256, 256), (60, 100)])
@pytest.mark.parametrize("function", [attention.normalized_linear, attention.taylor])
def test_odd_widths(function, key, value, device):
    q, k, v = (torch.randn(1, 2, 65, width, device=device, dtype=torch.bfloat16) for width in (key, key, value))
    assert_kernels_match(function, [followed_by_nan(x) for x in (q, k, v)])


@pytest.mark.parametrize("name", workloads.ATTENTION)
@pytest.mark.slow
def test_equal_sizes(name, device):
    function = workloads.ATTENTION[name]
    assert_kernels_match(function, draw(function, device, 4, 4, 4, 4))


@pytest.mark.parametrize("log_gate", [-1.4, -20.0, -1e-4, 0.0, 0.05])
@pytest.mark.parametrize("function", GATED)
def test_strong_weak_and_negative_decay(function, log_gate, device):
    inputs = draw(function, device, heads=1, time=200, dtype=torch.bfloat16)
    inputs[3].fill_(log_gate)
    if function is attention.matrix_lstm:  # keeps its normaliser away from zero
        inputs[0], inputs[1] = inputs[0].abs(), inputs[1].abs()
    assert_kernels_match(function, inputs)


@pytest.mark.parametrize("position", [0, 63, 64, 100])
@pytest.mark.parametrize("reset", [-1e30, -math.inf])
@pytest.mark.parametrize("function", GATED)
@pytest.mark.slow
def test_a_reset_gate_gives_what_the_formula_as_written_gives(function, reset, position, device):
    inputs = draw(function, device, heads=1, time=200)
    inputs[0], inputs[1] = inputs[0].abs(), inputs[1].abs()
    inputs[3][..., position] = reset
    assert_kernels_match(function, inputs)


@pytest.mark.parametrize("position", [0, 63, 64, 100])
@pytest.mark.parametrize("reset", [-1e30, -math.inf])
def test_segment_sums_survive_a_reset(reset, position, device):
    inputs = draw(attention.scalar_gated, device, heads=1, time=200)
    inputs[3][..., position] = reset
    assert truth_of(formulas.segment_sums, inputs)[0].isfinite().all()
    assert_kernels_match(formulas.segment_sums, inputs)


@pytest.mark.parametrize("gamma", [0.0, 1.0, -1.0, 1e-20, 1.05])
def test_any_base_of_a_power(gamma, device):
    *inputs, _ = formulas.draw_inputs(formulas.signed_powers, batch=1, heads=1, time=140, device=device)
    assert_kernels_match(formulas.signed_powers, [*inputs, torch.tensor([gamma], device=device)])


def test_growth_that_overflows_only_from_before_the_first_column(device):
    def attend(q, k, v, rate):
        distance = torch.arange(33, device=q.device)[:, None] - torch.arange(33, device=q.device)
        return (q @ k.mT * (rate * distance).masked_fill(distance < 0, -math.inf).exp()) @ v

    inputs = [x / 1024 for x in draw(attention.taylor, device, heads=1, time=33)]
    assert_kernels_match(attend, [*inputs, torch.tensor(2.75, device=device)], partial(split_in_time, segments=2))


@pytest.mark.parametrize("as_power", [False, True])
def test_growth_across_segments_of_padding(as_power, device):
    def attend(q, k, v, present, rate):
        distance = torch.arange(512, device=q.device)[:, None] - torch.arange(512, device=q.device)
        growth = rate.exp() ** distance.clamp(min=0) if as_power else (rate * distance).exp()
        return torch.where((distance >= 0) & present, q @ k.mT * growth, 0.0) @ v

    inputs = [x / 1024 for x in draw(attention.taylor, device, heads=1, time=512)]
    inputs += [torch.arange(512, device=device) >= 462, torch.tensor(0.75, device=device)]
    assert_kernels_match(attend, inputs, partial(split_in_time, rows=64))


@pytest.mark.parametrize("shift", [-30.0, 0.0])
def test_elu_plus_one_keeps_its_small_values(shift, device):
    def attend(q, k, v):
        return ((1 + F.elu(q)) @ (F.elu(k / 2 + 10) + 1).mT).tril() @ v

    q, k, v = draw(attention.taylor, device)
    assert_kernels_match(attend, [q + shift / 2, k - 20, v])


def test_input_gates_far_beyond_the_range_of_exp(device):
    inputs = draw(attention.matrix_lstm, device, time=200, dtype=torch.bfloat16)
    inputs[0], inputs[1], inputs[4] = inputs[0].abs(), inputs[1].abs(), 200 * inputs[4].abs()
    assert_kernels_match(attention.matrix_lstm, inputs)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("from_input", [False, True])
def test_a_row_masked_whole(fill, from_input, device):
    def attend(q, k, v, hidden):
        hidden = hidden if from_input else torch.ones_like(hidden).triu(-70)
        return (q @ k.mT / 4).masked_fill(hidden, fill).softmax(-1) @ v

    hidden = torch.ones(200, 200, dtype=torch.bool, device=device).triu(1)
    hidden[5] = hidden[130] = True
    assert_kernels_match(attend, [*draw(attention.taylor, device, heads=1, time=200), hidden])


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.slow
def test_left_padding_in_an_added_mask(fill, device):
    q, k, v = draw(attention.taylor, device, batch=2, time=200)
    hidden = torch.ones(2, 1, 200, 200, dtype=torch.bool, device=device).triu(1)
    hidden[1, ..., :70] = True
    assert_kernels_match(formulas.bias_input, [q, k, v, torch.where(hidden, fill, 0.0)])


def test_a_large_constant_that_a_loaded_term_cancels(device):
    def attend(q, k, v, keep):
        causal = torch.ones(200, 200, dtype=torch.bool, device=q.device).tril()
        return torch.where(causal, q @ k.mT, q @ k.mT + (keep * 2.0**30 - 2.0**30)).softmax(-1) @ v

    keep = (torch.arange(200, device=device) > 150).float()
    assert_kernels_match(attend, [*draw(attention.taylor, device, heads=1, time=200), keep])


def test_float16_states_beyond_its_range(device):
    def attend(q, k, v):
        weights = (q.float() @ k.float().mT).tril()
        return (weights @ v.float() / weights.sum(-1, keepdim=True)).half()

    inputs = [(100 + 10 * x).half() for x in draw(attention.taylor, device, heads=1, time=200)]
    assert_kernels_match(attend, inputs)


def test_huge_scores(device):
    q, k, v = draw(attention.taylor, device, time=100)
    assert_kernels_match(formulas.plain_softmax, [q.round() * 2.0**20, (64 * k).round() * 2.0**20, v])


def assert_sampled_rows_match(function, inputs):
    truth = list(sample_rows(trace_region(function, inputs), inputs, seed=0))
    for (result,) in kernel_results(function, inputs, lambda space: space.starts()[:1]):
        ours = torch.cat([result[index] for _, index, _ in truth])
        assert_matches(ours, torch.cat([values for _, _, values in truth]), torch.bfloat16)
        assert result.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("function", BOTH_LOWERINGS)
@pytest.mark.parametrize(
    "size",
    [(1, 2, 65_537, 64), (300, 256, 20, 16), (33, 1024, 520, 128)],
    ids=["long", "over 65,535 heads", "over 2**31 elements"],
)
def test_large_sizes(function, size):
    q = torch.randn(size, device="cuda", dtype=torch.bfloat16)
    gate = F.logsigmoid(torch.randn(size[:3], device="cuda") + 6)
    assert_sampled_rows_match(function, [q, torch.randn_like(q), torch.randn_like(q), gate])


@pytest.mark.gpu
def test_a_mask_of_more_than_2_to_the_31_entries():
    q, k, v = draw(attention.taylor, "cuda", heads=1, time=47_000, dtype=torch.bfloat16)
    allowed = torch.ones(47_000, 47_000, dtype=torch.bool, device="cuda").tril_()
    assert_sampled_rows_match(formulas.mask_input, [q, k, v, allowed])


def test_the_truth_of_these_tests_is_eager(device):
    inputs = draw(attention.forgetting, device)
    assert_matches(attention.forgetting(*inputs), truth_of(attention.forgetting, inputs))
