"""Seeded random layers under random schedules, against float64. `FUZZ_SCALE=30` runs 30 times as many."""

import os
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from tests.backend.conftest import ungated  # noqa: F401
from tests.checks import assert_matches, compiled, truth_of
from tests.gradient_checks import cotangents_for, true_gradients
from tests.tiled.generator import Layer
from tests.tiled.test_layers import HOPPER, random_schedules
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.compiler import compile_kernel
from torch_kband.kernel.runner import Runner
from torch_kband.lower.tiled import planner
from torch_kband.lower.tiled.space import TiledSpace
from torch_kband.region.graph import Gradient
from torch_kband.region.trace import trace_region


def seeds(first, count):
    return range(first, first + count * int(os.environ.get("FUZZ_SCALE", "1")))


def drawn(seed, **options):
    layer = Layer(seed, **options)
    print(layer)
    return layer, trace_region(layer.function, layer.inputs)


def random_kernel(region, seed, **changes):
    with suppress(Unsupported):
        space = TiledSpace(region, HOPPER)
        print(schedule := replace(random_schedules(space, 1, seed)[0], **changes))
        return space.build(schedule)
    pytest.skip("it has no tiled kernel")


@pytest.mark.parametrize("seed", seeds(0, 30))
def test_results(seed, monkeypatch):
    monkeypatch.setattr(planner, "SLAB_BYTES", 4096)
    is_long = seed % 5 == 0
    layer, region = drawn(seed, long=is_long)
    kernel = random_kernel(region, seed, assembly=False, **({"rows": 128, "terms": 128} if is_long else {}))
    results = Runner(kernel, region, "cpu")(*layer.inputs)
    assert_matches(results, truth_of(layer.function, layer.inputs), region.precision)


@pytest.mark.parametrize("seed", seeds(1000, 8))
def test_gradients(seed):
    layer, region = drawn(seed, dtype=torch.float32)
    wanted = tuple(n for n, x in enumerate(layer.inputs) if x.dtype == torch.float32)
    gradient = Gradient(region, wanted, tuple(range(len(region.outputs))))
    kernel, cotangents = random_kernel(gradient.region, seed, assembly=False), cotangents_for(gradient)
    results = Runner(kernel, gradient.region, "cpu")(*layer.inputs, *cotangents)
    assert_matches(results, true_gradients(layer.function, layer.inputs, gradient, cotangents), region.precision)


@pytest.mark.parametrize("seed", seeds(2000, 6))
def test_through_the_backend(seed, ungated):  # noqa: F811
    layer, region = drawn(seed, dtype=torch.float32)
    assert_matches(compiled(layer.function)(*layer.inputs), truth_of(layer.function, layer.inputs), region.precision)


@pytest.mark.parametrize("seed", seeds(3000, 3))
def test_they_compile(seed):
    region = drawn(seed)[1]
    assert compile_kernel(random_kernel(region, seed, descriptors=True), region, GPUTarget("cuda", 90, 32))
