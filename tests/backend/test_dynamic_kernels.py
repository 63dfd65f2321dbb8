"""Changing sizes and packed sequences, with derived kernels."""

import math
from itertools import pairwise

import pytest
import torch

import torch_kband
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
    found, runner = [], sized.SizedKernel.runner

    def first(request, family, report, note):
        space = sized_space(family)
        only = variant(space, space.starts()[0], "", checked_sizes(space, request.device))
        found.append(sized.SizedKernel(family, request.device, SizedKernel(space.layouts.fitted, (only,))))
        return found[-1]

    monkeypatch.setattr(sized, "sized_kernel", first)
    monkeypatch.setattr(sized.SizedKernel, "runner", lambda kernel, _: runner(kernel, refuse))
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


@pytest.mark.slow
def test_explain_shows_a_marked_length_and_a_later_compile_finds_its_kernel(interpreted, monkeypatch):
    op = torch_kband.op(smooth)
    (region,) = torch_kband.explain(op, *marked(drawn(*[(2, 20, 8)] * 2), 1)).regions
    assert region.status == "replaced" and region.schedule["sizes"] and region.trials
    monkeypatch.setenv("KBAND_SEARCH", "off")
    (region,) = torch_kband.explain(op, *marked(drawn(*[(2, 45, 8)] * 2), 1)).regions
    assert region.status == "replaced" and region.cached


@pytest.mark.gpu
def test_attention_and_an_op_train_at_changing_sizes_on_a_gpu(on_gpu):
    op = torch_kband.op(with_resets)

    def layer(q, k, v, segments):
        mixed = by_segments(q, k, v, segments).transpose(1, 2).flatten(2)
        return op(mixed, mixed.sigmoid(), segments)

    compiled = torch.compile(layer, backend="kband", dynamic=True, fullgraph=True)
    for batch, ends in [(3, (50, 100)), (2, (7, 64, 128)), (5, (4, 11)), (3, (200, 257))]:
        inputs = [torch.randn(batch, 4, ends[-1], 32, device="cuda", requires_grad=True) for _ in range(3)]
        outputs = [function(*inputs, segments_of(ends, batch, "cuda")) for function in (compiled, layer)]
        assert_matches(*([out.detach(), *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs))
    assert compiles() <= 2  # Inductor may add a guard of its own
