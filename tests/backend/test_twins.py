"""`same_as`: kband compiles the twin only if it equals the original."""

import pytest
import torch

from tests.backend.marked import decayed, sequence, watched_fixture  # noqa: F401
from torch_kband import op
from torch_kband.backend.ops.bodies import body_of
from torch_kband.backend.report import Kept


def closed_form(x, rate=0.5):
    steps = torch.arange(x.shape[1], device=x.device)
    return (rate ** (steps[:, None] - steps)).tril() @ x


def through_numpy(x, rate=0.5):
    return torch.from_numpy(closed_form(x, rate).cpu().numpy().copy()).to(x.device)


@pytest.mark.parametrize("original", [closed_form, through_numpy])
def test_an_equal_twin_is_the_body(watched, original, device):
    x = sequence(device=device)
    watched.assert_same(watched.compile(op(original, same_as=decayed)), original, x)
    body = body_of(watched.nodes[0])
    assert len(body.program.loops) == 1
    body.verify([x], {})
    body.verify([torch.zeros_like(x)], {})


@pytest.mark.parametrize("make", [torch.zeros_like, torch.randn_like])
def test_a_twin_that_differs_is_refused_and_the_original_runs(watched, make):
    marked, x = op(through_numpy, same_as=lambda x: decayed(x, 0.51)), make(sequence())
    compiled = watched.compile(marked)
    compiled(x)
    with pytest.raises(Kept, match=r"twin is refused.* RMS error 0\.0"):
        body_of(watched.nodes[0]).verify([x], {})
    watched.assert_same(compiled, through_numpy, sequence())


def test_a_twin_with_another_result_is_refused(watched):
    compiled = watched.compile(op(closed_form, same_as=lambda x: decayed(x).half()))
    with pytest.warns(UserWarning, match=r"float16\[2, 12, 4\], and the original torch.float32"):
        watched.assert_same(compiled, closed_form, sequence(), nodes=0)


def test_a_twin_without_a_loop_is_traced_once_it_is_verified(watched):
    watched.assert_same(watched.compile(op(decayed, same_as=closed_form)), decayed, sequence(), nodes=0)
    assert "tril" in watched.graphs[-1].code
    with pytest.warns(UserWarning, match="RMS error"):
        compiled = watched.compile(op(decayed, same_as=lambda x: closed_form(x, 0.4)))
        watched.assert_same(compiled, decayed, sequence(), nodes=0)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.rate = torch.nn.Parameter(torch.rand(4)), 0.5

    def plain(self, x):
        return decayed(x * self.scale)

    @op(same_as=plain)
    def forward(self, x):
        return through_numpy(x * self.scale, self.rate)


@torch.no_grad()
def test_what_only_the_original_reads_is_guarded_too(watched):
    x = sequence()
    for layer in (Layer(), Layer()):
        watched.assert_same(watched.compile(layer), layer, x)
        body_of(watched.nodes[0]).verify([x, layer.scale], {})
    layer.rate = 0.3
    watched.assert_same(watched.compile(layer), layer, x)
    with pytest.raises(Kept, match="twin is refused"):
        body_of(watched.nodes[0]).verify([x, layer.scale], {})


def test_gradients_are_the_originals(watched):
    x = sequence(requires_grad=True)
    compiled = watched.compile(op(decayed, same_as=lambda x: decayed(x.detach())))
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, decayed)))
    assert len(watched.nodes) == 1


@pytest.mark.parametrize(
    "rarely", [lambda x: x.clamp(max=50), lambda x: x.masked_fill(x.abs() < 1e-4, 0)], ids=["large", "small"]
)
def test_a_twin_that_differs_only_on_other_sizes_is_refused(watched, rarely):
    x = sequence()
    watched.compile(op(lambda x: closed_form(rarely(x)), same_as=decayed))(x)
    with pytest.raises(Kept, match=r"twin is refused.* times as"):
        body_of(watched.nodes[0]).verify([x], {})
