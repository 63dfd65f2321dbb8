"""Shares of the step's time. Where a figure matters, the clock is replaced, so that no test depends on timing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import workloads
from tests import irregular
from torch_kband.backend import shares, timing
from torch_kband.backend.extraction import region_of
from torch_kband.backend.operations import read_graph
from torch_kband.backend.regions import find_candidates
from torch_kband.backend.shares import Share, Shares
from torch_kband.backend.unlifted import with_unlifted


def read(function, *inputs):
    found = []

    def backend(module, _):
        found.extend(read_graph(module.graph))
        return module.forward

    torch._dynamo.reset()
    with torch.no_grad():
        torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*inputs)
    return found


def shares_of(function, *inputs):
    operations = read(function, *inputs)
    candidates = with_unlifted(operations, find_candidates(operations))
    measured = Shares(operations, candidates)
    return [measured.of(region_of(candidate)) for candidate in candidates]


def test_equal_copies_add_up_and_each_call_is_timed_once(standing_in, monkeypatch):
    def function(x):
        for _ in range(3):
            values, order = layer(x).sort(-1)
            x = values * order
        return layer(x).cummax(-1).values

    def clock(probe):
        timed.append(probe.identity.trace.region.steps[-1].name)
        return {"sort": 4, "mul": 1, "cummax": 3, "addmm": 0.5}[timed[-1]]

    timed, layer = [], nn.Linear(8, 8).requires_grad_(False)
    monkeypatch.setattr(shares, "measure", clock)
    standing_in.compile(function)(torch.randn(5, 8))
    assert timed == []
    assert [request.share() for request in standing_in.requests] == [Share(15 / 20, 1), Share(3 / 20, 3 / 15)]
    assert sorted(timed) == ["addmm", "cummax", "mul", "sort"]


@pytest.mark.parametrize("name", irregular.IRREGULAR)
def test_measuring_leaves_the_inputs_and_the_random_state_alone(name):
    function = irregular.IRREGULAR[name]
    inputs = irregular.draw_inputs(function)
    copies, state = [x.clone() for x in inputs], torch.get_rng_state()
    assert shares_of(function, *inputs) == [Share(pytest.approx(1), 1)]
    assert torch.equal(state, torch.get_rng_state()) and all(map(torch.equal, inputs, copies))


def mixed(x, ids):
    heads = F.embedding(ids, x)[None, None]
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return F.dropout(attended, 0.5).sort(-1).values, x[ids].repeat_interleave(ids * 0 + 1, 0, output_size=len(ids))


def test_only_calls_that_are_safe_on_made_up_inputs_are_run(device):
    operations = read(mixed, *irregular.draw_inputs(mixed, device=device))
    times = {x.node.name: timing.measure(probe) for x in operations if (probe := timing.probe_of(x))}
    assert {name for name, seconds in times.items() if seconds is None} == {"dropout", "repeat_interleave"}
    assert len(times) == 8 and all(seconds > 0 for seconds in times.values() if seconds is not None)


def test_what_cannot_be_run_is_estimated_from_its_size():
    def function(x, weight):
        return F.linear(x.sort(-1).values, weight).cummax(-1).values

    weight = nn.Parameter(torch.empty(2**10, 2**14, device="meta"))
    wide, narrow = shares_of(function, torch.empty(2**20, 2**14, device="meta"), weight)
    assert wide.of_largest == 1 and narrow.of_largest == pytest.approx(1 / 16, rel=0.01)
    assert wide.of_step + narrow.of_step < 0.9


def test_nothing_is_run_past_the_budget(monkeypatch):
    monkeypatch.setattr(shares, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(shares, "measure", lambda probe: pytest.fail("it ran"))
    assert shares_of(irregular.ranks, torch.randn(4, 8)) == [Share(pytest.approx(1), 1)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", workloads.IRREGULAR)
def test_a_workload_is_measured_on_a_gpu(name):
    function = workloads.IRREGULAR[name]
    inputs = workloads.make_inputs(function)
    state = torch.cuda.get_rng_state()
    assert all(timing.measure(probe) for probe in set(map(timing.probe_of, read(function, *inputs))) - {None})
    assert shares_of(function, *inputs) == [Share(pytest.approx(1), 1)]
    assert torch.equal(state, torch.cuda.get_rng_state())
