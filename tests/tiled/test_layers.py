"""Tiled kernels, derived from whole functions, against float64."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks import workloads
from tests import layers
from tests.checks import assert_matches, truth_of
from tests.gradient_checks import assert_gradients_match
from torch_kband.kernel.runner import Runner
from torch_kband.lower.card import Card
from torch_kband.lower.tiled.space import TiledSpace
from torch_kband.region.trace import trace_region

HOPPER = Card(multiprocessors=3, shared_bytes=227 << 10, has_descriptors=True, has_fp8=True)
WORKLOADS = workloads.DENSE | workloads.QUANTIZED


def random_schedules(space, count, seed):
    rng, choices = random.Random(seed), dict(space.choices("tiled"))
    choices |= {"rows": (16, 32), "columns": (16, 32, 64), "terms": (16, 32), "span": (1, 2), "warps": (4,)}
    choices["stages"] = (2, 3)
    return [replace(space.starts()[0], **{x: rng.choice(own) for x, own in choices.items()}) for _ in range(count)]


def assert_tiled_kernels_match(function, inputs, count=2):
    region = trace_region(function, inputs)
    space, truth = TiledSpace(region, HOPPER), truth_of(function, inputs)
    for schedule in (space.starts()[0], *random_schedules(space, count, function.__name__)):
        results = Runner(space.build(schedule), region, inputs[0].device)(*inputs)
        try:
            assert_matches(results, truth, region.precision)
        except AssertionError as error:
            raise AssertionError(str(schedule)) from error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", layers.ALL)
def test_layers(name, dtype, device):
    inputs = layers.inputs_for(layers.ALL[name], dtype=dtype, device=device)
    assert_tiled_kernels_match(layers.ALL[name], inputs, 2 if dtype == torch.bfloat16 else 0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name, device):
    inputs = workloads.make_inputs(WORKLOADS[name], batch=1, heads=1, time=24, dim=16, device=device)
    assert_tiled_kernels_match(WORKLOADS[name], inputs, 1)


@pytest.mark.parametrize("name", layers.ALL)
def test_gradients(name, device):
    inputs = layers.inputs_for(layers.ALL[name], device=device)
    wanted = [n for n, x in enumerate(inputs) if x.dtype == torch.float32]
    assert_gradients_match(layers.ALL[name], inputs, lambda space: space.starts()[:1], wanted)
