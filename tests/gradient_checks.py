"""Backward kernels derived from a whole function, against autograd on that function in float64."""

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.reference import in_float64
from tests.checks import assert_matches
from tests.loop_checks import first_guesses
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive
from torch_kband.region.graph import Gradient, TensorSpec
from torch_kband.region.rolling import rolled


def gradient_of(function, inputs, wanted=None, given=None):
    """By default, of every floating input from every floating output."""
    forward = rolled(function, tuple(map(TensorSpec.of, inputs)), [inputs[0].device] * len(inputs), gradients=True)
    floats = [[n for n, x in enumerate(xs) if x.dtype.is_floating_point] for xs in (inputs, forward.output_specs)]
    return Gradient(
        forward, tuple(floats[0] if wanted is None else wanted), tuple(floats[1] if given is None else given)
    )


def cotangents_for(gradient, device="cpu"):
    generator = torch.Generator().manual_seed(7)
    specs = (gradient.forward.output_specs[number] for number in gradient.given)
    return [spec.empty(device).copy_(torch.randn(spec.shape, generator=generator)) for spec in specs]


def true_gradients(function, inputs, gradient, cotangents):
    leaves = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    outputs = tree_leaves(in_float64(function, leaves))
    total = sum((outputs[number] * cotangent.double()).sum() for number, cotangent in zip(gradient.given, cotangents))
    return torch.autograd.grad(total, [leaves[number] for number in gradient.wanted], materialize_grads=True)


def assert_gradients_match(function, inputs, schedules=first_guesses, wanted=None, given=None):
    gradient = gradient_of(function, inputs, wanted, given)
    space, cotangents = derive(gradient.region), cotangents_for(gradient, inputs[0].device)
    expected, chosen = true_gradients(function, inputs, gradient, cotangents), schedules(space)
    assert chosen
    for schedule in chosen:
        results = Runner(space.build(schedule), gradient.region, inputs[0].device)(*inputs, *cotangents)
        for number, ours, truth in zip(gradient.wanted, results, expected):
            try:
                assert_matches(ours, truth, gradient.forward.precision)
            except AssertionError as error:
                off = (ours - truth).norm() / truth.norm()
                raise AssertionError(f"the gradient of input {number} is {off:.2g} off under {schedule}") from error
