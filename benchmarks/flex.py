"""The workloads that FlexAttention can express. Each builder makes the block mask, and returns the call to time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def _band_mask(q: Tensor, window: int | None = None) -> BlockMask:
    def causal(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i >= j

    def sliding(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (i - j < window)

    return create_block_mask(sliding if window else causal, None, None, q.shape[2], q.shape[2], device=q.device)


def _decayed_attention(q: Tensor, k: Tensor, v: Tensor, total: Tensor, mask: BlockMask) -> Tensor:
    # FlexAttention has no gradient for a tensor that is indexed twice.
    at_keys = total.clone() if total.requires_grad else total

    def decay(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + total[batch, head, i] - at_keys[batch, head, j]

    return flex_attention(q, k, v, score_mod=decay, block_mask=mask)


def _capped_attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: BlockMask) -> Tensor:
    def cap(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return 30.0 * torch.tanh(score / 30.0)

    out, aux = flex_attention(q, k, v, score_mod=cap, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    # The sink only adds to the denominator: the keys keep exp(lse) / (exp(lse) + exp(sink)) of the weight.
    return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(v.dtype)


def forgetting(compiler: Compiler, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor) -> Callable[[], Tensor]:
    attend, mask = compiler(_decayed_attention), _band_mask(q)
    return lambda: attend(q, k, v, log_gate.cumsum(-1), mask)


def windowed_softcap(compiler: Compiler, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Callable[[], Tensor]:
    attend, mask = compiler(_capped_attention), _band_mask(q, window=max(q.shape[2] // 8, 1))
    return lambda: attend(q, k, v, sinks, mask)


BUILDERS = {"forgetting": forgetting, "windowed_softcap": windowed_softcap}
