import pytest
import torch

from tests.gradient_checks import cotangents_for, gradient_of, true_gradients
from torch_kband.region.run import run


def attention(q, k, v, unused):
    scores = (q @ k.mT).masked_fill(torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1), -torch.inf)
    return scores.float().softmax(-1).to(v.dtype) @ v


def decaying(x, gate, state):
    rows = []
    for t in range(x.shape[1]):
        state = gate[:, t].sigmoid() * state + x[:, t]
        rows.append(state.tanh())
    return torch.stack(rows, 1), state


def written_in_place(x, y):
    out = torch.zeros_like(x)
    out[:, 1:] = x[:, :-1] * y[:, 1:]
    out[:, 0].fill_(2.0)
    return out * x.detach()


def case(function):
    torch.manual_seed(0)
    inputs = {
        attention: [torch.randn(2, 9, 4), torch.randn(9, 4).expand(2, 9, 4), torch.randn(2, 4, 9).mT, torch.ones(3)],
        decaying: [torch.randn(2, 12, 3), torch.randn(2, 12, 3), torch.randn(2, 3)],
        written_in_place: [torch.randn(2, 5), torch.randn(2, 5)],
    }[function]
    gradient = gradient_of(function, inputs)
    cotangents = cotangents_for(gradient)
    return gradient.region, [*inputs, *cotangents], true_gradients(function, inputs, gradient, cotangents)


FUNCTIONS = pytest.mark.parametrize("function", [attention, decaying, written_in_place])


@FUNCTIONS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_gradient_region_runs_as_autograd_does(function, mode):
    region, inputs, truths = case(function)
    with mode():
        inputs = [x.clone() if x.is_contiguous() else x for x in inputs]
        plain, wide = run(region, inputs), run(region, inputs, torch.float64)
    for ours, exact, truth, spec in zip(plain, wide, truths, region.output_specs, strict=True):
        torch.testing.assert_close(exact, truth, rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(ours, truth.float())
        assert ours.stride() == spec.strides and not ours.requires_grad
