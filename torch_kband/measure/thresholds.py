"""Steps at which one rounding can change a result wholly, as when a neuron spikes."""

from collections.abc import Callable
from typing import Any

import torch

from torch_kband.lift.lifter import JUMPING
from torch_kband.region.graph import Ref, Region, Step

MARGIN = 64 * 2.0**-24  # of the values' size: how far the roundings of many steps in float32 may have moved one
_STEEPEST = 16  # a result that moves this many times as far as its operand has jumped


def has_threshold(region: Region, step: Step) -> bool:
    operand = dict(step.arguments).get("self")
    return step.name in JUMPING and isinstance(operand, Ref) and region.specs[operand.number].dtype.is_floating_point


def tipped(operator: Callable[..., torch.Tensor], values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The operator's result, but from the other side of a threshold for values that are very near to it."""
    sizes = values.abs().nan_to_num(0, 0, 0)
    # A difference that is tested against zero is small itself, so the others tell the size of what was rounded.
    margin = MARGIN * sizes.maximum(sizes.clamp(max=1).mean())
    margin = margin * (values.bfloat16() != values)  # round numbers, such as counts, are exact in a kernel too
    result = plain = operator(values, *args, **kwargs)
    for moved in (values - margin, values + margin):
        other = operator(moved, *args, **kwargs)
        jumped = (other - plain).abs() > _STEEPEST * margin if plain.is_floating_point() else other != plain
        result = torch.where(jumped, other, result)
    return result
