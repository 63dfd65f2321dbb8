"""The same region at other lengths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_kband.region.graph import Loop, Region, Step, TensorSpec
from torch_kband.region.run import call_arguments, run, step_operator
from torch_kband.region.time_axes import growth
from torch_kband.region.trace import Untraceable, trace

_SIZE_ARGUMENTS = ("size", "shape", "end", "n", "m")


def resized(region: Region, lengths: Mapping[int, int], device: torch.device) -> Region | None:
    """Every size that is a key of `lengths` becomes its value. None if the graph does not run so.

    A static graph does not say which numbers are lengths, so the caller has to check that the result is the same
    function. In a region with loops, only their length and what grows with it changes.
    """
    if gradient := region.gradient:
        forward = resized(gradient.forward, lengths, device)
        return forward and replace(gradient, forward=forward).region
    if region.loops:
        return _with_other_loops(region, lengths, device)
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


def _with_other_loops(region: Region, lengths: Mapping[int, int], device: torch.device) -> Region | None:
    more, *others = {lengths.get(loop.length, loop.length) - loop.length for loop in region.loops}
    changes = {axis: rate * more for axis, rate in growth(region).items()}
    if others or any(by.denominator > 1 for by in changes.values()):
        return None
    wanted = [
        _with_shape(spec, tuple(size + int(changes.get((number, dim), 0)) for dim, size in enumerate(spec.shape)))
        for number, spec in enumerate(region.specs)
    ]
    if any(new.shape != old.shape and min(new.shape) < 1 for new, old in zip(wanted, region.specs)):
        return None
    specs, steps = wanted[: len(region.inputs)], list[Step]()
    for old in region.steps:
        results = wanted[len(specs) : len(specs) + len(old.results)]
        if old.name.startswith("as_strided"):
            return None
        if loop := old.loop:
            step = _lengthened(loop, more, region, specs)
        else:
            step = _retraced(_with_sizes(old, region, specs, results[0]), specs, device)
        if step is None or [x.shape for x in step.results] != [x.shape for x in results]:
            return None
        steps.append(step)
        specs += step.results
    return replace(region, inputs=tuple(specs[: len(region.inputs)]), steps=tuple(steps))


def _lengthened(loop: Loop, more: int, region: Region, specs: list[TensorSpec]) -> Step | None:
    """None if anything but time has changed: the body stays as it is."""
    fits = all(specs[x.number].shape == region.specs[x.number].shape for x in (*loop.carries, *loop.shared)) and all(
        specs[x.number].shape == (loop.length + more, *region.specs[x.number].shape[1:]) for x in loop.sequences
    )
    return replace(loop, length=loop.length + more).step if fits and loop.length + more > 0 else None


def _with_sizes(step: Step, region: Region, specs: list[TensorSpec], result: TensorSpec) -> Step:
    named, old = dict(step.arguments), step.results[0]
    for name in {"size", "shape"} & named.keys():
        if isinstance(named[name], tuple) and len(named[name]) == len(result.shape):
            named[name] = tuple(-1 if size == -1 else new for size, new in zip(named[name], result.shape))
    if step.name.endswith("empty_strided"):
        named["stride"] = result.strides
    elif step.name == "arange":
        by = named.get("step", 1)
        named["end" if by > 0 else "start"] += abs(by) * (result.shape[0] - old.shape[0])
    elif step.name in ("slice", "select", "slice_scatter", "select_scatter"):
        number = named["self"].number
        before, after = region.specs[number].shape[named["dim"]], specs[number].shape[named["dim"]]
        grows = step.name == "slice" and result.shape[named["dim"]] != old.shape[named["dim"]]
        for name in {"start", "end", "index"} & named.keys():
            # A slice that grows keeps its distance from both ends, and any other position from the nearer one.
            position = named[name]
            if position is not None and 0 <= position < 2**62 and (name == "end" if grows else 2 * position > before):
                named[name] += after - before
            elif position is not None and position < 0 and grows and name == "start":
                named[name] -= after - before
    return replace(step, arguments=tuple(named.items()))


def _retraced(step: Step, specs: list[TensorSpec], device: torch.device) -> Step | None:
    """With the results that it has for operands like these."""
    refs = list(dict.fromkeys(step.refs()))
    operands = [specs[ref.number] for ref in refs]

    def call(*tensors: torch.Tensor) -> Any:
        args, kwargs = call_arguments(step, dict(zip(refs, tensors)).__getitem__, device)
        return step_operator(step)(*args, **kwargs)

    try:
        with torch.autocast(device.type, enabled=False):
            traced = trace(call, operands, [device] * len(operands)).region
    except Untraceable:
        return None
    return replace(step, results=tuple(traced.specs[ref.number] for ref in traced.outputs))


def _with_shape(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """Keeps the order of the dimensions in memory, and gaps between their entries."""
    strides, old_span, new_span = list(spec.strides), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (spec.strides[dim], spec.shape[dim])):
        if spec.strides[dim] and spec.shape[dim] > 1:
            if old_span != new_span:
                strides[dim] = -(-spec.strides[dim] // old_span) * new_span
            old_span, new_span = spec.strides[dim] * spec.shape[dim], strides[dim] * shape[dim]
    return replace(spec, shape=shape, strides=tuple(strides))
