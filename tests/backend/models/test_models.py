"""Small transformers models, compiled with their mixers replaced, against eager."""

import pytest
import torch

import torch_kband
from benchmarks.real_models import ATTENTION, NAMES, token_ids
from tests.backend.models.comparing import assert_close, assert_mixers_replaced, assert_same_training
from tests.backend.models.zoo import HYBRID, RELATIVES, WITH_ATTENTION, build, prepared
from torch_kband import KbandWarning

pytestmark = pytest.mark.slow
LENGTH = 20
# Tracing a chunk takes a step for each of its rows.
SHORT_CHUNKS = {"qwen3_next": {"chunk_size": 8}, "kimi_linear": {"chunk_size": 8}}
MIXERS = {
    "qwen3_next": "torch_chunk_gated_delta_rule",
    "kimi_linear": "chunk_kimi_delta_attention",
    "mamba": "mamba_selective_scan",
    "mamba2": "mamba2_chunk_scan",
    "rwkv": "rwkv_linear_attention_cpu",
    "recurrent_gemma": "_rnn_scan",
}
# The cheap work that shares a kernel with the mixer: norms, gates, repeated heads and transposes.
FOLDED = {
    "qwen3_next": {"rsqrt", "softplus", "sigmoid", "silu", "expand", "transpose"},
    "kimi_linear": {"rsqrt", "log", "sigmoid", "silu", "transpose"},
    "mamba": {"softplus", "silu", "transpose"},
    "mamba2": {"softplus", "clamp", "silu", "expand", "transpose"},
    "rwkv": {"exp", "sigmoid"},
    "recurrent_gemma": {"sigmoid", "softplus", "gelu"},
    "gemma2": {"tanh", "expand", "transpose"},
    "gpt_oss": {"cat", "expand", "transpose"},
}


def padded_batch():
    """Padding on the left leaves queries that see no key at all."""
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    mask[0, :5] = mask[1, -3:] = 0
    return {"input_ids": token_ids(2, LENGTH) * mask, "attention_mask": mask}


@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_parameter_gradients_with_the_cheap_work_folded_in(name, ungated):
    model, ids = prepared(name).train(), token_ids(1, LENGTH)
    assert_same_training(ungated.compile(model)(ids, **SHORT_CHUNKS.get(name, {}))[0], model(ids)[0], model)
    assert_mixers_replaced(ungated.regions, 1, with_gradients=True)
    assert {step.name for step in ungated.requests[0].region.steps} >= FOLDED[name]


@torch.no_grad()
def test_casts_are_folded_in(ungated):
    model, ids = prepared("qwen3_next").eval().half(), token_ids(1, LENGTH)  # its mixer computes in float32
    torch.testing.assert_close(ungated.compile(model)(ids)[0], model(ids)[0], rtol=2e-3, atol=2e-3)
    assert_mixers_replaced(ungated.regions, 1)
    region = ungated.requests[0].region
    assert {spec.dtype for spec in (*region.inputs, *region.output_specs)} == {torch.float16}


@pytest.mark.parametrize("name", ATTENTION)
def test_padded_attention_with_a_window_and_without(name, ungated):
    model, batch = prepared(name, num_hidden_layers=2).train(), padded_batch()
    assert_same_training(ungated.compile(model)(**batch)[0], model(**batch)[0], model)
    assert_mixers_replaced(ungated.regions, 2, with_gradients=True)


def test_layers_compiled_one_by_one(ungated):
    model, batch = prepared("qwen3_next", attn_implementation="eager", **HYBRID).train(), padded_batch()
    expected = model(**batch)[0]
    for layer in model.layers:
        layer.compile(backend="kband", dynamic=False)
    assert_same_training(model(**batch)[0], expected, model)
    assert_mixers_replaced(ungated.regions, 2, with_gradients=True)


@pytest.mark.parametrize("name", RELATIVES)
@torch.no_grad()
def test_relatives(name, ungated):
    model, ids = prepared(name).eval(), token_ids(1, LENGTH)
    assert_close([ungated.compile(model)(ids)[0]], [model(ids)[0]])
    assert_mixers_replaced(ungated.regions, 4 if name == "zamba" else 1)  # two layers, with a scan for each head


@pytest.mark.parametrize("name", NAMES)
def test_prefill_with_a_cache_and_greedy_generation(name, ungated):
    changes = WITH_ATTENTION.get(name, {})
    model, ids = prepared(name, "ForCausalLM", use_cache=True, **changes).eval(), token_ids(1, LENGTH)
    count = 3 if name in ("mamba", "mamba2", "rwkv") else 2  # a cache that grows costs a compile for each token
    options = dict(max_new_tokens=count, min_new_tokens=count, output_logits=True, return_dict_in_generate=True)
    eagers, regions_by_step = model.generate(ids, do_sample=False, **options), []
    model.forward = ungated.compile(model.forward)
    model.register_forward_hook(lambda *_: regions_by_step.append(list(ungated.regions)))
    ours = model.generate(ids, do_sample=False, **options)
    assert torch.equal(ours.sequences, eagers.sequences)
    assert_close(ours.logits, eagers.logits)  # a wrong state in the cache seldom changes a token
    assert_mixers_replaced(regions_by_step[0], 1)


@pytest.mark.parametrize("name", MIXERS)
@torch.no_grad()
def test_without_adopt_the_result_is_right_and_the_report_says_that_it_would_help(name, ungated):
    model, ids, results = build(name).eval(), token_ids(1, 9), []
    report = torch_kband.explain(lambda: results.append(model(ids, **SHORT_CHUNKS.get(name, {}))[0]))
    assert_close(results, [model(ids)[0]])
    assert f"traces every step of {MIXERS[name]}. torch_kband.adopt(model)" in str(report)


@torch.no_grad()
def test_without_adopt_a_compile_warns(ungated):
    model, ids = build("rwkv").eval(), token_ids(1, 2)
    with pytest.warns(KbandWarning, match="traces every step of rwkv_linear_attention_cpu"):
        assert_close([ungated.compile(model)(ids)[0]], [model(ids)[0]])
