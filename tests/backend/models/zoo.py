"""Small transformers models: those of the benchmark, and their relatives."""

import transformers

import torch_kband
from benchmarks import real_models

_BASE = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, use_cache=False)
_BASE |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
_ATTENTION = _BASE | dict(intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)
_DELTA = _ATTENTION | dict(
    head_dim=16, linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=1, linear_num_value_heads=2
)
HYBRID = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
# Their caches need an attention layer.
WITH_ATTENTION = {"qwen3_next": HYBRID, "kimi_linear": HYBRID, "recurrent_gemma": {"num_hidden_layers": 2}}
_HEADS = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=16, mamba_n_groups=2, mamba_chunk_size=8)
_EXPERTS = dict(num_local_experts=2, num_experts_per_tok=2, experts_implementation="batched_mm")
_ONE_SHARED = dict(num_hidden_layers=2, tie_word_embeddings=False, layers_block_type=["linear_attention", "hybrid"])

# The interpreter takes its time for each channel and each entry of the state.
_FEW_CHANNELS = dict(hidden_size=8, state_size=4)
_FEW_MAMBA_CHANNELS = dict(hidden_size=8, mamba_d_state=4)
_ONE_LINEAR = dict(num_hidden_layers=1, layer_types=["linear_attention"])

# Changes to the benchmark's models that leave one layer.
_SMALLER = {
    "qwen3_next": _ONE_LINEAR,
    "kimi_linear": _ONE_LINEAR,
    "mamba": _FEW_CHANNELS | dict(num_hidden_layers=1),
    "mamba2": dict(num_hidden_layers=1),
    "rwkv": dict(hidden_size=4),
    "recurrent_gemma": dict(num_hidden_layers=1),
    "gemma2": dict(num_hidden_layers=1, sliding_window=8),  # a window that the tests' lengths exceed
    "gpt_oss": dict(num_hidden_layers=1, sliding_window=8),
}

RELATIVES = {
    "qwen3_5": ("Qwen3_5Text", _DELTA | _ONE_LINEAR),
    "olmo_hybrid": ("OlmoHybrid", _DELTA | HYBRID),
    "falcon_mamba": ("FalconMamba", _BASE | _FEW_CHANNELS),
    "jamba": ("Jamba", _ATTENTION | _FEW_MAMBA_CHANNELS | dict(num_experts=1)),
    "zamba": ("Zamba", _ATTENTION | _FEW_MAMBA_CHANNELS | _ONE_SHARED),
    "bamba": ("Bamba", _ATTENTION | _HEADS),
    "falcon_h1": ("FalconH1", _ATTENTION | _HEADS | dict(mamba_d_ssm=64)),
    "minimax": ("MiniMax", _ATTENTION | HYBRID | _EXPERTS | dict(head_dim=16, block_size=8)),
    "xlstm": ("xLSTM", _BASE | dict(hidden_size=128, num_heads=2, chunk_size=8)),
}  # fmt: skip


def build(name, head="Model", **changes):
    if name not in RELATIVES:
        settings = _SMALLER[name] | changes
        if name == "kimi_linear":
            settings["mlp_layer_types"] = ["dense"] * settings["num_hidden_layers"]
        model = real_models.build(name, head=head, **settings)
        if name == "rwkv":  # it cannot be initialised with one layer
            del model.base_model.blocks[1:]
        return model
    prefix, settings = RELATIVES[name]
    return getattr(transformers, prefix + head)(getattr(transformers, prefix + "Config")(**settings | changes))


def prepared(name, head="Model", **changes):
    model = build(name, head, **changes)
    return model if name in real_models.ATTENTION else torch_kband.adopt(model)
