"""Training on a GPU, where the backward pass has a thread of its own."""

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


@pytest.fixture(params=SHAPES, ids=["scores", "loop"])
def mixer(request, ungated, monkeypatch):
    """With the first derived kernels, which spares a search and a race, and with Inductor."""
    monkeypatch.delenv("KBAND_FALLBACK")
    return request.param


def assert_replaced(regions):
    assert regions
    assert all(x.status == x.backward.status == "replaced" and not x.reason for x in regions), regions


def drawn(mixer):
    return [torch.randn(SHAPES[mixer], device=DEVICE, requires_grad=True) for _ in range(3)]


def results(variant, inputs, autocast=True):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        out = variant(*inputs)
    return [x.detach().clone() for x in (out, *torch.autograd.grad(out.float().square().sum(), inputs))]


def assert_right(found, mixer, inputs):
    for ours, truth in zip(found, results(mixer, inputs, autocast=False), strict=True):
        assert (ours - truth).norm() < 0.02 * truth.norm()


def test_autocast(mixer, ungated):
    inputs = drawn(mixer)
    assert_right(results(compiled(mixer), inputs), mixer, inputs)
    assert_replaced(ungated.regions)


def test_cuda_graphs(mixer, ungated):
    variant, skips = compiled(mixer, mode="reduce-overhead"), counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        inputs = drawn(mixer)
        assert_right(results(variant, inputs), mixer, inputs)
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert_replaced(ungated.regions)


def test_checkpoints_inside_and_outside(mixer, ungated):
    def checkpointed(inner):
        return lambda q, k, v: checkpoint(inner, q, k, v, use_reentrant=False)

    inputs = drawn(mixer)
    for variant in compiled(checkpointed(mixer)), checkpointed(compiled(mixer)):
        assert_right(results(variant, inputs), mixer, inputs)
    assert_replaced(ungated.regions)


def test_results_repeat_also_on_a_side_stream(mixer, ungated):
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
    assert_replaced(ungated.regions)


def test_both_passes_beat_inductors_with_cuda_graphs(on_gpu, monkeypatch):
    """So long that they win on a busy card too."""
    regions, replace_regions = [], entry.replace_regions
    monkeypatch.setattr(entry, "replace_regions", lambda job: regions.extend(replace_regions(job)) or regions)
    inputs = [torch.randn(2, 8, 4096, 64, device=DEVICE, requires_grad=True) for _ in range(3)]
    assert_right(results(compiled(scores, mode="reduce-overhead"), inputs), scores, inputs)
    assert_replaced(regions)
    [region] = regions
    assert region.baseline == region.backward.baseline == "inductor", region
    assert 0 < region.backward.seconds < region.seconds
