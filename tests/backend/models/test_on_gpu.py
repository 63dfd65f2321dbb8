"""Small transformers models on a GPU, whose traces differ from a CPU's."""

from importlib.util import find_spec

import pytest
import torch

from benchmarks.models import FLA_FUNCTIONS
from benchmarks.real_models import ATTENTION, NAMES, token_ids
from tests.backend.models.comparing import assert_close, assert_mixers_replaced, assert_same_training
from tests.backend.models.zoo import WITH_ATTENTION, prepared
from torch_kband.backend import pipeline

pytestmark = pytest.mark.gpu
DEVICE, LENGTH = "cuda", 70


def padded_batch():
    mask = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    mask[0, :5] = 0
    return {"input_ids": token_ids(2, LENGTH, DEVICE) * mask, "attention_mask": mask}


@pytest.fixture(autouse=True)
def _small_and_in_float32(monkeypatch):
    monkeypatch.setattr(pipeline, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_generation_from_a_padded_batch(name, ungated):
    if name in FLA_FUNCTIONS and find_spec("fla"):
        pytest.skip("eager would call FLA, whose float32 products are TF32")
    model = prepared(name, "ForCausalLM", use_cache=True, **WITH_ATTENTION.get(name, {})).to(DEVICE).eval()
    options = dict(max_new_tokens=2, min_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    options |= padded_batch()
    eagers, regions_by_step = model.generate(do_sample=False, **options), []
    model.forward = ungated.compile(model.forward)
    model.register_forward_hook(lambda *_: regions_by_step.append(list(ungated.regions)))
    ours = model.generate(do_sample=False, **options)
    assert torch.equal(ours.sequences, eagers.sequences)
    assert_close(ours.logits, eagers.logits)
    assert_mixers_replaced(regions_by_step[0], 1)


@pytest.mark.parametrize("name", ATTENTION)
def test_training_on_a_padded_batch(name, ungated):
    model, batch = prepared(name).to(DEVICE).train(), padded_batch()
    assert_same_training(ungated.compile(model)(**batch)[0], model(**batch)[0], model)
    assert_mixers_replaced(ungated.regions, 1, with_gradients=True)
