import json

import pytest
import torch

from tests.gradient_checks import cotangents_for, gradient_of, true_gradients
from torch_kband.region.listing import backward_listing, listing
from torch_kband.region.resize import resized
from torch_kband.region.restatement import trace_restatement
from torch_kband.region.run import as_module, run
from torch_kband.region.stored import from_json, to_json

CPU = torch.device("cpu")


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


def listed(text, inputs):
    names = {}
    exec(text, names)
    return names["region"](*inputs)


@FUNCTIONS
def test_listings_and_the_module_give_the_gradients(function):
    region, inputs, truths = case(function)
    results = [listed(listing(region), inputs), as_module(region, CPU)(*inputs)]
    if function is decaying:
        assert backward_listing(region) is None
    else:
        assert "autograd" not in backward_listing(region)
        results.append(listed(backward_listing(region), inputs))
    for result in results:
        torch.testing.assert_close(list(result), [truth.float() for truth in truths])


@FUNCTIONS
def test_a_gradient_region_is_stored(function):
    region = case(function)[0]
    data = json.loads(json.dumps(to_json(region)))
    assert from_json(data) == region
    for damage in ({"wanted": [0, 0]}, {"given": [7]}, {"wanted": [0]}, {"gradient": data}, {"given": None}):
        with pytest.raises(ValueError, match="not a stored region"):
            from_json(data | damage)


def test_a_gradient_region_is_resized():
    region = resized(case(decaying)[0], {12: 17}, CPU)
    assert [spec.shape for spec in region.inputs] == [(2, 17, 3), (2, 17, 3), (2, 3), (2, 17, 3), (2, 3)]
    assert [spec.shape for spec in region.output_specs] == [(2, 17, 3), (2, 17, 3), (2, 3)]
    assert resized(case(attention)[0], {9: 11}, CPU).output_specs[1].shape == (2, 11, 4)


def test_a_restatement_of_the_forward_pass_gives_its_gradients():
    inputs = [torch.randn(4, 5), torch.randn(4, 5)]
    region = gradient_of(lambda x, y: x.exp() * y.exp(), inputs).region
    restated = trace_restatement("def restated(in0, in1):\n    return (in0 + in1).exp()", region, CPU)
    inputs.append(torch.randn(4, 5))
    assert restated.key != region.key
    torch.testing.assert_close(run(restated, inputs), run(region, inputs))
