"""Families of plain functions, and their kernels without a search."""

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.reference import in_float64
from tests.checks import assert_matches
from torch_kband.backend.sized_search import checked_sizes, tuned_sizes, variant
from torch_kband.kernel.sized import SizedKernel
from torch_kband.kernel.sized_runner import SizedRunner
from torch_kband.lower.sized.space import SizedSpace
from torch_kband.region.family import Family, FreeSize
from torch_kband.region.graph import Gradient, TensorSpec
from torch_kband.region.resize import resized
from torch_kband.region.rolling import rolled
from torch_kband.region.trace import Untraceable, trace

CPU = torch.device("cpu")
_RECORDED_STEPS = 11


def family_of(function, make, places, traced, loop=False, device=CPU, **limits):
    """`make(*sizes)` gives the inputs. With `loop`, the last size is the length of a Python loop."""

    def specs(sizes):
        with torch.device("meta"):
            return tuple(map(TensorSpec.of, make(*sizes)))

    def region_at(sizes):
        try:
            if loop:
                short = specs((*sizes[:-1], _RECORDED_STEPS))
                region = rolled(function, short, [device] * len(short), gradients=loop == "with gradients")
                return resized(region, {_RECORDED_STEPS: sizes[-1]}, device)
            return trace(function, specs(sizes), [device] * len(specs(sizes))).region
        except (Untraceable, RuntimeError):
            return None

    free = [FreeSize(*place, size) for place, size in zip(places[:-1], traced)]
    return Family([*free, FreeSize(*places[-1], traced[-1], **limits)], region_at)


def all_gradients(region):
    return Gradient(region, tuple(range(len(region.inputs))), tuple(range(len(region.outputs))))


def backward_family(forward):
    return Family(forward.free, lambda sizes: (region := forward.at(sizes)) and all_gradients(region).region)


def sized_space(family, device=CPU):
    return SizedSpace(family, lambda lengths: tuned_sizes(family, device, lengths))


def refuse(*tensors):
    raise AssertionError(f"the fallback was called for {[tuple(x.shape) for x in tensors]}")


def runner_of(space, schedule=None, fallback=refuse, device=CPU):
    only = variant(space, schedule or space.starts()[0], "", checked_sizes(space, device))
    return SizedRunner(SizedKernel(space.layouts.fitted, (only,)), space.family, device, fallback)


def assert_right(runner, function, inputs):
    results = runner(*inputs)
    for ours, truth in zip(results, tree_leaves(in_float64(function, inputs)), strict=True):
        assert_matches(ours, truth, inputs[0].dtype)
