"""A region that was traced on CPU tensors, as a trace on a GPU has it. Only then do the two share a key."""

from dataclasses import replace

import torch

from torch_kband.region.graph import Region, Step, TensorSpec
from torch_kband.region.trace import tf32_allowed


def as_on_gpu(region: Region) -> Region:
    if gradient := region.gradient:
        return replace(gradient, forward=as_on_gpu(gradient.forward)).region
    return replace(region, steps=tuple(map(_step_on_gpu, region.steps)), allow_tf32=tf32_allowed())


def _step_on_gpu(step: Step) -> Step:
    """What these operators save for their backward passes depends on the device."""
    if loop := step.loop:
        return replace(loop, body=as_on_gpu(loop.body)).step
    if step.name == "log_sigmoid_forward":
        return replace(step, results=(step.results[0], TensorSpec((0,), (1,), step.results[1].dtype)))
    if step.name == "native_layer_norm":
        widened = (replace(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in step.results[1:])
        return replace(step, results=(step.results[0], *widened))
    return step
