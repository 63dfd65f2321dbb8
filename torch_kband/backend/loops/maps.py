"""A loop that carries nothing, such as a list comprehension over the steps, is work on whole sequences."""

from math import prod

import torch

from torch_kband.backend.loops.parts import RegionBuilder
from torch_kband.region.graph import Loop, Ref, Region
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable, trace


def without_maps(program: Region, device: torch.device) -> Region:
    """Only beside a loop that does carry something, whose kernel can then take that work in."""
    if len({bool(loop.carries) for loop in program.loops}) < 2:
        return program
    builder = RegionBuilder(program.inputs)
    refs = {Ref(number): Ref(number) for number in range(len(program.inputs))}
    for step in program.steps:
        whole = _at_once(loop, program, device) if (loop := step.loop) and not loop.carries else None
        results = builder.inline(whole, [refs[ref] for ref in step.refs()]) if whole else builder.add(step, refs)
        refs.update({Ref(number): ref for number, ref in enumerate(results, len(refs))})
    return builder.region((refs[ref] for ref in program.outputs), program.allow_tf32)


def _at_once(loop: Loop, program: Region, device: torch.device) -> Region | None:
    body = loop.body
    largest = max(prod(spec.shape) for spec in (*body.inputs, *body.output_specs))
    if not loop.sequences or any(prod(spec.shape) > largest for spec in body.specs):
        return None  # the loop may be there to save memory

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        dims = (0,) * len(loop.sequences) + (None,) * len(loop.shared)
        with torch.autocast(device.type, enabled=False):
            return [x.contiguous() for x in torch.vmap(lambda *rows: run(body, rows), dims)(*tensors)]

    specs = [program.specs[ref.number] for ref in (*loop.sequences, *loop.shared)]
    try:
        traced = trace(function, specs, [device] * len(specs))
    except Untraceable:
        return None
    # Types are promoted differently where a row without dimensions gains one.
    is_same = traced.faithful and [x.dtype for x in traced.region.output_specs] == [x.dtype for x in body.output_specs]
    return traced.region if is_same and len(traced.region.steps) < 8 * len(body.steps) + 8 else None
