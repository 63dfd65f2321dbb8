"""Gradients of parameters with axes of size 1, which Inductor can return without those axes."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from torch_kband.backend.flat_sums import FlatSums, with_flat_sums


@pytest.mark.parametrize("tracing", ["fake", "symbolic"])
def test_only_sums_that_give_a_vector_are_made_flat(tracing):
    def sums(x):
        vectors = x.sum((0, 1), True), x.sum((-1, 0), True, dtype=torch.float64)
        return *vectors, x.sum(1, True), x.sum((0, 1)), x.sum((0, 1, 3), True), x[0, 0, 0].sum(0, True)

    x = torch.randn(3, 4, 1, 5)
    module = make_fx(sums, tracing_mode=tracing)(x)
    FlatSums()(module.graph)
    module.recompile()
    torch.testing.assert_close(module(x), sums(x))
    found = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList)
    assert sorted(node.meta["val"].ndim for node in found) == [1, 1, 1, 2, 4, 4]


def test_the_users_own_pass_stays():
    options = {"post_grad_custom_post_pass": print}
    assert with_flat_sums(options) == options
    with torch._inductor.config.patch(options):
        assert with_flat_sums({}) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_padded_vector_after_a_norm_gets_its_gradient(on_gpu, dtype):
    def mixed(x, weight):
        return F.layer_norm(x, x.shape[-1:]) * weight

    inputs = [torch.randn(*rows, 2048, device="cuda", dtype=dtype, requires_grad=True) for rows in ((2, 2048), (1, 1))]
    seed = torch.randn_like(inputs[0])
    found = torch.autograd.grad(torch.compile(mixed, backend="kband")(*inputs), inputs, seed)
    for ours, eagers in zip(found, torch.autograd.grad(mixed(*inputs), inputs, seed)):
        assert ours.shape == eagers.shape and (ours - eagers).norm() < 0.01 * eagers.norm()
