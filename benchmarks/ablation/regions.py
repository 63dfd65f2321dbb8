"""The regions behind the tables: some to develop the search on, and six that only report on it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import attention


def _distance(q: Tensor) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions[:, None] - positions[None, :]


def bidirectional_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).float().softmax(-1).to(v.dtype) @ v


def sloped_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    distance = _distance(q)
    scores = (q @ k.mT).float() / math.sqrt(q.shape[-1]) - 0.01 * distance
    return scores.masked_fill((distance < 0) | (distance >= 256), -math.inf).softmax(-1).to(v.dtype) @ v


def squared_relu(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / q.shape[-1]).relu().square().tril() @ v


def capped_cross(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (20 * torch.tanh((q[:, :, :512] @ k.mT).float() / 160)).softmax(-1).to(v.dtype) @ v


def faded_linear(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT * torch.exp(-0.02 * _distance(q).clamp(min=0)).tril().to(q.dtype)) @ v


def gated_average(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor) -> Tensor:
    total = log_gate.cumsum(-1)
    decay = (total[..., :, None] - total[..., None, :]).tril().exp().tril()
    weights = F.softplus(q) @ F.softplus(k).mT * decay.to(q.dtype)
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-3)


# Each with its batch, heads, length and head size.
Entry = tuple[Callable[..., Tensor], tuple[int, int, int, int]]
DEVELOPMENT: dict[str, Entry] = {
    "forgetting": (attention.forgetting, (2, 16, 2048, 128)),
    "sigmoid": (attention.sigmoid, (4, 16, 4096, 32)),
    "retention": (attention.retention, (1, 16, 8192, 128)),
    "matrix_lstm": (attention.matrix_lstm, (4, 16, 4096, 64)),
}
HELD_OUT: dict[str, Entry] = {
    "bidirectional_softmax": (bidirectional_softmax, (4, 16, 2048, 128)),
    "sloped_window": (sloped_window, (2, 12, 8192, 64)),
    "squared_relu": (squared_relu, (8, 16, 2048, 32)),
    "capped_cross": (capped_cross, (4, 8, 8192, 64)),
    "faded_linear": (faded_linear, (8, 16, 2048, 128)),
    "gated_average": (gated_average, (1, 8, 16384, 64)),
}
