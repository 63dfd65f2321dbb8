"""How much memory a region takes and moves when it runs eagerly."""

import math
import os
import sys

import torch

from torch_kband.region.graph import Loop, Region, TensorSpec
from torch_kband.region.run import last_uses

BLOCK_STEPS = 32  # of a loop, which the gate runs at a time
PEAK_MARGIN = 1.25  # for the copies that single operations make inside
_COTANGENTS_ALIVE = 4  # in a backward pass, of the size of the largest tensor


def peak_bytes(region: Region, widen: torch.dtype | None = None) -> int:
    """The most memory alive at once in `run(region, inputs, widen)`."""
    if region.gradient:
        return autograd_bytes(region.forward, widen)
    sizes = [tensor_bytes(spec, widen) for spec in region.specs]
    owners = region.owners
    births = [0] * len(region.inputs) + [position for position, step in enumerate(region.steps) for _ in step.results]
    deaths = list(births)
    for number, position in last_uses(region).items():
        deaths[owners[number]] = max(deaths[owners[number]], position)
    changes = [0] * (len(region.steps) + 2)
    for number in set(owners):
        changes[births[number]] += sizes[number]
        changes[deaths[number] + 1] -= sizes[number]
    for position, step in enumerate(region.steps):
        if loop := step.loop:
            changes[position] += (working := _working_bytes(loop, widen))
            changes[position + 1] -= working
    alive = peak = 0
    for change in changes:
        alive += change
        peak = max(peak, alive)
    return peak


def autograd_bytes(forward: Region, widen: torch.dtype | None, most_steps: int = sys.maxsize) -> int:
    """At most, for both passes: as if every tensor were saved. A loop is recomputed `most_steps` at a time."""
    made = [tensor_bytes(spec, widen) for step in forward.steps if not step.is_view for spec in step.results]
    inputs = sum(tensor_bytes(spec, widen) for spec in forward.inputs)
    total = 3 * inputs + sum(made) + _COTANGENTS_ALIVE * max((tensor_bytes(x, widen) for x in forward.specs), default=0)
    for loop in forward.loops:
        body = sum(tensor_bytes(x, widen) for step in loop.body.steps if not step.is_view for x in step.results)
        carries = sum(tensor_bytes(spec, widen) for spec in loop.body.inputs[: len(loop.carries)])
        total += min(loop.length, most_steps) * body + loop.length // BLOCK_STEPS * carries
    return total


def tensor_bytes(spec: TensorSpec, widen: torch.dtype | None) -> int:
    return math.prod(spec.shape) * (widen if widen and spec.dtype.is_floating_point else spec.dtype).itemsize


def _working_bytes(loop: Loop, widen: torch.dtype | None) -> int:
    """Beside its operands and results: a step, a copy of the carries, a block of the sequences, the rows unstacked."""
    count, inputs = len(loop.carries), [tensor_bytes(spec, widen) for spec in loop.body.inputs]
    block = min(BLOCK_STEPS, loop.length) * sum(inputs[count : count + len(loop.sequences)])
    rows = sum(tensor_bytes(spec, widen) for spec in loop.step.results[count:])
    return peak_bytes(loop.body, widen) + sum(inputs[:count]) + block + rows


def eager_traffic_bytes(region: Region) -> int:
    """What eager has to read and write, one step at a time. For a gradient, only the forward pass is sure."""
    region = region.forward
    steps = [step for step in region.steps if not step.is_view and not step.loop]
    written = sum(spec.stored_bytes for step in steps for spec in step.results)
    read = sum(region.specs[ref.number].stored_bytes for step in steps for ref in set(step.refs()))
    return written + read + sum(loop.length * eager_traffic_bytes(loop.body) for loop in region.loops)


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # A host out of memory kills processes instead of raising, so stay far from that.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
