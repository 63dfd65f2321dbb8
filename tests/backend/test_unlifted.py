"""Regions that the compiler cannot lift. Where one is replaced here, a call that runs it eagerly stands in."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_kband
from benchmarks import workloads
from benchmarks.workloads.irregular import route_top_experts, sinkhorn_mixing
from tests import irregular
from tests.backend.graphs import assert_same_effects, attend, draw
from tests.backend.table import REPLACED, Cases
from tests.checks import assert_matches
from torch_kband.backend import unlifted
from torch_kband.backend.extraction import extract
from torch_kband.backend.operations import read_graph
from torch_kband.backend.regions import find_candidates

CASES = Cases()
case = CASES.case


def small(function):
    if function.__name__ in irregular.IRREGULAR:
        return irregular.draw_inputs(function)
    return workloads.make_inputs(function, 2, 2, 6, 8, torch.float32, "cpu")


def cuts_and_rest(function, *inputs):
    """The regions, and the names of the calls outside them that are no views."""
    cuts, rest = [], []

    def backend(module, _):
        operations = read_graph(module.graph)
        cuts.extend(extract(x, operations) for x in unlifted.with_unlifted(operations, find_candidates(operations)))
        inside = {member for cut in cuts for member in cut.members}
        calls = (x for x in operations if x.spec and x.node.op.startswith("call") and not x.base)
        rest.extend(x.node.name.rstrip("_0123456789") for x in calls if x not in inside)
        return module.forward

    torch._dynamo.reset()
    with torch.no_grad():
        torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*inputs)
    return cuts, rest


@pytest.mark.parametrize("name", workloads.IRREGULAR)
def test_a_workload_at_full_size_is_one_whole_region(name):
    function = workloads.IRREGULAR[name]
    cuts, rest = cuts_and_rest(function, *workloads.make_inputs(function, device="meta"))
    assert (len(cuts), rest) == (1, [])


@pytest.mark.parametrize("name", workloads.IRREGULAR | irregular.IRREGULAR)
def test_a_function_is_one_whole_region_with_eagers_values(name, standing_in):
    function = (workloads.IRREGULAR | irregular.IRREGULAR)[name]
    inputs = small(function)
    assert cuts_and_rest(function, *inputs)[1] == []
    torch.testing.assert_close(standing_in.compile(function)(*inputs), function(*inputs))
    standing_in.assert_outcomes(REPLACED)
    assert standing_in.requests[0].unlifted


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.function, self.name = workloads.IRREGULAR[name], name
        self.norm, self.before, self.beside = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.after = nn.Linear(8 if name == "route_top_experts" else 64, 64)

    def forward(self, x):
        hidden = self.before(self.norm(x))
        if self.name == "gathered_attention":
            neighbours = (torch.arange(len(x))[:, None] + torch.arange(5)) % len(x)
            return x + self.after(self.function(self.beside(hidden), x, neighbours))
        result = self.function(hidden if self.name == "route_top_experts" else hidden.view(-1, 8, 8))
        return x + self.after(tree_leaves(result)[0].flatten(1))


@pytest.mark.parametrize("name", workloads.IRREGULAR)
@pytest.mark.slow
def test_equal_layers_hold_one_whole_region_each_and_resolve_it_once(name, standing_in):
    model, x = nn.Sequential(*(Layer(name) for _ in range(3))).requires_grad_(False), torch.randn(12, 64)
    cuts, rest = cuts_and_rest(model, x)
    assert len(cuts) == 3 and len(rest) == (15 if name == "gathered_attention" else 12), rest
    assert_matches(standing_in.compile(model)(x), model(x))
    standing_in.assert_outcomes(*[REPLACED] * 3)
    assert len(standing_in.requests) == 1


def test_the_next_layers_norm_is_left_to_it():
    def function(x, weights):
        for weight in weights:
            x = x + sinkhorn_mixing((F.layer_norm(x, (64,)) @ weight).view(-1, 8, 8)).flatten(1)
        return x

    cuts, _ = cuts_and_rest(function, torch.randn(12, 64), [nn.Parameter(torch.randn(64, 64)) for _ in range(3)])
    assert len(cuts) == 3 and len({cut.region.key for cut in cuts}) == 1


def test_a_router_keeps_its_normalisation_though_only_a_later_layer_needs_it():
    def function(logits, experts):
        weights, chosen = route_top_experts(logits)
        return F.linear(chosen.float(), experts) * weights

    (cut,), rest = cuts_and_rest(function, torch.randn(6, 16), nn.Parameter(torch.randn(8, 8)))
    assert rest == ["linear", "mul"] and "div" in [step.name for step in cut.region.steps]


def test_a_call_with_several_results_runs_once():
    (cut,), _ = cuts_and_rest(route_top_experts, torch.randn(6, 16))
    assert [step.name for step in cut.region.steps] == ["_softmax", "topk", "sum", "div"]
    assert [spec.dtype for spec in cut.region.output_specs] == [torch.int64, torch.float32]


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), layer, nn.Linear(32, 50), nn.LogSoftmax(-1))


def convolutional():
    block = [nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2), nn.BatchNorm2d(4).eval()]
    return nn.Sequential(nn.Embedding(50, 16), nn.Unflatten(1, (4, 6)), *block, nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_ordinary_models_have_no_region(make):
    assert cuts_and_rest(make(), torch.randint(50, (2, 24)))[0] == []


@case(REPLACED)
def top_keys(q, k, v):
    scores = q @ k.mT
    return scores.masked_fill(scores < scores.topk(4).values[..., -1:], -torch.inf).softmax(-1) @ v


@case(REPLACED)
def weights_returned(q, k, v):
    p = (q @ k.mT).softmax(-1)
    return p @ v, p


@case(REPLACED)
def single_query(q, k, v):
    return (q[:, :, :1] @ k.mT).softmax(-1) @ v


@case(REPLACED, REPLACED, REPLACED)
def between_two_attentions(q, k, v):
    ordered = attend(q, k, v).sort(-1).values.cumsum(-1)
    return attend(ordered, k, v)


@case(REPLACED, REPLACED)
def noise_between(q, k, v):
    ordered = q.sort(-1).values
    return (ordered + F.dropout(ordered, 0.5)).topk(2).values


@case(REPLACED)
def views_of_a_result_inside_and_outside(q, k, v):
    ordered = q.sort(-1).values
    top, (left, right) = ordered[..., -2:], ordered.mT.chunk(2, -1)
    return top, ordered, left, (top - right.amax()).cummax(-1).values, left.cummin(-1).values


@case(REPLACED)
def result_changed_afterwards(q, k, v):
    values, indices = q.topk(3)
    values[..., 0] = 0
    return values * 2, indices


@case(REPLACED, REPLACED)
def result_changed_between_its_uses(q, k, v):
    ordered = q.sort(-1).values
    first = ordered.cummax(-2).values
    ordered[..., 0] = 9
    return first, ordered.cummin(-1).values


@case("in place")
def input_changed_meanwhile(q, k, v):
    ordered = q.sort(-1).values
    q.mul_(2)
    return (ordered + q).topk(2).values


@case(REPLACED)
def input_scattered_into(q, k, v):
    return k.scatter_(-1, q.topk(2).indices, 0.0)


@case(REPLACED)
def only_constants_and_one_input(q, k, v):
    return (q * torch.arange(8.0).sort(descending=True).values).median(-1).values


@case()
def only_constants(q, k, v):
    return torch.arange(8.0).sort(descending=True).values


@case()
def in_float64(q, k, v):
    return q.double().sort(-1).values.float()


@case(REPLACED)
def checkpointed(q, k, v):
    return checkpoint(sinkhorn_mixing, q, use_reentrant=False) + 1


@case("inside cond", "inside cond")
def branches(q, k, v):
    return torch.cond(q.sum() > 0, lambda x: x.sort(-1)[0] * 2, lambda x: x.cummax(-1)[0] * 2, (q,))


@pytest.mark.parametrize("name", CASES)
def test_graph_does_what_eager_does(name, standing_in):
    function, outcomes = CASES[name]
    assert_same_effects(standing_in, function)
    standing_in.assert_outcomes(*outcomes)


@pytest.mark.slow
def test_inductor_takes_the_edited_graph(standing_in):
    assert_same_effects(standing_in, views_of_a_result_inside_and_outside, options={"fallback": "inductor"})
    standing_in.assert_outcomes(REPLACED)


def test_an_attention_keeps_its_reason(standing_in):
    standing_in.compile(top_keys)(*draw())
    (request,) = standing_in.requests
    assert "aten.topk" in request.unlifted and "scores.topk(4)" in request.unlifted
    assert [step.name for step in request.region.steps].count("bmm") == 2


def test_autocast_is_part_of_the_region(standing_in):
    inputs = irregular.draw_inputs(irregular.matrix_exponential)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (
            f(*inputs) for f in (standing_in.compile(irregular.matrix_exponential), irregular.matrix_exponential)
        )
    standing_in.assert_outcomes(REPLACED)
    assert torch.equal(actual, expected) and standing_in.requests[0].region.precision == torch.bfloat16


def test_it_has_gradients_and_dynamic_shapes_keep_it(standing_in):
    x = torch.randn(6, 4, 4, requires_grad=True)
    gradients = [
        torch.autograd.grad(f(x).square().sum(), x) for f in (standing_in.compile(sinkhorn_mixing), sinkhorn_mixing)
    ]
    assert_matches(*gradients)
    logits = torch.randn(7, 16)
    assert_matches(standing_in.compile(route_top_experts, dynamic=True)(logits), route_top_experts(logits))
    standing_in.assert_outcomes(REPLACED, "dynamic")


def test_a_loop_with_a_layer_in_each_step_is_one_kept_region(standing_in, monkeypatch):
    def function(x):
        for _ in range(12):
            x = layer(x).sort(-1).values
        return x

    monkeypatch.setattr(unlifted, "MAX_COPIES", 10)
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(3, 8)
    assert_matches(standing_in.compile(function)(x), function(x))
    standing_in.assert_outcomes("repeats it 12 times")


@pytest.mark.parametrize(("time", "reason"), [(12, "8 slices"), (90, "300 operations")])
def test_a_loop_that_is_not_recognised_is_one_kept_region(time, reason, standing_in, monkeypatch):
    def function(x):
        state = x[:, 0]
        for t in range(1, time):
            state = (state.tanh() / 2 + x[:, t]).sort(-1).values
        return state

    monkeypatch.setattr("torch_kband.backend.loops.sites.find_repeats", lambda graph: [])
    x = torch.randn(2, time, 8)
    assert_matches(standing_in.compile(function)(x), function(x))
    standing_in.assert_outcomes(reason)


def test_without_a_model_it_is_kept_in_silence(interpreted, monkeypatch):
    monkeypatch.delenv("KBAND_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (region,) = torch_kband.explain(route_top_experts, torch.randn(6, 16)).regions
    assert region.status == "kept" and "aten.topk" in region.reason and "topk(8" in region.line
    assert not [warning for warning in caught if "kband" in str(warning.message)]


@pytest.mark.parametrize(
    "first", [lambda x: x.view(torch.int32) >> 8, lambda x: F.binary_cross_entropy(x, x, reduction="none")]
)
def test_what_the_gate_cannot_judge_stays_outside(first):
    (cut,), _ = cuts_and_rest(lambda x: first(x).sort().values, torch.rand(24, 16))
    assert {"view", "binary_cross_entropy"}.isdisjoint(step.name for step in cut.region.steps)
