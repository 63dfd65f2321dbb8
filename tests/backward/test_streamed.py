"""The backward pass of any score matrix."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads import ATTENTION, make_inputs
from tests.checks import followed_by_nan
from tests.formulas import FORMULAS, draw_inputs
from tests.gradient_checks import assert_gradients_match, cotangents_for, gradient_of, true_gradients
from tests.loop_checks import slow_except
from tests.random_formulas import random_formula
from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive

WORKLOADS = ["taylor", "forgetting", "sigmoid", "stick_breaking", "windowed_softcap"]
SMALL = {"batch": 1, "heads": 2, "time": 41, "dim": 12, "dtype": torch.float32, "device": "cpu"}
ONE_TRIP, TWO_TRIPS = {"two_trips": False, "apart": False}, {"two_trips": True, "apart": True, "side_rows": 32}
SPELLINGS = [name for name, (_, lowering) in FORMULAS.items() if lowering == "streamed"]
SPELLINGS.remove("squared_relu")  # it overwrites what autograd needs, so eager has no gradient either


def streamed(space):
    starts = [start for start in space.starts() if start.lowering == "streamed"]
    assert starts, space.refusals
    return starts


def tiles_of(*changes, size=16):
    sizes = dict.fromkeys(("rows", "columns", "side_rows", "side_columns"), size)
    return lambda space: [replace(streamed(space)[0], **sizes | change) for change in changes]


def check(function, inputs, *changes, **selection):
    inputs = [followed_by_nan(x) for x in inputs]
    assert_gradients_match(function, inputs, tiles_of(*changes or [ONE_TRIP]), **selection)


def gradients_of(function, inputs, wanted=None):
    gradient = gradient_of(function, inputs, wanted)
    space, device = derive(gradient.region), inputs[0].device
    runner = Runner(space.build(streamed(space)[0]), gradient.region, device)
    return runner(*inputs, *cotangents_for(gradient, device))


@pytest.mark.parametrize("name", slow_except(WORKLOADS, "forgetting"))
def test_workloads(name):
    check(ATTENTION[name], make_inputs(ATTENTION[name], **SMALL), ONE_TRIP, TWO_TRIPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name):
    function = FORMULAS[name][0]
    check(function, draw_inputs(function, **SMALL), ONE_TRIP if len(name) % 2 else TWO_TRIPS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_formulas(seed):
    function, inputs = random_formula(seed)
    gradient = gradient_of(function, inputs)
    truths = true_gradients(function, inputs, gradient, cotangents_for(gradient))
    # A gate that a softmax cancels has only rounding for a gradient, and no relative error.
    wanted = [number for number, truth in zip(gradient.wanted, truths) if not 0 < truth.norm() < 1e-9]
    check(function, inputs, TWO_TRIPS if seed % 2 else ONE_TRIP, wanted=wanted)


def _causal(q, k, fill):
    scores = q @ k.mT / 4
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), fill)


def quadratic_weights(q, k, v, direction):
    scores = (q * direction) @ k.mT
    weights = (2 - scores + 0.3 * scores * scores).tril()
    return weights @ v / weights.sum(-1, keepdim=True)


def learned_temperature(q, k, v, gamma):
    return (_causal(q, k, -1e4) * gamma.exp()[:, None, None]).softmax(-1) @ v


def strongest_match(q, k, v):
    scores = _causal(q, k, -math.inf)
    return scores.softmax(-1) @ v, scores.amax(-1)


def spent_budget(q, k, v):
    """A running sum from the first column on, where stick breaking runs from the last."""
    cost = F.softplus(_causal(q, k, -math.inf))
    return (cost * torch.exp(-cost.cumsum(-1) / 8)).to(v.dtype) @ v


def one_tensor_thrice(q):
    return _causal(q, q, -math.inf).softmax(-1) @ q


UNSEEN = [quadratic_weights, learned_temperature, strongest_match, spent_budget, one_tensor_thrice]


@pytest.mark.parametrize("function", slow_except(UNSEEN, quadratic_weights))
def test_unseen_formulas(function):
    check(function, draw_inputs(function, **SMALL), ONE_TRIP if len(function.__name__) % 2 else TWO_TRIPS)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [[0], [2], [3]])
def test_some_gradients_alone(wanted):
    function = ATTENTION["forgetting"]
    check(function, make_inputs(function, **SMALL | {"heads": 1}), wanted=wanted)


@pytest.mark.slow
@pytest.mark.parametrize("time", [2, 16, 17])
@pytest.mark.parametrize("name", ["forgetting", "stick_breaking"])
def test_short_lengths(name, time):
    check(ATTENTION[name], make_inputs(ATTENTION[name], **SMALL | {"time": time, "heads": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_bfloat16(name):
    inputs = make_inputs(ATTENTION[name], **SMALL | {"time": 150, "heads": 1, "dim": 16, "dtype": torch.bfloat16})
    assert_gradients_match(ATTENTION[name], inputs, lambda space: streamed(space)[:1])


def test_a_row_with_one_column_passes_nothing_to_its_query():
    function = ATTENTION["forgetting"]
    [dq] = gradients_of(function, make_inputs(function, **SMALL | {"time": 16, "dtype": torch.bfloat16}), [0])
    assert dq[:, :, 0].abs().max() < 2.0**-13 * dq[:, :, 1].abs().max()


@pytest.mark.slow
def test_a_running_sum_of_large_terms_leaves_no_residue_in_later_columns():
    function = ATTENTION["stick_breaking"]
    inputs = make_inputs(function, **SMALL | {"time": 200, "heads": 1, "dim": 64, "dtype": torch.bfloat16})
    assert_gradients_match(function, [x + 0.7 for x in inputs], lambda space: streamed(space)[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forgetting", "stick_breaking"])
def test_the_first_guess_compiles_for_hopper_with_buffers_linear_in_the_length(name):
    function = ATTENTION[name]
    gradient = gradient_of(function, make_inputs(function, batch=1, heads=2, time=4096, device="cpu"))
    space = derive(gradient.region)
    kernel = space.build(streamed(space)[0])
    launches = compile_kernel(kernel, gradient.region, cuda_target((9, 0)))
    assert max(launch.shared_bytes for launch in launches) <= 227 * 1024
    assert sum(buffer.bytes for buffer in bind(kernel, gradient.region).buffers) < 2 * 4096 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["forgetting", "stick_breaking"])
def test_on_a_gpu(name):
    function = ATTENTION[name]
    inputs = make_inputs(function, batch=2, heads=2, time=333)
    assert_gradients_match(function, inputs, lambda space: streamed(space)[:1])
    assert all(map(torch.equal, gradients_of(function, inputs), gradients_of(function, inputs)))
