"""A small pre-norm transformer with one block for each attention function."""

import inspect
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import ATTENTION

Attention = Callable[..., Tensor]


class Mixer(nn.Module):
    """Projects to what `attention` asks for by its parameters' names, as `make_inputs` does."""

    def __init__(self, attention: Attention, heads: int, dim: int) -> None:
        super().__init__()
        self.attention, self.dim = attention, dim
        names, width = inspect.signature(attention).parameters, heads * dim
        key_width = max(heads // 4, 1) * dim if "sinks" in names else width
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, key_width, bias=False)
        self.value = nn.Linear(width, key_width, bias=False)
        self.forget_gate = nn.Linear(width, heads) if "log_gate" in names else None
        self.input_gate = nn.Linear(width, heads) if "input_gate" in names else None
        self.sinks = nn.Parameter(torch.randn(heads)) if "sinks" in names else None
        # Unnormalised variants grow with the length, and would drown the other blocks in the residual stream.
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        q = self.query(x).view(batch, time, -1, self.dim).transpose(1, 2)
        k = self.key(x).view(batch, time, -1, self.dim).transpose(1, 2)
        v = self.value(x).view(batch, time, -1, self.dim).transpose(1, 2)
        extras = {}
        if self.forget_gate is not None:
            extras["log_gate"] = F.logsigmoid(self.forget_gate(x).float() + 3).transpose(1, 2)
        if self.input_gate is not None:
            extras["input_gate"] = self.input_gate(x).float().transpose(1, 2)
        if self.sinks is not None:
            extras["sinks"] = self.sinks.float()
        mixed = self.attention(q, k, v, **extras)
        return self.output(self.norm(mixed.transpose(1, 2).reshape(batch, time, width)))


class Block(nn.Module):
    def __init__(self, attention: Attention, heads: int, dim: int) -> None:
        super().__init__()
        width = heads * dim
        self.mixer_norm = nn.RMSNorm(width, eps=1e-6)
        self.mixer = Mixer(attention, heads, dim)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Maps [batch, time, heads * dim] to the same shape."""

    def __init__(self, attentions: Iterable[Attention] = ATTENTION.values(), heads: int = 16, dim: int = 64) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(attention, heads, dim) for attention in attentions))
        self.norm = nn.RMSNorm(heads * dim, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(x))
