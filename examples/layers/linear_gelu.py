"""A linear layer with a bias, then GELU."""

import torch
from torch import nn

# Without a GPU the kernels run in Triton's interpreter, which needs small sizes.
rows, width, hidden = (8192, 1024, 4096) if torch.cuda.is_available() else (48, 32, 80)


class Model(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(self.up(x))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, width, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [width, hidden]
