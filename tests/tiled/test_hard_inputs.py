"""Layers and values on which a tiled kernel could go wrong without a word."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.backend.conftest import ungated  # noqa: F401
from tests.checks import assert_kernels_match, assert_matches, compiled
from tests.gradient_checks import assert_gradients_match, gradient_of
from torch_kband.formula import algebra
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled import planner
from torch_kband.lower.tiled.space import TiledSpace
from torch_kband.region.trace import trace_region


def first(space):
    return space.starts()[:1]


def test_a_later_stage_does_not_read_what_the_last_slab_left(monkeypatch):
    monkeypatch.setattr(planner, "SLAB_BYTES", 4096)  # two slabs of rows, and then two shares of the same rows
    inputs = [torch.randn(512, 17), torch.randn(64, 17) / 4]
    assert_gradients_match(lambda x, w: F.gelu(x @ w.T), inputs, lambda space: [replace(space.starts()[0], splits=2)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, hidden: x.masked_fill(hidden, 0) @ w.T,
        lambda x, w, hidden: (x.masked_fill(hidden, 0) @ w.T + x.masked_fill(hidden, 0) @ w.exp().T).tanh(),
    ],
)
def test_a_mask_hides_nan_in_an_operand(function):
    hidden = torch.arange(32) % 3 == 0
    inputs = [torch.randn(40, 32).masked_fill(hidden, torch.nan), torch.randn(24, 32) / 4, hidden]
    assert_kernels_match(function, inputs, lambda space: [replace(first(space)[0], reordered=x) for x in (False, True)])
    assert_gradients_match(function, inputs, first)


def test_a_mean_loss_without_targets_has_gradients_of_zero():
    inputs = [torch.randn(20, 32), torch.randn(24, 32), torch.full((20,), -100)]
    assert_gradients_match(lambda x, w, targets: F.cross_entropy(x @ w.T, targets), inputs, first)


def test_no_gradient_rests_on_a_recomputed_product_being_equal_to_its_maximum():
    gradient = gradient_of(lambda x, w: (x @ w.T).amax(1), [torch.randn(4, 512), torch.randn(8, 512)])
    with pytest.raises(Unsupported, match="gradient of a maximum"):
        TiledSpace(gradient.region)
    too_long_to_stream = gradient_of(lambda x, w: (x @ w.T).amax(1), [torch.randn(4, 1024), torch.randn(8, 1024)])
    with pytest.raises(Unsupported, match="gradient of a maximum"):
        derive(too_long_to_stream.region)


def test_a_factor_of_neither_side_goes_to_the_side_without_terms():
    def layer(x, w, scale, up, hidden):
        w = (w.unflatten(1, (-1, 8)) * scale[..., None]).flatten(1)
        return (x @ w.T @ up.T).masked_fill(hidden, -2).sum(-1).square()

    inputs = [torch.randn(shape) for shape in ((3, 16, 32), (16, 32), (16, 4), (24, 16))] + [torch.arange(24) % 3 == 0]
    assert_gradients_match(layer, inputs, lambda space: TiledSpace(space.region).starts()[:1])


def test_few_orders_are_tried_for_a_large_formula(monkeypatch):
    def layer(x, w, w2):
        x = F.normalize(x, dim=-1)
        return F.layer_norm(F.silu(x @ w) * (x @ w2), [17])

    tried, cost = [], algebra.cost
    monkeypatch.setattr(algebra, "cost", lambda *exprs: tried.append(exprs) or cost(*exprs))
    TiledSpace(gradient_of(layer, [torch.randn(2, 16), torch.randn(16, 17), torch.randn(16, 17)], [1, 2]).region)
    assert len(tried) < 60


@pytest.mark.parametrize("rows", [(), (1,), (16,)])
def test_weights_that_are_unpacked_in_int8_by_stored_shifts(rows, ungated):  # noqa: F811
    def gptq(x, words, zeros, scales, shifts, groups):
        zeros = ((zeros[..., None] >> shifts).to(torch.int8) & 15).flatten(1) + 1
        values = ((words[:, None] >> shifts[:, None]).to(torch.int8) & 15).flatten(0, 1)
        return x @ (scales[groups.long()] * (values - zeros[groups.long()]))

    words, zeros = (torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for shape in ((8, 24), (2, 3)))
    shifts, groups = torch.arange(0, 32, 4, dtype=torch.int32), torch.randint(2, (64,), dtype=torch.int32)
    inputs = [torch.randn(*rows, 64), words, zeros, torch.rand(2, 24), shifts, groups]
    assert_matches(compiled(gptq)(*inputs), gptq(*inputs))
    [request] = ungated.requests
    assert torch.int8 not in {spec.dtype for spec in request.region.inputs}


@pytest.mark.parametrize("descriptors", [False, True])
def test_a_ragged_last_slab_does_not_write_to_the_next_matrix(descriptors, monkeypatch):
    monkeypatch.setattr(planner, "SLAB_BYTES", 4096)
    inputs = [torch.randn(2, 300, 16), torch.randn(2, 16, 16) / 4, torch.randn(2, 16, 32) / 4]

    def layer(x, w, up):
        return (x @ w @ up).flatten(0, 1).tanh()

    region = trace_region(layer, inputs)
    kernel = TiledSpace(region).build(Schedule("tiled", rows=128, descriptors=descriptors))
    assert_matches(Runner(kernel, region, "cpu")(*inputs), layer(*inputs))


def test_merged_products_keep_the_mask_on_a_computed_operand():
    def function(x, w, other, gain, hidden):
        masked = (x * gain).masked_fill(hidden, 0)
        return masked @ w.T + 2 * (masked @ other.T)

    hidden = torch.arange(32) % 3 == 0
    inputs = [torch.randn(40, 32).masked_fill(hidden, torch.nan), *torch.randn(2, 24, 32), torch.randn(32), hidden]
    assert_kernels_match(function, inputs, lambda space: [replace(first(space)[0], reordered=True)])


def test_a_mask_on_groups_of_terms_is_no_scale():
    def function(x, w, hidden):
        return x.masked_fill(hidden.repeat_interleave(32), 0) @ w.T

    hidden = torch.tensor([False, True, False])
    inputs = [torch.randn(40, 96).masked_fill(hidden.repeat_interleave(32), torch.nan), torch.randn(24, 96), hidden]
    assert_kernels_match(function, inputs, lambda space: [replace(first(space)[0], terms=32, hoist=False)])
