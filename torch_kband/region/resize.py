"""The same region at other lengths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_kband.region.graph import Region, TensorSpec
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable, trace

_SIZE_ARGUMENTS = ("size", "shape", "end", "n", "m")


def resized(region: Region, lengths: Mapping[int, int], device: torch.device) -> Region | None:
    """Every size that is a key of `lengths` becomes its value. None if the graph does not run so.

    A static graph does not say which numbers are lengths, so the caller has to check that the result is the same
    function.
    """
    merged = {  # reshapes that fold a length into the batch
        size: size // old * new
        for spec in region.specs
        for size in spec.shape
        for old, new in lengths.items()
        if size % old == 0
    }
    shifted = {old + by: new + by for old, new in lengths.items() for by in (-1, 1) if old + by > 1}  # as `diff` has
    attempts = (_resized(region, {**more, **lengths}, device) for more in ({}, merged, shifted, merged | shifted))
    return next(filter(None, attempts), None)


def _resized(region: Region, lengths: Mapping[int, int], device: torch.device) -> Region | None:
    def change(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(change, value))
        return lengths.get(value, value) if type(value) is int else value

    steps = tuple(
        replace(step, arguments=tuple((k, change(v) if k in _SIZE_ARGUMENTS else v) for k, v in step.arguments))
        for step in region.steps
    )
    inputs = [_with_shape(spec, change(spec.shape)) for spec in region.inputs]
    try:
        with torch.autocast(device.type, enabled=False):
            traced = trace(lambda *tensors: run(replace(region, steps=steps), tensors), inputs, [device] * len(inputs))
    except Untraceable:
        return None
    return traced.region if traced.faithful else None


def _with_shape(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """Keeps the order of the dimensions in memory, and gaps between their entries."""
    strides, old_span, new_span = list(spec.strides), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (spec.strides[dim], spec.shape[dim])):
        if spec.strides[dim] and spec.shape[dim] > 1:
            if old_span != new_span:
                strides[dim] = -(-spec.strides[dim] // old_span) * new_span
            old_span, new_span = spec.strides[dim] * spec.shape[dim], strides[dim] * shape[dim]
    return replace(spec, shape=shape, strides=tuple(strides))
