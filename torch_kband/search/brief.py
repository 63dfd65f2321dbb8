"""What an LLM's part in a search depends on."""

from dataclasses import dataclass

import torch

from torch_kband.region.graph import Region
from torch_kband.settings import Settings


@dataclass(frozen=True)
class Brief:
    region: Region
    device: torch.device
    settings: Settings
    unlifted: str | None = None  # why the compiler has no kernel for it
    other_lengths: tuple[Region, ...] = ()
    share: float = 1.0  # of the budgets for tokens and money
