"""Tiled kernels, derived from whole functions, against float64."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks import workloads
from tests import layers
from tests.checks import assert_kernels_match, assert_matches, truth_of
from tests.gradient_checks import assert_gradients_match
from torch_kband.kernel.binding import bind
from torch_kband.kernel.runner import Runner
from torch_kband.lower.card import Card
from torch_kband.lower.tiled import planner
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
        schedule = replace(schedule, assembly=schedule.assembly and inputs[0].is_cuda)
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


@pytest.mark.parametrize("name", ["highway", "one_token", "int4_with_zero_points", "eight_nibbles_a_word"])
@pytest.mark.parametrize("changes", [{"splits": 2}, {"warp_splits": True, "splits": 1}], ids=["programs", "warps"])
def test_long_products_are_shared_out(name, changes, device):
    function = layers.ALL[name]
    inputs = layers.inputs_for(function, rows=5, width=512, columns=40, dtype=torch.bfloat16, device=device)

    def shared(space):
        plain = replace(space.starts()[0], rows=32, columns=32, terms=32, warps=4, splits=1, warp_splits=False)
        assert space.build(replace(plain, **changes)) != space.build(plain)
        return [replace(plain, **changes)]

    assert_kernels_match(function, inputs, shared)


@pytest.mark.parametrize("descriptors", [False, True])
def test_the_backward_pass_of_a_loss_holds_a_slab_of_logits_at_a_time(descriptors, device, monkeypatch):
    monkeypatch.setattr(planner, "SLAB_BYTES", 256 * 600 * 4)
    function = layers.mean_loss_with_ignored_targets
    inputs = layers.inputs_for(function, rows=600, width=32, columns=530, device=device)

    def in_slabs(space):
        schedule = replace(space.starts()[0], rows=128, columns=128, descriptors=descriptors)
        buffers = bind(space.build(schedule), space.region).buffers
        assert 256 * 530 * 4 <= max(buffer.bytes for buffer in buffers) <= 256 * 608 * 4
        return [schedule]

    assert_gradients_match(function, inputs, in_slabs)


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan, 1e30])
@pytest.mark.parametrize("reduce", [torch.logsumexp, torch.amax, torch.amin, torch.sum])
def test_values_that_are_not_finite_reach_the_rows_that_they_reach_in_eager(special, reduce, device):
    def function(x, w, other):
        return reduce((x @ w.T).relu() + other, -1)

    inputs = layers.inputs_for(function, device=device)
    inputs[2][0] = inputs[2][1, :32] = inputs[2][2, 32:] = inputs[2][3, 70] = special
    region = trace_region(function, inputs)
    space = TiledSpace(region)
    for span in 1, 2:
        [ours] = Runner(space.build(replace(space.starts()[0], columns=16, span=span)), region, device)(*inputs)
        torch.testing.assert_close(ours, function(*inputs), equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["both_int8", "int4_in_halves", "ternary"])
def test_bytes_that_assembly_unpacks(name):
    def by_assembly(space):
        schedule = replace(space.starts()[0], assembly=True, hoist=False, rows=64, columns=64, terms=64)
        assert "inline_asm" in space.build(schedule).source
        return [schedule]

    inputs = layers.inputs_for(layers.ALL[name], width=256, dtype=torch.bfloat16, device="cuda")
    assert_kernels_match(layers.ALL[name], inputs, by_assembly)
