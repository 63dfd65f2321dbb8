"""A layer of gated linear attention, in KernelBench's convention: `kband precompile examples/gated_layer.py`."""

import torch
from torch import nn

batch_size = 2
seq_len = 4096
heads = 16
head_dim = 64


class Model(nn.Module):
    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, width = heads, heads * head_dim
        self.qkv = nn.Linear(width, 3 * width, bias=False, dtype=torch.bfloat16)
        self.gate = nn.Linear(width, heads, dtype=torch.bfloat16)
        self.out = nn.Linear(width, width, bias=False, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        total = (-nn.functional.softplus(self.gate(x).float() - 4)).mT.cumsum(-1)
        decay = (total[..., :, None] - total[..., None, :]).tril().exp().tril()
        mixed = (q @ k.mT * decay.to(q.dtype)) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch_size, seq_len, heads * head_dim, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [heads, head_dim]
