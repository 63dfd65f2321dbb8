"""What first guesses need to know of a GPU."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # that one program may take
    has_descriptors: bool
    has_fp8: bool


def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    card: Any = torch.cuda.get_device_properties(device)
    version = (card.major, card.minor)
    return Card(card.multi_processor_count, card.shared_memory_per_block_optin, version >= (9, 0), version >= (8, 9))
