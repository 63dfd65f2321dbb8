"""Columns whose weights have decayed to 0 are left out, and that changes no bit."""

import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_matches, kernel_results, truth_of
from tests.formulas import draw_inputs
from tests.loop_checks import slow_except
from torch_kband.kernel.runner import Runner
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.trace import trace_region

T = 300


def logits(q, k):
    return (q @ k.mT).float() / 4


def earlier(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).tril(-1)


def from_the_right(x):
    return x.flip(-1).cumsum(-1).flip(-1)


def by_logsigmoid(q, k, v):
    z = logits(q, k)
    passed = F.logsigmoid(-z).masked_fill(~earlier(q), 0.0)
    return (F.logsigmoid(z) + (from_the_right(passed) - passed)).exp().masked_fill(~earlier(q), 0.0).to(v.dtype) @ v


def by_softplus(q, k, v):
    z = logits(q, k)
    return torch.where(earlier(q), (z - from_the_right(F.softplus(z).tril(-1))).exp(), 0.0).to(v.dtype) @ v


def first_success(q, k, v):
    chance = torch.sigmoid(logits(q, k))
    return (chance * F.pad(torch.cumprod(1 - chance, -1)[..., :-1], (1, 0), value=1.0)).to(v.dtype) @ v


def absorbed_light(q, k, v, logit):
    density = logits(q, k).abs().tril() * (1 + logit.sigmoid()[..., None, :])
    weights = (logits(q, k) * (-0.75 * from_the_right(density)).exp()).tril()
    return weights.to(v.dtype) @ v / (1 + weights.abs().sum(-1, keepdim=True)).to(v.dtype)


def within_documents(q, k, v, present):
    z, seen = logits(q, k), earlier(q) & present.bool()[:, None, None, :]
    spent = from_the_right(torch.where(seen, F.softplus(z), 0.0))
    return torch.where(seen, (z - spent).exp(), 0.0).to(v.dtype) @ v


def terms_of_either_sign(q, k, v):
    return from_the_right(logits(q, k).tanh().tril()).exp().tril().to(v.dtype) @ v


def scores_that_outgrow_the_decay(q, k, v):
    z = logits(q, k)
    return (3 * z - from_the_right(F.softplus(z).tril())).exp().tril().to(v.dtype) @ v


def weights_with_a_floor(q, k, v):
    return ((-from_the_right(logits(q, k).abs().tril())).exp() + 1e-3).tril().to(v.dtype) @ v


def factors_above_one(q, k, v):
    return (1.5 * torch.sigmoid(logits(q, k))).cumprod(-1).to(v.dtype) @ v


def a_logarithm_of_any_number(q, k, v, logit):
    return ((-logits(q, k).abs().cumsum(-1)).exp() * logit.log().tanh()[..., None, :]).to(v.dtype) @ v


def a_softmax(q, k, v):
    return (-logits(q, k).abs().cumsum(-1)).softmax(-1).to(v.dtype) @ v


def a_factor_that_may_overflow(q, k, v, logit):
    return ((-logits(q, k).abs().cumsum(-1)).exp() * (100 * logit.tanh()).exp()[..., None, :]).to(v.dtype) @ v


def too_many_parts_for_a_proof(q, k, v):
    z = logits(q, k)
    for _ in range(9):
        z = z + 0.5 * (z - z.tanh())
    return torch.where(earlier(q), (z - from_the_right(F.softplus(z).tril(-1))).exp(), 0.0).to(v.dtype) @ v


STOPPING = {f.__name__: f for f in (by_logsigmoid, by_softplus, first_success, absorbed_light, within_documents)}
OTHERS = [terms_of_either_sign, scores_that_outgrow_the_decay, weights_with_a_floor, factors_above_one]
OTHERS += [a_logarithm_of_any_number, a_softmax, a_factor_that_may_overflow, too_many_parts_for_a_proof]


def with_and_without(space):
    start = replace(space.starts()[0], rows=64, columns=32)
    assert start.early_stop
    return [start, replace(start, early_stop=False)]


def inputs_of(function, device, scale=3.0):
    q, *others = draw_inputs(function, batch=1, heads=1, time=T, device=device)
    return scale * q, *others


@pytest.mark.parametrize("function", OTHERS, ids=lambda function: function.__name__)
def test_without_a_proof_all_columns_are_visited(function):
    space = PairwiseSpace(trace_region(function, inputs_of(function, "cpu")))
    assert "early_stop" not in space.choices("streamed")


@pytest.mark.parametrize("name", slow_except(STOPPING, "by_softplus"))
def test_it_changes_no_bit(name, device):
    inputs = inputs_of(STOPPING[name], device)
    stopped, whole = kernel_results(STOPPING[name], inputs, with_and_without)
    assert torch.equal(stopped[0], whole[0])
    assert_matches(stopped, truth_of(STOPPING[name], inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["by_logsigmoid", "first_success", "absorbed_light"])
def test_faded_columns_are_not_read(name, device):
    """Without the function that looks for it, a NaN shows which columns a block of rows visits."""
    inputs = inputs_of(STOPPING[name], device)
    region = trace_region(STOPPING[name], inputs)
    space = PairwiseSpace(region)
    kernel = space.build(with_and_without(space)[0])
    blind = replace(kernel, source=re.sub("is_finite = .*", "is_finite = program >= 0", kernel.source))
    inputs[2][..., 250 if name == "first_success" else 0, :] = math.nan
    assert Runner(blind, region, device)(*inputs)[0][..., -1, :].isfinite().all()


@pytest.mark.parametrize("which", [1, 2], ids=["key", "value"])
def test_a_nan_in_a_faded_column_spreads_as_in_eager(which, device):
    inputs = inputs_of(by_logsigmoid, device)
    inputs[which][0, 0, 3, 5] = math.nan
    (stopped,) = next(kernel_results(by_logsigmoid, inputs, with_and_without))
    assert torch.equal(stopped.isnan()[..., 4:, :], by_logsigmoid(*inputs).isnan()[..., 4:, :])
    assert stopped[0, 0, -1, 5].isnan()


@pytest.mark.slow
def test_one_row_that_does_not_fade_keeps_its_block_going(device):
    q, k, v = inputs_of(by_logsigmoid, device)
    k[..., 0], q[..., 0] = 4.0, 0.0
    q[0, 0, -2] = F.one_hot(torch.tensor(0), 16) * -6.0
    stopped, whole = kernel_results(by_logsigmoid, (q, k, v), with_and_without)
    assert torch.equal(stopped[0], whole[0])
    assert_matches(stopped, truth_of(by_logsigmoid, (q, k, v)))


def test_values_too_wide_to_check_keep_their_kernel():
    q, k, _ = inputs_of(by_softplus, "cpu")
    space = PairwiseSpace(trace_region(by_softplus, (q, k, torch.randn(1, 1, T, 640))))
    assert not space.starts()[0].early_stop
