"""Finding the regions around cumsum and its like in Dynamo's graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kband
from benchmarks import workloads
from tests import irregular
from tests.backend.graphs import assert_same_effects, attend
from tests.checks import assert_matches, compiled, statuses
from tests.loop_checks import slow_except
from tests.running_formulas import RUNNING, draw_inputs, random_running, read_of_outer_products
from torch_kband.backend.operations import read_graph
from torch_kband.backend.pipeline import MIN_ELEMENTS
from torch_kband.backend.regions import find_candidates
from torch_kband.backend.running import with_running
from torch_kband.backend.unlifted import with_unlifted


def found(function, *inputs, interpret=True):
    """The candidates without running regions, those with them, and the calls with data that stay outside."""
    seen = []

    def backend(module, _):
        operations = read_graph(module.graph)
        before = with_unlifted(operations, find_candidates(operations))
        after = with_running(operations, before, MIN_ELEMENTS, interpret)
        inside = {member for candidate in after for member in candidate.members}
        calls = (x for x in operations if x.spec and x.node.op.startswith("call") and not (x.base or x.needs_no_data))
        seen.extend([before, after, [x.node.name.rstrip("_0123456789") for x in calls if x not in inside]])
        return module.forward

    torch._dynamo.reset()
    with torch.no_grad():
        torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*inputs)
    return seen


@pytest.mark.parametrize("name", slow_except(RUNNING, "log_space_unit_with_a_start", "standardised"))
def test_a_formula_is_one_whole_region_with_eagers_values(name, ungated):
    inputs = draw_inputs(RUNNING[name], 9)
    assert_matches(ungated.compile(RUNNING[name])(*inputs), RUNNING[name](*inputs))
    ungated.assert_outcomes("replaced")
    assert found(RUNNING[name], *inputs)[2] == []


@pytest.mark.slow
@pytest.mark.parametrize("function", [read_of_outer_products, *map(random_running, range(20, 26))])
def test_other_formulas_are_replaced(function, ungated):
    inputs = draw_inputs(function, 9, width=4)
    if function is not read_of_outer_products:  # Dynamo cannot follow the generator's random numbers
        function = torch.fx.symbolic_trace(function)
    assert_matches(ungated.compile(function)(*inputs), function(*inputs))
    assert {region.status for region in ungated.regions} == {"replaced"}


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.ATTENTION | workloads.IRREGULAR | irregular.IRREGULAR)
def test_other_regions_stay_as_they_are(name):
    if name in irregular.IRREGULAR:
        function, inputs = irregular.IRREGULAR[name], irregular.draw_inputs(irregular.IRREGULAR[name])
    else:
        function = (workloads.ATTENTION | workloads.IRREGULAR)[name]
        inputs = workloads.make_inputs(function, 2, 2, 20, 8, torch.float32, "cpu")
    before, after, _ = found(function, *inputs)
    assert after == before


@pytest.mark.parametrize(
    ("function", "interpret"),
    [
        (lambda x: ((x > 0).long().cumsum(-1) - 1).masked_fill(x <= 0, 1), True),
        (lambda x: x.cumsum(-1), True),
        (lambda x: x.cumsum(-1) + x.softmax(-1), True),
        (lambda x: torch.ones_like(x).cumsum(-1) * x, True),
        (lambda x: (x.cumsum(-1) * 3).sin(), False),
    ],
)
def test_a_small_running_sum_is_passed_over(function, interpret):
    assert found(function, torch.randn(2, 50), interpret=interpret)[1] == []


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.into, self.out = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.out(F.rms_norm(RUNNING["log_space_unit"](*self.into(self.norm(x)).chunk(2, -1)), (4,)))


@pytest.mark.slow
def test_equal_layers_share_one_kernel(ungated):
    model, x = nn.Sequential(Layer(), Layer(), Layer()), torch.randn(2, 9, 4)
    with torch.no_grad():
        assert_matches(ungated.compile(model)(x), model(x))
    ungated.assert_outcomes(*["replaced"] * 3)
    assert len(ungated.keys) == 1
    trained = torch_kband.explain(model, x).regions
    assert [region.backward.status for region in trained] == ["replaced"] * 3
    assert len(set(ungated.keys)) == 2


def two_axes(q, k, v):
    return ((q * k).cumsum(2).tanh().cumsum(3) * v).exp()


def both_ways(q, k, v):
    return (q * k).cumsum(2) + (q * v).flip(2).cumsum(2).flip(2)


def divided_by_the_last(q, k, v):
    total = q.exp().cumsum(2)
    return total / total[:, :, -1:]


def used_before_a_later_input(q, k, v):
    total = (q * k).cumsum(2)
    early = total.sum(-1, keepdim=True)
    return total * (early + v).sum(-1, keepdim=True), total[:, :, 1:], total.mT * 2


def changed_in_place(q, k, v):
    total = (q * 2).cumsum_(2).mul_(k)
    q.add_(1)
    return total + q


def changed_between_its_uses(q, k, v):
    total = q.sigmoid().cumprod(2)
    first = total * k
    total[:, :, 0] = 3
    return first, total * v


def positions_used_too(q, k, v):
    values, positions = q.cummax(2)
    return (values * k).cumsum(2), positions


def around_an_attention(q, k, v):
    return (attend(q, k, v) * v).cumsum(2) * q


@pytest.mark.parametrize(
    "function",
    slow_except(
        [
            *(two_axes, both_ways, divided_by_the_last, used_before_a_later_input, changed_in_place),
            *(changed_between_its_uses, positions_used_too, around_an_attention),
        ],
        divided_by_the_last,
    ),
)
def test_what_is_only_in_part_a_recurrence_keeps_all_its_effects(function, ungated):
    assert_same_effects(ungated, function)
    assert {x.status for x in ungated.regions} == {"kept" if function is positions_used_too else "replaced"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log_space_unit_with_a_start", "product_form", "standardised"])
def test_a_kernel_passes_the_gate(name, interpreted, monkeypatch, tmp_path):
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "0")
    monkeypatch.setenv("KBAND_DUMP_DIR", str(tmp_path / "dump"))
    inputs = draw_inputs(RUNNING[name], 12, batch=1)
    assert statuses(RUNNING[name], *inputs) == [("replaced", "scanned")]
    assert_matches(compiled(RUNNING[name])(*inputs), RUNNING[name](*inputs))
    assert "for t < " in next((tmp_path / "dump").glob("*/2-formula.txt")).read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_unit_passes_the_gate_on_the_gpu(dtype, on_gpu):
    function = RUNNING["log_space_unit_with_a_start"]
    inputs = draw_inputs(function, 4096, dtype, "cuda", batch=4, width=256)
    [region] = torch_kband.explain(function, *inputs).regions
    assert region.status == "replaced" or "slower" in region.reason
