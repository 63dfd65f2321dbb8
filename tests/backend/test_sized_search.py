"""A family's kernel through the real gate and the cache."""

import math

import pytest
import torch

from tests.families import assert_right, backward_family, family_of, refuse
from tests.lower.test_sized import BATCH_AND_TIME, causal, decayed, distances, gated, qkv
from torch_kband.backend.report import Kept, RegionReport
from torch_kband.backend.resolve import Request
from torch_kband.backend.sized import sized_kernel
from torch_kband.backend.sized_search import tuned_sizes
from torch_kband.measure.client import workers_started
from torch_kband.search.priors import Priors
from torch_kband.settings import Settings


def resolved(family, inputs, tmp_path, **settings):
    report, settings = RegionReport("line"), Settings(cache_dir=tmp_path, budget_seconds=0.0, **settings)
    request = Request(family.at(family.traced), inputs[0].device, "line", lambda: inputs, settings, {}, refuse)
    return sized_kernel(request, family, report, refuse), report


@pytest.mark.slow
def test_a_search_at_one_length_serves_a_later_start_at_another(device, tmp_path):
    def inputs(*sizes):
        *others, log_gate = gated(*sizes)
        # At a GPU's lengths, the float32 cumsum of stronger gates would itself lose more than the tolerance.
        return [x.to(device) for x in (*others, log_gate / (64 if device == "cuda" else 1))]

    first, later = (
        family_of(decayed, gated, BATCH_AND_TIME, x, device=torch.device(device)) for x in [(2, 2), (3, 50)]
    )
    with pytest.raises(Kept, match="KBAND_SEARCH is off"):
        resolved(first, inputs(2, 2), tmp_path, search=False)
    searched, report = resolved(first, inputs(2, 2), tmp_path)
    assert not report.cached and report.error < 1e-5 and report.schedule["sizes"]["raced_at"]["in0.shape[1]"] > 64
    workers = workers_started()
    cached, report = resolved(later, inputs(3, 50), tmp_path, search=False)
    assert report.cached and cached.digest == searched.digest and workers_started() == workers
    runner = cached.runner(refuse)
    for sizes in [(1, 1), (5, 63), (1, 192), *([(3, 1000), (1, 9001)] if device == "cuda" else [])]:
        assert_right(runner, decayed, inputs(*sizes))


@pytest.mark.slow
def test_a_backward_kernel_passes_the_gate_at_all_its_sizes(device, tmp_path, monkeypatch):
    priors = []
    monkeypatch.setattr(
        "torch_kband.backend.sized_search.Priors", lambda path: priors.append(path.stem) or Priors(path)
    )
    forward = family_of(causal, qkv, BATCH_AND_TIME, (2, 5), device=torch.device(device))
    family = backward_family(forward)
    kernel, _ = resolved(family, [x.to(device) for x in qkv(2, 5)], tmp_path)
    inputs = [x.to(device).requires_grad_() for x in qkv(3, 70)]
    cotangent = torch.randn(3, 70, 16, device=device)
    expected = torch.autograd.grad(causal(*inputs), inputs, cotangent)
    torch.testing.assert_close(kernel.runner(refuse)(*inputs, cotangent), list(expected), atol=1e-4, rtol=1e-4)
    assert [name.endswith("-backward") for name in priors] == [True]


@pytest.mark.slow
def test_a_rule_that_holds_for_large_sizes_only_fails_the_gate(tmp_path):
    def capped_window(q, k, v):
        near = distances(q, k).abs() <= min(q.shape[1] // 4, 500)
        return (q @ k.mT).masked_fill(~near, -math.inf).softmax(-1) @ v

    with pytest.raises(Kept, match="failed the gate"):
        resolved(family_of(capped_window, lambda time: qkv(1, time), [(0, 1)], (9,)), qkv(1, 9), tmp_path)


def test_the_key_follows_the_function_and_not_the_traced_call():
    def key(cap, traced):
        def scaled(q, k, v):
            return causal(q, k, v) / min(q.shape[1], cap)

        return family_of(scaled, qkv, BATCH_AND_TIME, traced).key

    assert key(10_000, (2, 2)) == key(10_000, (7, 4096)) != key(20_000, (2, 2))


@pytest.mark.parametrize(
    ("traced", "tuned"),
    [((4, 2), (4, 2048)), ((4, 3000), (4, 3072)), ((1, 10**5), (1, 8192)), ((4096, 2), (256, 2048))],
)
def test_a_tiny_or_huge_first_call_does_not_set_the_tuned_sizes(traced, tuned):
    assert tuned_sizes(family_of(causal, qkv, BATCH_AND_TIME, traced), torch.device("cuda"), [1]) == tuned
