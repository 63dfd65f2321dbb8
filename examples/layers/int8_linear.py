"""A linear layer for a few tokens, with 8-bit weights and a scale for each output."""

import torch
from torch import nn

# Without a GPU the kernels run in Triton's interpreter, which needs small sizes.
rows, width, hidden = (16, 4096, 8192) if torch.cuda.is_available() else (16, 32, 80)


class Model(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-128, 128, (hidden, width), dtype=torch.int8))
        self.scales = nn.Buffer((0.001 + 0.001 * torch.rand(hidden)).bfloat16())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight.to(x.dtype)) * self.scales


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, width, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [width, hidden]
