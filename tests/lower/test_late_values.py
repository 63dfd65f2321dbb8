"""Formulas for which a shortcut is right on ordinary values and wrong on others. The gate may never see the others."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_kernels_match, small_tiles

T = 70
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def scores(q, k):
    return q @ k.mT / 4


def future(x):
    return torch.ones(T, T, dtype=torch.bool, device=x.device).triu(1)


def differences(x):
    return x[..., :, None] - x[..., None, :]


def below_peak(x):
    return x - x.amax(-1, keepdim=True)


def one_row_hidden():
    return future(torch.empty(0)).index_fill(0, torch.tensor([5]), True)


@case
def peak_in_two_factors(q, k, v):
    return lambda q, k, v: scores(q, k).softmax(-1).square() @ v, q, k, v


@case
def peak_in_a_clipped_factor(q, k, v):
    def attend(q, k, v):
        z = below_peak(scores(q, k))
        return (z.exp() * (z + 9).clamp(0, 1)) @ v

    return attend, 6 * q, k, v


@case
def growth_that_a_softmax_tames(q, k, v):
    def pool(gate, v):
        return differences(gate.cumsum(-1)).masked_fill(future(v), -math.inf).softmax(-1) @ v

    return pool, 3 * torch.rand(1, T) + 1, v


@case
def junk_timestamps_under_padding(q, k, v):
    def attend(q, k, v, time, present):
        keep = ~future(q) & present[:, None] & present
        return (scores(q, k) * torch.where(keep, -differences(time), -math.inf).exp()) @ v

    present = (torch.arange(T) - 31).abs() > 3
    return attend, q, k, v, (1000 + torch.arange(T) / 8) * present, present


@case
def a_difference_that_is_no_decay(q, k, v):
    return lambda b, rate, v: (rate * (b - b.diagonal())).exp().tril() @ v, torch.randn(T, T), torch.rand(1, 1), v[0]


def _after_a_cancelled_fill(finish):
    return lambda q, k, v, hidden: finish(below_peak(scores(q, k).masked_fill(hidden, -1e9))) @ v


@case
def fill_cancelled_before_a_softmax(q, k, v):
    return (
        _after_a_cancelled_fill(lambda z: (z + torch.arange(T, device=z.device) / T).softmax(-1)),
        q,
        k,
        v,
        one_row_hidden(),
    )


@case
def fill_cancelled_before_a_relu(q, k, v):
    return _after_a_cancelled_fill(lambda z: (z + 1).relu()), q, k, v, one_row_hidden()


@case
def fill_cancelled_before_a_sigmoid(q, k, v):
    return _after_a_cancelled_fill(torch.sigmoid), q, k, v, one_row_hidden()


@case
def a_block_of_filled_rows_beside_a_logarithm(q, k, v):
    def attend(q, k, v, hidden, prior):
        return (scores(q, k).masked_fill(hidden, -1e30) + prior.exp().log()).softmax(-1) @ v

    return attend, q, k, v, future(q).index_fill(0, torch.arange(32), True), torch.randn(T)


@case
def large_norms_that_are_no_mask(q, k, v):
    x = (q[0] / 2).round() + 50
    return lambda x, norms, v: (2 * x @ x.mT - norms[:, None] - norms).exp() @ v, x, x.square().sum(-1), v[0]


@case
def products_of_gates_near_underflow(q, k, v):
    def attend(q, k, v, gate):
        product = gate.cumprod(-1)
        return (scores(q, k) * (product[:, None] / product)).tril() @ v

    return attend, q, k, v, torch.full((T,), -0.288)


@case
def nan_reaches_a_maximum(q, k, v):
    q[0, 3, 0] = math.nan
    k[0, 40, 0] = math.nan
    return lambda q, k: scores(q, k).masked_fill(future(q), -math.inf).amax(-1), q, k


@case
def keys_normalised_inside_the_region(q, k, v):
    return lambda q, k, v: scores(F.layer_norm(q, (16,)), k.softmax(-1)).softmax(-1) @ v, q, k, v


@pytest.mark.parametrize("name", CASES)
def test_kernel_is_right(name, device):
    function, *inputs = CASES[name](*torch.randn(3, 1, T, 16))
    assert_kernels_match(function, [x.to(device) for x in inputs], small_tiles)


@pytest.mark.parametrize("base", [0.0, 1.0, -1.0, -0.9, 1 - 2**-20, 1.05, 1e-20])
def test_powers_of_any_base_in_16_bits(base):
    def attend(q, k, v, gamma):
        decay = gamma ** differences(torch.arange(T)).clamp(min=0)
        return (scores(q, k) * decay.tril().to(q.dtype)) @ v

    q, k, v = torch.randn(3, 1, T, 16).bfloat16()
    assert_kernels_match(attend, (q, k, v, torch.full((1, 1, 1), base)), small_tiles)


@pytest.mark.parametrize("base", [7.0, torch.tensor([[7.0]])], ids=["number", "tensor"])
def test_a_whole_power_that_is_compared_stays_whole(base):
    def attend(q, k, v, n, base=base):
        return (scores(q, k) * (torch.arange(T) >= base**n).tril().to(q.dtype)) @ v

    q, k, v = torch.randn(3, 1, T, 16).bfloat16()
    inputs = (q, k, v, torch.randint(0, 3, (T, 1)), *[base] * torch.is_tensor(base))
    assert_kernels_match(attend, inputs, small_tiles)
