"""Pretrained models with eager attention on padded text, against eager. The first run downloads them."""

import pytest
import torch
import transformers

from tests.backend.models.comparing import assert_close, assert_mixers_replaced

pytestmark = pytest.mark.slow
TEXT = "The ferry left the harbour an hour before the storm."


def loaded(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXT, padding="max_length", max_length=16, return_tensors="pt")
    assert not batch["attention_mask"].all()
    return transformers.AutoModel.from_pretrained(name, attn_implementation="eager"), batch


def by_token(model, batch):
    return model(**batch).last_hidden_state.flatten(0, 1)


@torch.no_grad()
def test_gpt2_whole(ungated):
    model, batch = loaded("openai-community/gpt2", "left")
    assert_close(by_token(ungated.compile(model), batch), by_token(model, batch))
    assert_mixers_replaced(ungated.regions, model.config.num_hidden_layers)


@torch.no_grad()
def test_bert_whose_layers_share_one_compile(ungated):
    model, batch = loaded("google-bert/bert-base-uncased", "right")
    expected = by_token(model, batch)
    for layer in model.encoder.layer:
        layer.compile(backend="kband", dynamic=False)
    assert_close(by_token(model, batch), expected)
    assert_mixers_replaced(ungated.regions, 1)
