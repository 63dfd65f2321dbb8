"""Randomly initialised transformers models, two layers deep, whose mixer runs as plain PyTorch.

A wide one has the mixer of a model of about a billion parameters. A narrow one is small enough for the interpreter.
"""

from typing import Any

import torch

ATTENTION = ("gemma2", "gpt_oss")  # these need no `adopt`


def _configs(wide: bool) -> dict[str, tuple[str, dict[str, Any]]]:
    width, heads, dim = (2048, 16, 128) if wide else (32, 2, 16)
    base: dict[str, Any] = dict(vocab_size=64, hidden_size=width, num_hidden_layers=2, use_cache=False)
    base |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    attention = base | dict(intermediate_size=2 * width, num_attention_heads=heads, num_key_value_heads=heads)
    linear = attention | dict(layer_types=["linear_attention"] * 2)
    windowed = attention | dict(
        num_key_value_heads=heads // 2, head_dim=dim, sliding_window=4 * dim, attn_implementation="eager"
    )
    return {
        "qwen3_next": ("Qwen3Next", linear | dict(
            head_dim=dim, mlp_only_layers=[0, 1], linear_key_head_dim=dim, linear_value_head_dim=dim,
            linear_num_key_heads=heads, linear_num_value_heads=2 * heads)),
        "kimi_linear": ("KimiLinear", linear | dict(
            linear_head_dim=dim, linear_num_heads=heads, mlp_layer_types=["dense"] * 2)),
        "mamba": ("Mamba", base),
        "mamba2": ("Mamba2", base | dict(
            num_heads=64 if wide else 4, head_dim=64 if wide else 16, state_size=dim, n_groups=1, chunk_size=64)),
        "rwkv": ("Rwkv", base),
        "recurrent_gemma": ("RecurrentGemma", attention | dict(block_types=["recurrent", "attention"])),
        "gemma2": ("Gemma2", windowed),
        "gpt_oss": ("GptOss", windowed | dict(num_local_experts=2, num_experts_per_tok=2)),
    }  # fmt: skip


NAMES = list(_configs(wide=False))


def build(name: str, wide: bool = False, head: str = "Model", **changes: Any) -> torch.nn.Module:
    import transformers

    prefix, settings = _configs(wide)[name]
    config = getattr(transformers, prefix + "Config")(**settings | changes)
    return getattr(transformers, prefix + head)(config)


def token_ids(batch: int, time: int, device: str = "cpu") -> torch.Tensor:
    return torch.randint(3, 64, (batch, time), device=device)
