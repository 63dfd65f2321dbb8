"""Training on a GPU, where the backward pass has a thread of its own. The tests share two regions and one cache."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from tests.checks import compiled
from torch_kband import op
from torch_kband.backend import entry

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def scores(q, k, v):
    weights = (q @ k.transpose(2, 3) / 8).tanh() * 4
    later = torch.ones_like(weights[0, 0], dtype=torch.bool).triu(1)
    return weights.masked_fill(later, -torch.inf).softmax(-1) @ v


@op
def loop(q, k, v):
    state, rows = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for q_t, k_t, v_t in zip(q.unbind(2), k.unbind(2), v.unbind(2)):
        state = 0.9 * state + k_t[..., None] * v_t[..., None, :]
        rows.append(torch.einsum("bhk,bhkv->bhv", q_t, state))
    return torch.stack(rows, 2)


SHAPES = {scores: (2, 8, 2048, 64), loop: (2, 4, 256, 32)}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(params=SHAPES, ids=["scores", "loop"])
def mixer(request, on_gpu, cache, monkeypatch):
    """Afterwards, both passes of every region must have been replaced."""
    graphs, replace_regions = [], entry.replace_regions
    monkeypatch.setenv("KBAND_CACHE_DIR", str(cache))
    monkeypatch.setattr(entry, "replace_regions", lambda job: graphs.append(replace_regions(job)) or graphs[-1])
    yield request.param
    outcomes = {(x.reason or x.status, x.backward and (x.backward.reason or x.backward.status)) for [x] in graphs}
    assert outcomes == {("replaced", "replaced")}


def drawn(mixer):
    return [torch.randn(SHAPES[mixer], device=DEVICE, requires_grad=True) for _ in range(3)]


def results(variant, inputs, autocast=True):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        out = variant(*inputs)
    return [x.detach().clone() for x in (out, *torch.autograd.grad(out.float().square().sum(), inputs))]


def assert_right(found, mixer, inputs):
    for ours, truth in zip(found, results(mixer, inputs, autocast=False), strict=True):
        assert (ours - truth).norm() < 0.02 * truth.norm()


def test_autocast(mixer):
    inputs = drawn(mixer)
    assert_right(results(compiled(mixer), inputs), mixer, inputs)


def test_cuda_graphs(mixer):
    variant, skips = compiled(mixer, mode="reduce-overhead"), counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        inputs = drawn(mixer)
        assert_right(results(variant, inputs), mixer, inputs)
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_checkpoints_inside_and_outside(mixer):
    def checkpointed(inner):
        return lambda q, k, v: checkpoint(inner, q, k, v, use_reentrant=False)

    inputs = drawn(mixer)
    for variant in compiled(checkpointed(mixer)), checkpointed(compiled(mixer)):
        assert_right(results(variant, inputs), mixer, inputs)


def test_results_repeat_also_on_a_side_stream(mixer):
    inputs, variant, stream = drawn(mixer), compiled(mixer), torch.cuda.Stream()
    torch.use_deterministic_algorithms(True, warn_only=True)  # which also fills new memory with NaN
    try:
        first = results(variant, inputs)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            second = results(variant, inputs)
        torch.cuda.synchronize()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_right(first, mixer, inputs)
