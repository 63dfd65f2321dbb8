"""Comparisons that the compiler's tests share. They do not use the gate, so that one cannot hide the other's fault."""

import math
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

import torch_kband
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.run import run
from torch_kband.region.trace import trace_region

# Relative RMS error. Two roundings of a 16-bit format; for float32, a tenth of what TF32 gives.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 2 * 2.0**-11, torch.bfloat16: 2 * 2.0**-8}


def assert_matches(actual, expected, dtype=torch.float32):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for ours, truth in zip(actual, expected):
        assert ours.shape == truth.shape
        finite = truth.isfinite()
        assert torch.equal(ours.isfinite(), finite)
        ours, truth = ours[finite].double(), truth[finite].double()
        if truth.numel():
            assert (ours - truth).norm() <= TOLERANCE[dtype] * truth.norm()
            assert (ours - truth).abs().max() <= 8 * TOLERANCE[dtype] * truth.abs().max()


def truth_of(function, inputs):
    return run(trace_region(function, inputs), inputs, widen=torch.float64)


def kernel_results(function, inputs, schedules=None):
    """The results of kernels derived from the whole function: by default, one for each kind of first guess."""
    region = trace_region(function, inputs)
    space = derive(region)
    kinds = {(start.lowering, start.survey): start for start in reversed(space.starts())}
    is_linear = isinstance(space, PairwiseSpace) and "chunked" not in space.refusals
    split = split_in_time(space, rows=32)[1:] if is_linear else []
    for schedule in schedules(space) if schedules else [*kinds.values(), *split]:
        yield Runner(space.build(schedule), region, inputs[0].device)(*inputs)


def small_tiles(space):
    """Tiles much smaller than the test's length, so that every kind of block occurs."""
    kinds = {(start.lowering, start.survey): start for start in space.starts()}
    return [replace(start, rows=32, columns=16, values=16, warps=4) for start in kinds.values()]


def split_in_time(space, segments=4, rows=16):
    """Segments that catch up by themselves, and segments that join summaries."""
    start = replace(space.starts()[0], rows=rows, segments=segments)
    assert start.lowering == "chunked"
    wide = "scan_by_dot" in space.choices("chunked")
    return [replace(start, hoist=hoist, transposed=hoist, scan_by_dot=hoist and wide) for hoist in (False, True)]


def assert_kernels_match(function, inputs, schedules=None, expected=None):
    expected = truth_of(function, inputs) if expected is None else expected
    results = list(kernel_results(function, inputs, schedules))
    assert results
    for result in results:
        assert_matches(result, expected, trace_region(function, inputs).precision)


def followed_by_nan(tensor):
    """A contiguous copy. Booleans are followed by True."""
    memory = torch.full((tensor.numel() + 4096,), math.nan, device=tensor.device).to(tensor.dtype)
    return memory[: tensor.numel()].view(tensor.shape).copy_(tensor)


def compiled(function, **kwargs):
    return torch.compile(function, backend="kband", dynamic=False, **kwargs)


def statuses(function, *inputs):
    return [
        (region.status, region.lowering or region.reason) for region in torch_kband.explain(function, *inputs).regions
    ]
