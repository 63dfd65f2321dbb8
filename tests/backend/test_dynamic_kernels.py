"""Changing sizes and packed sequences, with derived kernels."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import torch_kband
from benchmarks.workloads.attention import scalar_gated
from tests.backend.changing import assert_same, compiles, drawn, marked
from tests.backend.training import smooth
from tests.checks import assert_matches
from tests.families import refuse, sized_space
from torch_kband.backend import sized
from torch_kband.backend.sized_search import checked_sizes, variant
from torch_kband.kernel.sized import SizedKernel


@pytest.fixture
def first_kernels(interpreted, monkeypatch):
    """Each family gets its first derived kernel, without the gate, and no call may pass it by."""
    found, runner = [], sized.FamilyKernel.runner

    def first(request, family, report, note):
        space = sized_space(family)
        only = variant(space, space.starts()[0], "", checked_sizes(space, request.device))
        found.append(sized.FamilyKernel(family, request.device, SizedKernel(space.layouts.fitted, (only,))))
        return found[-1]

    monkeypatch.setattr(sized, "sized_kernel", first)
    monkeypatch.setattr(sized.FamilyKernel, "runner", lambda kernel, _: runner(kernel, refuse))
    return found


def causal(q, k, v, allowed=True):
    position = torch.arange(q.shape[-2], device=q.device)
    hidden = ~((position[:, None] >= position) & allowed)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v


def by_segments(q, k, v, segments):
    return causal(q, k, v, segments[:, None, :, None] == segments[:, None, None, :])


def by_ends(q, k, v, ends):
    segments = torch.searchsorted(ends, torch.arange(q.shape[2], device=q.device), right=True)
    return causal(q, k, v, segments[:, None] == segments)


def with_resets(x, gate, segments):
    goes_on = segments == segments.roll(1, 1)
    return smooth(x, gate * goes_on[..., None])[0]


def segments_of(ends, batch, device="cpu"):
    return torch.searchsorted(torch.tensor(ends), torch.arange(ends[-1]), right=True).repeat(batch, 1).to(device)


def one_by_one(function, ends, dim):
    def each(*tensors):
        parts = ([x.narrow(dim, start, end - start) for x in tensors] for start, end in pairwise([0, *ends]))
        return torch.cat([function(*part) for part in parts], dim)

    return each


PACKINGS = [(2, (5, 6, 20, 37)), (4, (9, 19)), (2, (1, 33, 34, 40, 70))]


@pytest.mark.slow
@pytest.mark.parametrize("function", [by_segments, by_ends])
def test_a_document_mask_keeps_packed_sequences_apart(function, first_kernels):
    compiled = torch.compile(function, backend="kband", dynamic=True, fullgraph=True)
    for batch, ends in PACKINGS:
        packing = segments_of(ends, batch) if function is by_segments else torch.tensor(ends)
        inputs = drawn(*[(batch, 1, ends[-1], 16)] * 3, trains=True)
        assert_same(lambda *x, packing=packing: compiled(*x, packing), one_by_one(causal, ends, 2), inputs)
    assert compiles() == 1 and len(first_kernels) == 2


@pytest.mark.slow
def test_a_reset_gate_keeps_packed_sequences_apart(first_kernels):
    compiled = torch.compile(torch_kband.op(with_resets), backend="kband", dynamic=True, fullgraph=True)
    for batch, ends in PACKINGS:
        inputs, segments = drawn(*[(batch, ends[-1], 8)] * 2, trains=True), segments_of(ends, batch)
        apart = one_by_one(lambda x, gate: smooth(x, gate)[0], ends, 1)
        assert_same(lambda *x, segments=segments: compiled(*x, segments), apart, inputs)
    assert compiles() == 1 and len(first_kernels) == 2


def capped_window(q, k, v):
    position = torch.arange(length := q.shape[2])
    return causal(q, k, v, position[:, None] - position <= min(length // 2 + 8, 32))


def recent_keys(q, k, v):
    count = max(min(k.shape[2] // 2 + 1, 24), 4)
    return (q @ k[:, :, -count:].mT).softmax(-1) @ v[:, :, -count:]


@pytest.mark.slow
@pytest.mark.parametrize("function", [capped_window, recent_keys])
def test_each_side_of_a_min_gets_its_own_kernel(function, first_kernels):
    compiled = torch.compile(function, backend="kband", fullgraph=True)
    for length in (90, 20, 65, 41, 50, 9):
        assert_same(compiled, function, marked(drawn(*[(1, 1, length, 16)] * 3), 2))
    assert compiles() == len(first_kernels) == 2


@pytest.mark.slow
def test_explain_shows_a_marked_length_and_a_later_compile_finds_its_kernel(interpreted, monkeypatch):
    op = torch_kband.op(smooth)
    (region,) = torch_kband.explain(op, *marked(drawn(*[(2, 20, 8)] * 2), 1)).regions
    assert region.status == "replaced" and region.schedule["sizes"] and region.trials
    monkeypatch.setenv("KBAND_SEARCH", "off")
    (region,) = torch_kband.explain(op, *marked(drawn(*[(2, 45, 8)] * 2), 1)).regions
    assert region.status == "replaced" and region.cached


@pytest.mark.slow
def test_a_second_length_takes_the_schedule_of_the_first_without_a_search(interpreted, monkeypatch):
    from torch_kband.backend import searching, sized_search

    def taken(space, gate, budget_seconds, **rest):
        searches.append((space.starts()[0], budget_seconds))
        return search(space, gate, budget_seconds=budget_seconds, **rest)

    def unusual(space, *args, **kwargs):
        starts = [replace(space.starts()[0], warps=2)]
        monkeypatch.setattr(space, "starts", lambda: starts)
        return taken(space, *args, **kwargs)

    searches, search = [], searching.search
    monkeypatch.setattr(searching, "search", unusual)
    monkeypatch.setattr(sized_search, "search", taken)
    compiled = torch.compile(torch_kband.op(smooth), backend="kband")
    for length in (40, 21, 33):
        assert_same(compiled, smooth, drawn(*[(2, length, 8)] * 2))
    (static, budget), (dynamic, no_budget) = searches
    assert static == dynamic and budget > no_budget == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["attention", "op"])
def test_packed_sequences_train_at_changing_sizes_on_a_gpu(kind, on_gpu):
    def looped(q, k, v, segments):
        return mixer(q.transpose(1, 2).flatten(2), (k * v).transpose(1, 2).flatten(2).sigmoid(), segments)

    function, mixer = by_segments if kind == "attention" else looped, torch_kband.op(with_resets)
    compiled = torch.compile(function, backend="kband", dynamic=True, fullgraph=True)
    for batch, ends in [(6, (50, 100)), (2, (7, 64, 128)), (5, (4, 11)), (3, (200, 257))]:
        inputs = [torch.randn(batch, 4, ends[-1], 32, device="cuda", requires_grad=True) for _ in range(3)]
        outputs = [each(*inputs, segments_of(ends, batch, "cuda")) for each in (compiled, function)]
        assert_matches(*([out.detach(), *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs))
    assert compiles() <= 2  # Inductor may add a guard of its own


@pytest.mark.slow
def test_wide_keys_and_values_train_at_every_length(first_kernels):
    compiled = torch.compile(scalar_gated, backend="kband", dynamic=True, fullgraph=True)
    for batch, time in ((2, 70), (3, 33)):
        inputs = [*(torch.randn(batch, 1, time, width) for width in (192, 192, 128)), -torch.rand(batch, 1, time) / 10]
        assert_same(compiled, scalar_gated, [x.requires_grad_() for x in inputs])
    assert (compiles(), len(first_kernels)) == (1, 2)
