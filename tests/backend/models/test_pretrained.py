"""Pretrained models with eager attention on padded text, against eager. The first run downloads them."""

import pytest
import torch
import transformers

from tests.backend.models.comparing import assert_close, assert_mixers_replaced

pytestmark = pytest.mark.slow
TEXT = "The ferry left the harbour an hour before the storm."


@pytest.mark.parametrize(
    ("name", "side"), [("openai-community/gpt2", "left"), ("google-bert/bert-base-uncased", "right")]
)
@torch.no_grad()
def test_padded_text(name, side, ungated):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXT, padding="max_length", max_length=16, return_tensors="pt")
    assert not batch["attention_mask"].all()
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    ours, eagers = (variant(**batch).last_hidden_state for variant in (ungated.compile(model), model))
    assert_close(ours.flatten(0, 1), eagers.flatten(0, 1))  # token by token
    assert_mixers_replaced(ungated.regions, model.config.num_hidden_layers)
