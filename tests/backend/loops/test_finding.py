"""Loops in the graph: what is found, what joins the kernel, and why one is kept."""

import warnings
from math import cos, prod

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kband
from benchmarks import workloads
from benchmarks.workloads.irregular import orthogonalize_blocks, sinkhorn_mixing
from benchmarks.workloads.recurrence import gated_linear, gated_unit, selective_scan
from tests.backend.graphs import attend, draw
from tests.backend.loops.samples import smooth, squash
from tests.checks import assert_matches, compiled
from torch_kband import KbandWarning
from torch_kband.backend import pipeline
from torch_kband.backend.loops import programs
from torch_kband.backend.loops.stage import LoopStage
from torch_kband.backend.report import Cause, Kept
from torch_kband.formula.errors import Unsupported
from torch_kband.lower import derive as deriving
from torch_kband.measure import client

REPLACED = "replaced"
slow = pytest.mark.slow


def names(region):
    return {step.name for step in region.steps}


def inputs_of(function, time=12, dtype=torch.bfloat16):
    return workloads.make_inputs(function, 2, 2, time, 16, dtype, "cpu")


@slow
@pytest.mark.parametrize("name", workloads.RECURRENCE)
def test_a_workload_is_one_core_on_its_own_inputs_whether_marked_or_unrolled(name, backend):
    function = workloads.ALL[name]
    inputs = inputs_of(function, 20)
    for variant in (function, torch_kband.op(function)):
        assert_matches(backend.compile(variant)(*inputs), function(*inputs), torch.bfloat16)
    backend.assert_outcomes(REPLACED, REPLACED)
    region = backend.requests[0].region
    assert backend.keys[0] == backend.keys[1] and region.precision == torch.bfloat16
    assert max(prod(x.shape) for x in (*region.inputs, *region.output_specs)) <= max(x.numel() for x in inputs)
    assert all("recurrence.py" in x.line for x in backend.regions)


@slow
@pytest.mark.parametrize("fallback", ["eager", "inductor"])
def test_a_new_length_is_replaced_too_once_dynamo_makes_it_symbolic(fallback, backend, monkeypatch):
    def function(x, gate):
        state, rows, length = 0, [], x.shape[1]
        for t in range(length):
            state = gate[:, length - 1 - t] * state + x[:, t] * cos(t) / length
            rows.append(state)
        return torch.stack(rows, 1)

    monkeypatch.setenv("KBAND_FALLBACK", fallback)
    fast = backend.compile(function, dynamic=None)
    for length, longer in [(10, 10), (12, 12), (12, 15)]:
        x, gate = torch.randn(2, length, 4), torch.rand(2, longer, 4)
        assert_matches(fast(x, gate), function(x, gate))
    backend.assert_outcomes(REPLACED, REPLACED, "dynamic")


def test_the_gate_gets_what_reaches_the_core(backend):
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(2, 10, 8)
    backend.compile(lambda x: squash(layer(x)))(x)
    assert_matches(backend.examples, [[layer(x)]])
    assert "addmm" not in names(backend.requests[0].region)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 16)

    def forward(self, x):
        return x + gated_unit(*self.project(self.norm(x)).chunk(2, -1))


@slow
def test_equal_layers_are_traced_and_resolved_once(backend, monkeypatch):
    traces, roll = [], programs.roll
    monkeypatch.setattr(programs, "roll", lambda *args, **named: traces.append(args) or roll(*args, **named))
    model, x = nn.Sequential(*(Block() for _ in range(9))).requires_grad_(False), torch.randn(2, 10, 8)
    assert_matches(backend.compile(model)(x), model(x))
    backend.assert_outcomes(*[REPLACED] * 9)
    assert len(backend.requests) == 1 and len(traces) <= 2
    assert 0.5 < backend.requests[0].share().of_step <= 1


@slow
def test_layers_heads_and_short_iterations_are_no_loops_over_time(backend, monkeypatch):
    def function(x):
        states = [x := layer(x).tanh() for layer in layers]
        heads = [x[:, head].exp() * 2 for head in range(12)]
        for _ in range(20):
            x = x.sin() + 1
        return torch.stack(states), torch.stack(heads), x, smooth(x[:, :4], x[:, 4:8]), smooth(x[:, :1], x[:, 1:2])

    monkeypatch.setattr(programs, "roll", None)
    layers, x = [nn.Linear(8, 8).requires_grad_(False) for _ in range(12)], torch.randn(2, 12, 8)
    assert_matches(backend.compile(function)(x), function(x))
    backend.assert_outcomes()


@slow
def test_a_kept_loop_says_why_and_keeps_its_nodes(backend):
    def noisy(x, gate):
        state = x[:, 0]
        for t in range(x.shape[1]):
            state = F.dropout(state, 0.5) + x[:, t]
        return state * 0

    def irregular(x, gate):
        state = x[:, 0]
        for t in range(x.shape[1]):
            state = state.roll(t * t % 7, -1) + x[:, t]
        return state

    def run(function, *inputs):
        def watching(module, arguments):
            before = str(module.graph)
            result = torch_kband.backend.entry.kband(module, arguments)
            assert str(module.graph) == before
            return result

        assert_matches(torch.compile(function, backend=watching, dynamic=False)(*inputs), function(*inputs))

    x, gate = draw((2, 12, 8), 2)
    wide = x.clone()
    torch._dynamo.mark_dynamic(wide, 2)
    backend.refuses = lambda region: True
    run(smooth, x.clone().requires_grad_(), gate)
    run(squash, wide)
    run(noisy, x, gate)
    run(irregular, x, gate)
    run(smooth, x.double(), gate.double())
    run(smooth, x, gate)
    backend.assert_outcomes("says the test", "dynamic", "dropout", "cannot be lifted", "float64", "says the test")


@slow
@pytest.mark.parametrize("time", [10, 40])
@pytest.mark.parametrize("mark", [lambda function: function, torch_kband.op])
@pytest.mark.parametrize("kept", ["tanh", "sigmoid"])
def test_one_loop_is_kept_and_the_other_replaced(kept, mark, time, backend):
    def function(x, gate):
        return squash(smooth(x, gate) * 2) + x

    inputs, backend.refuses = draw((2, time, 8), 2), lambda region: kept in names(region.loops[0].body) | names(region)
    assert_matches(backend.compile(mark(function))(*inputs), function(*inputs))
    assert sorted(region.status for region in backend.regions) == ["kept", REPLACED]


def test_factors_outside_a_marked_function_join_its_kernel(backend):
    def function(x, step, b):
        states = marked(step.float()[..., None] * b[:, :, None], x.float()[..., None] * b[:, :, None], None, 1)
        return (states * b[:, :, None]).sum(-1).to(x.dtype)

    marked, inputs = torch_kband.op(smooth), [x.bfloat16() for x in (*draw((2, 20, 6), 2), torch.randn(2, 20, 4))]
    assert_matches(backend.compile(function)(*inputs), function(*inputs), torch.bfloat16)
    region = backend.requests[0].region
    assert {(prod(x.shape) <= 240, x.dtype) for x in (*region.inputs, *region.output_specs)} == {(True, torch.bfloat16)}


@slow
def test_a_norm_of_the_keys_joins_and_a_norm_of_the_values_and_a_cumsum_do_not(backend):
    def function(q, k, v, gates):
        out = gated_linear(q, F.normalize(k, dim=-1), v, -gates.abs().cumsum(-1))
        return out * out.square().mean(-1, keepdim=True).rsqrt()

    inputs = draw((1, 2, 20, 16), 4)
    assert_matches(backend.compile(torch_kband.op(function))(*inputs), function(*inputs))
    assert {"linalg_vector_norm", "mean", "cumsum"} & names(backend.requests[0].region) == {"linalg_vector_norm"}


@slow
def test_a_smaller_core_stands_in_for_one_that_does_not_derive(backend, monkeypatch):
    def derive(region):
        if "softplus" in names(region):
            raise Unsupported("says the test")
        return real(region)

    real, inputs = deriving.derive, inputs_of(selective_scan, dtype=torch.float32)
    monkeypatch.setattr(deriving, "derive", derive)
    assert_matches(backend.compile(torch_kband.op(selective_scan))(*inputs), selective_scan(*inputs))
    backend.assert_outcomes(REPLACED)
    assert "softplus" not in names(backend.requests[0].region)


def test_a_loop_that_does_not_derive_is_one_region_for_the_llm(ungated):
    def function(x):
        state = x[:, 0]
        for t in range(1, 12):
            state = (state.tanh() / 2 + x[:, t]).sort(-1).values
        return state

    x = torch.randn(2, 12, 8)
    assert_matches(ungated.compile(function)(x), function(x))
    ungated.assert_outcomes("no rule for aten.sort")
    assert len(ungated.requests[0].region.loops) == 1


@slow
def test_the_short_iterations_of_the_irregular_workloads_are_no_loops(standing_in):
    for function in (sinkhorn_mixing, orthogonalize_blocks):
        standing_in.compile(function)(torch.randn(6, 4, 4))
    assert [bool(x.unlifted) and not x.region.loops for x in standing_in.requests] == [True, True]


@torch.library.custom_op("kband_tests::attention_inside", mutates_args=[])
def attention_inside(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return attend(q, k, v), q.cos()


attention_inside.register_fake(lambda q, k, v: (torch.empty_like(v), torch.empty_like(q)))


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_custom_op_is_opened_only_for_a_region_that_is_replaced(is_replaced, ungated, monkeypatch):
    def refuse(*_):
        raise Kept(Cause.SLOWER, "says the test")

    def watching(module, arguments):
        result = torch_kband.backend.entry.kband(module, arguments)
        assert ("kband_tests" in module.code, "aten" in module.code) == (not is_replaced, is_replaced)
        return result

    if not is_replaced:
        monkeypatch.setattr(pipeline, "resolve", refuse)
    inputs, function = draw(), lambda q, k, v: sum(attention_inside(q + 1, k, v))
    assert_matches(torch.compile(function, backend=watching)(*inputs), function(*inputs))
    ungated.assert_outcomes(REPLACED if is_replaced else "says the test")


@slow
def test_a_twin_that_differs_is_reported_and_the_original_runs(backend, monkeypatch):
    monkeypatch.delenv("KBAND_STRICT")
    inputs = draw((2, 20, 8), 2)
    with pytest.warns(KbandWarning, match="twin"):
        actual = backend.compile(torch_kband.op(smooth, same_as=lambda x, gate: smooth(x, gate * 2)))(*inputs)
    assert torch.equal(actual, smooth(*inputs)) and not backend.requests
    backend.assert_outcomes("twin")


@slow
def test_one_message_a_process_points_to_op(backend, monkeypatch):
    monkeypatch.setattr(LoopStage, "advised", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function, time in ((squash, 10), (torch_kband.op(squash), 40), (squash, 41), (squash, 42)):
            backend.compile(function)(torch.randn(time, 4))
            assert sum("torch_kband.op" in str(x.message) for x in caught) == (time > 40)
    backend.assert_outcomes(*[REPLACED] * 4)


@slow
def test_a_warm_start_of_a_loop_starts_no_worker(interpreted, monkeypatch, tmp_path):
    monkeypatch.setenv("KBAND_DUMP_DIR", str(tmp_path / "dump"))
    inputs = inputs_of(gated_unit, 20)
    [cold] = torch_kband.explain(gated_unit, *inputs).regions
    assert (cold.status, cold.cached) == (REPLACED, False)
    assert "for t < 20" in (tmp_path / "dump" / cold.key / "2-formula.txt").read_text()
    assert len((tmp_path / "dump" / cold.key / "1-region.py").read_text().splitlines()) < 60

    monkeypatch.setattr(client.Gate, "__init__", None)
    monkeypatch.setattr(deriving, "derive", None)
    for function in (gated_unit, torch_kband.op(gated_unit)):
        [warm] = torch_kband.explain(function, *inputs).regions
        assert (warm.status, warm.cached, warm.key) == (REPLACED, True, cold.key)
        assert_matches(compiled(function)(*inputs), gated_unit(*inputs), torch.bfloat16)
