"""How busy a kernel keeps the card, estimated from counted work since many users may not read hardware counters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torch_kband.lower.card import ARCHITECTURES, Architecture
from torch_kband.lower.schedule import Work
from torch_kband.region.graph import PRODUCTS, Region

Signature = Mapping[str, float]  # percent of peak throughput, for "sm", "dram" and "l2"

# For one multiprocessor in one cycle.
_POINTWISE_FLOPS = 128
_CACHE_BYTES = 32


@dataclass(frozen=True)
class Peaks:
    """Rates a second."""

    memory_bytes: float
    cache_bytes: float
    product_flops: float
    pointwise_flops: float


def estimate_peaks(device: torch.device) -> Peaks:
    if device.type != "cuda":
        return Peaks(math.inf, math.inf, math.inf, math.inf)
    card = torch.cuda.get_device_properties(device)
    # Clocks are in kHz. Some builds and virtual GPUs report none; typical values stand in.
    cycles = card.multi_processor_count * 1e3 * (getattr(card, "clock_rate", 0) or 1.7e6)
    memory_bytes = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
    return Peaks(
        memory_bytes or cycles * _CACHE_BYTES / 3,
        cycles * _CACHE_BYTES,
        cycles * ARCHITECTURES.get(10 * card.major + card.minor, Architecture).product_flops,
        cycles * _POINTWISE_FLOPS,
    )


def signature(work: Work, milliseconds: float, peaks: Peaks) -> Signature:
    seconds_at_peak = {
        "sm": max(work.product_flops / peaks.product_flops, work.pointwise_flops / peaks.pointwise_flops),
        "dram": work.memory_bytes / peaks.memory_bytes,
        "l2": work.cache_bytes / peaks.cache_bytes,
    }
    return {resource: min(100.0, 1e5 * seconds / milliseconds) for resource, seconds in seconds_at_peak.items()}


def work_as_written(region: Region) -> Work:
    """The region's operations as they stand, fused into one pass over its inputs and outputs."""
    others = (step for step in region.forward.steps if step.name not in PRODUCTS and not step.is_view)
    pointwise = sum(math.prod(step.results[0].shape) for step in others) * (3 if region.gradient else 1)
    return Work(region.stored_bytes, region.stored_bytes, region.product_flops, pointwise)


def memory_floor(region: Region, peaks: Peaks) -> float:
    """Milliseconds to read each input and write each output once."""
    return 1e3 * work_as_written(region).memory_bytes / peaks.memory_bytes
