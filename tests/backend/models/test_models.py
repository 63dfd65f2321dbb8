"""Small transformers models, compiled with their mixers replaced, against eager."""

import pytest
import torch

import torch_kband
from benchmarks import real_models
from tests.backend.models.zoo import HYBRID, RELATIVES, build

pytestmark = pytest.mark.slow
LENGTH = 20


def prepared(name, head="Model", **changes):
    model = build(name, head, **changes)
    return model if name in real_models.ATTENTION else torch_kband.adopt(model)


def assert_close(ours, eagers):
    """Over all the tensors together, since a parameter's gradient may be no more than rounding."""
    ours, eagers = (torch.cat([x.flatten() for x in tensors]) for tensors in (ours, eagers))
    assert (ours - eagers).norm() <= 1e-4 * eagers.norm()


def assert_mixers_replaced(regions, with_gradients=False):
    replaced = [region for region in regions if region.status == "replaced"]
    assert replaced, [region.reason for region in regions]
    assert not with_gradients or all(region.backward.status == "replaced" for region in replaced), replaced


@pytest.mark.parametrize("name", real_models.NAMES)
def test_outputs_and_parameter_gradients(name, ungated):
    model, ids = prepared(name).train(), real_models.token_ids(1, LENGTH)
    weights = torch.randn(1, LENGTH, model.config.hidden_size)
    ours, eagers = (variant(ids)[0] for variant in (ungated.compile(model), model))
    assert_close([ours], [eagers])
    parameters = list(model.parameters())
    assert_close(*(torch.autograd.grad(out, parameters, weights, materialize_grads=True) for out in (ours, eagers)))
    assert_mixers_replaced(ungated.regions, with_gradients=True)


@pytest.mark.parametrize("name", RELATIVES)
@torch.no_grad()
def test_relatives(name, ungated):
    model, ids = prepared(name).eval(), real_models.token_ids(1, LENGTH)
    assert_close([ungated.compile(model)(ids)[0]], [model(ids)[0]])
    assert_mixers_replaced(ungated.regions)


@pytest.mark.parametrize("name", real_models.NAMES)
def test_greedy_generation(name, ungated):
    changes = HYBRID if name in ("qwen3_next", "kimi_linear") else {}  # their caches need an attention layer
    model, ids = prepared(name, "ForCausalLM", use_cache=True, **changes).eval(), real_models.token_ids(1, LENGTH)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    expected = model.generate(ids, **options)
    model.forward = ungated.compile(model.forward)
    assert torch.equal(model.generate(ids, **options), expected)
    assert_mixers_replaced(ungated.regions)


@torch.no_grad()
def test_without_adopt_the_result_is_right_and_the_report_says_that_it_would_help(ungated):
    model, ids = build("mamba2", num_hidden_layers=1).eval(), real_models.token_ids(1, LENGTH)
    assert "torch_kband.adopt(model)" in str(torch_kband.explain(model, ids))
    with pytest.warns(UserWarning, match="traces every step of mamba2_chunk_scan"):
        assert_close([ungated.compile(model)(ids)[0]], [model(ids)[0]])
