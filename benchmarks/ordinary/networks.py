"""transformers' default configurations with random weights, and a usual batch for each."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Setup:
    dtype: str = "bfloat16"
    device: str = "cuda"
    tiny: bool = False

    def __str__(self) -> str:
        return "-".join(["eval", self.dtype, self.device] + ["tiny"] * self.tiny)


@dataclass(frozen=True)
class Network:
    model: str  # the class in transformers
    batch: int
    extent: int  # tokens, or pixels a side
    tiny: dict[str, Any]  # changes to the configuration


_TINY_EXTENT, _TINY_BATCH = 32, 2
_ENCODER = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
NETWORKS = {
    "resnet50": Network("ResNetModel", 64, 224, dict(embedding_size=8, hidden_sizes=[16], depths=[1])),
    "vit": Network("ViTModel", 64, 224, _ENCODER | dict(image_size=_TINY_EXTENT)),
    "bert": Network("BertModel", 32, 512, _ENCODER | dict(vocab_size=64)),
    "gpt2": Network(
        "GPT2LMHeadModel", 8, 1024, dict(n_embd=16, n_layer=1, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    ),
}


def build(name: str, setup: Setup) -> tuple[nn.Module, dict[str, Tensor]]:
    """The model and its keyword arguments, the same in every process."""
    import transformers

    network, dtype = NETWORKS[name], getattr(torch, setup.dtype)
    kind = getattr(transformers, network.model)
    config = kind.config_class(**network.tiny if setup.tiny else {})
    config.use_cache = False
    batch, extent = (_TINY_BATCH, _TINY_EXTENT) if setup.tiny else (network.batch, network.extent)
    torch.manual_seed(0)
    with torch.device(setup.device):
        model = kind(config).to(dtype).eval()
        if hasattr(config, "vocab_size"):
            return model, {"input_ids": torch.randint(config.vocab_size, (batch, extent))}
        return model, {"pixel_values": torch.randn(batch, config.num_channels, extent, extent, dtype=dtype)}
