"""The operators of flash-linear-attention (FLA) that compute each workload, and how to call them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _time_major(*inputs: Tensor) -> list[Tensor]:
    """FLA's layout is [batch, time, heads, ...]."""
    return [x.transpose(1, 2).contiguous() if x.ndim > 2 else x for x in inputs]


def _time_major_views(*inputs: Tensor) -> list[Tensor]:
    """For an operator that transposes back before it launches: views spare it three copies."""
    return [x.transpose(1, 2) for x in inputs]


def _positive_features(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return _time_major(F.elu(q) + 1, F.elu(k) + 1, v)


def _low_rank_factors(q: Tensor, k: Tensor, v: Tensor, log_gates: Tensor, unit_k: Tensor, beta: Tensor) -> list[Tensor]:
    return _time_major(q, k, v, -unit_k, (unit_k * beta[..., None]).to(k.dtype), log_gates)


def _drive_and_log_decay(x: Tensor, step: Tensor) -> list[Tensor]:
    log_decay = -0.5 * torch.sigmoid(step.float())
    return [(torch.sqrt(1 - torch.exp(2 * log_decay)) * x).to(x.dtype), log_decay]


@dataclass(frozen=True)
class Family:
    """Operators of one module of `fla.ops` that take the same arguments."""

    module: str
    operators: tuple[str, ...]
    arrange: Callable[..., list[Tensor]] = _time_major  # runs outside the timed call
    keywords: dict[str, Any] = field(default_factory=dict)
    named: tuple[str, ...] = ()  # the last tensors, where the operators take them in different places

    def bind(self, operator: str, arguments: list[Tensor]) -> Callable[[], Any]:
        """The arguments are already arranged."""
        function = getattr(importlib.import_module(f"fla.ops.{self.module}"), operator)
        count = len(arguments) - len(self.named)
        positional, keywords = arguments[:count], dict(zip(self.named, arguments[count:])) | self.keywords
        return lambda: function(*positional, **keywords)


def first_output(result: Any) -> Tensor:
    """The others, such as a final state, are no part of the workload."""
    return result[0] if isinstance(result, tuple) else result


def workload_layout(result: Any) -> Tensor:
    output = first_output(result)
    return output.transpose(1, 2) if output.ndim == 4 else output


def _both_forms(name: str) -> tuple[str, str]:
    """The recurrences have no third: `fused_chunk_gla` and `fused_chunk_delta_rule` only raise."""
    return f"chunk_{name}", f"fused_recurrent_{name}"


_LINEAR = ("fused_chunk_linear_attn", "chunk_linear_attn")

# FLA's default scale is dim ** -0.5, as in the workloads.
FAMILIES = {
    "causal_linear": Family("linear_attn", _LINEAR, keywords={"normalize": False}),
    "normalized_linear": Family("linear_attn", _LINEAR[:1], _positive_features, {"normalize": True, "scale": 1.0}),
    "cumsum_linear": Family("linear_attn", _LINEAR, keywords={"normalize": False}),
    "retention": Family("retention", ("fused_chunk_retention", "chunk_retention")),
    "scalar_gated": Family("simple_gla", ("fused_chunk_simple_gla", "chunk_simple_gla")),
    "taylor": Family("based", ("parallel_based",), _time_major_views),
    "forgetting": Family("forgetting_attn", ("parallel_forgetting_attn",)),
    "stick_breaking": Family("stickbreaking_attn", ("parallel_stickbreaking_attn",)),
    "gated_linear": Family("gla", _both_forms("gla")),
    "delta_rule": Family("delta_rule", _both_forms("delta_rule")),
    "gated_delta": Family("gated_delta_rule", _both_forms("gated_delta_rule"), named=("g", "beta")),
    "channel_gated_delta": Family("kda", _both_forms("kda")),
    "bonus_decay": Family("rwkv6", _both_forms("rwkv6")),
    "diagonal_plus_low_rank": Family("generalized_delta_rule", _both_forms("dplr_delta_rule"), _low_rank_factors),
    "gated_unit": Family("hgrn", _both_forms("hgrn"), _drive_and_log_decay),
}
