"""What first guesses and estimates need to know of a GPU."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Architecture:
    """What a device does not say of itself, or cannot where it is absent."""

    shared_kib: int  # that one program may take
    cards: tuple[str, ...] = ()
    product_flops: int = 1024  # dense and 16-bit, for one multiprocessor in one cycle


ARCHITECTURES = {
    80: Architecture(163, ("a100", "a30"), 2048),
    86: Architecture(99, ("a10", "a10g", "a40")),
    89: Architecture(99, ("l4", "l40", "l40s")),
    90: Architecture(227, ("h100", "h200", "gh200"), 4096),
    100: Architecture(227, ("b200", "gb200"), 8192),
    103: Architecture(227, ("b300", "gb300"), 8192),
    120: Architecture(99),
}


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
