"""The log-partition function of a classifier: the logits are needed only for a reduction."""

import torch
from torch import nn

# Without a GPU the kernels run in Triton's interpreter, which needs small sizes.
rows, width, classes = (8192, 512, 16384) if torch.cuda.is_available() else (48, 32, 80)


class Model(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, classes, bias=False, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(x).float().logsumexp(-1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, width, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [width, classes]
