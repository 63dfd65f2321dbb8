"""Regions under autocast, gradients, dynamic shapes and on mixed devices."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.backend.graphs import assert_same_effects, attend, draw, weights
from tests.checks import assert_matches, compiled, statuses

REPLACED = "replaced"


def autocast_inside(q, k, v):
    with torch.autocast("cpu", torch.bfloat16):
        return attend(q, k, v)


def autocast_off_inside(q, k, v):
    with torch.autocast("cpu", enabled=False):
        return attend(q, k, v)


def autocast_across_a_break(q, k, v):
    with torch.autocast("cpu", torch.bfloat16):
        q = q + 1
        torch._dynamo.graph_break()
        return attend(q - 1, k, v)


def autocast_around_a_checkpoint(q, k, v):
    with torch.autocast("cpu", torch.bfloat16):
        return checkpoint(attend, q, k, v, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "outside", "dtype"),
    [
        (attend, True, torch.bfloat16),
        (autocast_inside, False, torch.bfloat16),
        (autocast_off_inside, True, torch.float32),
        (autocast_across_a_break, False, torch.bfloat16),
        (autocast_around_a_checkpoint, False, torch.bfloat16),
    ],
)
def test_autocast_sets_the_precision(function, outside, dtype, ungated):
    inputs = draw()
    with torch.autocast("cpu", torch.bfloat16, enabled=outside):
        actual = ungated.compile(function)(*inputs)
    ungated.assert_outcomes(REPLACED)
    assert actual.dtype == dtype
    assert_matches(actual, attend(*inputs), dtype)


def with_a_written_input(q, k, v):
    scaled = q * 0.3
    k[:, :, 12:16] = q[:, :, :4]
    v.index_copy_(2, torch.arange(12, 16), q[:, :, 4:8])
    return (scaled @ k[:, :, :16].mT).softmax(-1) @ v[:, :, :16]


def test_inference_mode(ungated):
    with torch.inference_mode():
        assert_same_effects(ungated, with_a_written_input)
    ungated.assert_outcomes(REPLACED)


def with_a_checkpoint(q, k, v):
    return checkpoint(attend, q * 2, k, v, use_reentrant=False) + 1


def with_a_frozen_part(q, k, v):
    with torch.no_grad():
        target = attend(q, k, v)
    return attend(q * target, k, v)


def with_frozen_weights(q, k, v):
    with torch.no_grad():
        p = weights(q, k)
    return p @ v + q + k


def with_a_detached_part(q, k, v):
    return attend(q, k, v).detach() * q + k + v


@pytest.mark.parametrize(
    ("function", "outcomes"),
    [
        (attend, [REPLACED]),
        (with_a_checkpoint, [REPLACED]),
        (with_a_frozen_part, [REPLACED, REPLACED]),
        (with_frozen_weights, [REPLACED]),
        (with_a_detached_part, [REPLACED]),
    ],
)
def test_gradients_are_eagers(function, outcomes, ungated):
    inputs = [x.requires_grad_() for x in draw()]
    actual = torch.autograd.grad(ungated.compile(function)(*inputs).square().sum(), inputs)
    assert_matches(actual, torch.autograd.grad(function(*inputs).square().sum(), inputs))
    ungated.assert_outcomes(*outcomes)


@pytest.mark.parametrize(("dynamic", "outcomes"), [(True, [REPLACED]), (None, [REPLACED, REPLACED])])
def test_dynamic_shapes_are_replaced(dynamic, outcomes, ungated):
    function = ungated.compile(attend, dynamic=dynamic)
    for time in (20, 24, 31):
        inputs = draw((2, 3, time, 8))
        assert_matches(function(*inputs), attend(*inputs))
    ungated.assert_outcomes(*outcomes)


def test_a_changing_number_is_never_baked_in(ungated):
    def function(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    inputs, variant = draw(), ungated.compile(function, dynamic=None)
    for scale in (0.1, 0.2, 0.3):
        assert_matches(variant(*inputs, scale), function(*inputs, scale))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_scalar_on_the_cpu_is_moved_to_the_kernel(dtype, on_gpu):
    def function(q, k, v, temperature):
        return (q @ k.mT / temperature).softmax(-1) @ v

    inputs = [*(x.cuda() for x in draw((2, 8, 2048, 32))), torch.tensor(5.0, dtype=dtype)]
    ((status, detail),) = statuses(function, *inputs)
    assert status == "replaced" or detail.startswith("is not faster")
    assert_matches(compiled(function)(*inputs), function(*inputs))
