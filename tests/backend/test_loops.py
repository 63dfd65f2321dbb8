"""Loops in the graph: what is found, what joins the kernel, and that all around it stays right."""

import random
import warnings
from math import cos, prod

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_kband
from benchmarks import workloads
from benchmarks.workloads.irregular import orthogonalize_blocks, sinkhorn_mixing
from benchmarks.workloads.recurrence import gated_linear, gated_unit, selective_scan
from tests.backend.conftest import StandIn
from tests.backend.graphs import assert_same_effects, attend, draw
from tests.checks import assert_matches, compiled
from torch_kband.backend import pipeline
from torch_kband.backend.loops import programs
from torch_kband.backend.loops.stage import LoopStage
from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.resolve import KbandWarning
from torch_kband.formula.errors import Unsupported
from torch_kband.lower import derive as deriving
from torch_kband.measure import client

REPLACED = "replaced"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _advised(monkeypatch):
    monkeypatch.setattr(LoopStage, "advised", True)


@pytest.fixture
def backend(standing_in, monkeypatch):
    """Every loop's core is run eagerly in its kernel's place, unless `refuses` says that it is kept."""
    first_kernel = pipeline.resolve

    def resolve(request, report, note):
        if not request.region.forward.loops:
            return first_kernel(request, report, note)
        standing_in.requests.append(request)
        if standing_in.refuses(request.region):
            raise Kept(Cause.SLOWER, "says the test")
        standing_in.examples.append(request.real_inputs())
        return StandIn(request.region)

    standing_in.refuses = lambda region: False
    monkeypatch.setattr(pipeline, "resolve", resolve)
    return standing_in


def smooth(x, gate, state=None, dim=-2):
    rows = []
    state = torch.zeros_like(x.select(dim, 0)) if state is None else state
    for t in range(x.shape[dim]):
        state = gate.select(dim, t).sigmoid() * state + x.select(dim, t)
        rows.append(state)
    return torch.stack(rows, dim)


def squash(x):
    state, rows = torch.zeros_like(x[..., 0, :]), []
    for row in x.unbind(-2):
        state = torch.tanh(state + row)
        rows.append(state)
    return torch.stack(rows, -2)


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


def state_in_place(q, k, v):
    state, rows = v[:, :, 0], []
    for t in range(q.shape[2]):
        state.mul_(q[:, :, t].sigmoid()).add_(k[:, :, t])
        rows.append(state.clone())
    return torch.stack(rows, 2), state


def buffer_of_the_caller(q, k, v):
    state = q[:, :, 0]
    for t in range(q.shape[2]):
        state = state * 0.5 + k[:, :, t]
        v[:, :, t] = state
    return v.mT


def buffer_seen_before_and_after(q, k, v):
    out = torch.zeros_like(v)
    view, before, state = out[0], out + 1, q[:, :, 0]
    for t in range(q.shape[2]):
        state = state * 0.5 + k[:, :, t]
        out[:, :, t] = state
    return view, before, out, out.sum()


def input_changed_after_its_use(q, k, v):
    gate = k * 2
    k.add_(1)
    out = smooth(q, gate) + k
    q.zero_()
    return out


def factor_changed_in_place(q, k, v):
    gate = k * 2
    gate[:, :, 3] = -5.0
    out = smooth(q, gate)
    out += v
    return out, gate


def buffer_read_between_its_filling_and_the_loop(q, k, v):
    out = torch.zeros_like(v)
    out[:, :, 2] = 1
    doubled, (state, where) = out * 2, (out + q).max(2)
    for t in range(q.shape[2]):
        out[:, :, t] = state = state * k[:, :, t].sigmoid() + doubled[:, :, t]
    return out, doubled, where


def largest_of_an_input_that_is_overwritten(q, k, v):
    q[:, :, 2] = 9
    state, where = q.max(2)
    for t in range(q.shape[2]):
        q[:, :, t] = state = state * k[:, :, t].sigmoid()
    return where


def result_changed_through_a_view_between_loops(q, k, v):
    first = squash(q)
    v.add_(1)
    gate = first * 2
    first[0].zero_()
    return smooth(k, gate)


def rows_used_elsewhere(q, k, v):
    state, rows = v[:, :, 0], []
    for t in range(q.shape[2]):
        row = q[:, :, t]
        state = (state + row).tanh()
        rows.append(state)
    last = state.cumsum(-1)
    return torch.stack(rows, 2), state, state[0], row, last


def last_state_alone(q, k, v):
    state = v[:, :, 0]
    for t in range(q.shape[2]):
        state = (state + q[:, :, t]).tanh()
    return state


def rows_made_before_and_finished_after(q, k, v):
    rows, states = [q[:, :, t] * k[:, :, t] for t in range(q.shape[2])], [v[:, :, 0]]
    for row in rows:
        states.append((states[-1] + row).tanh())
    return torch.stack([state.exp() for state in states[1:]], 2)


def both_directions(q, k, v):
    return smooth(q, k) + squash(q.flip(2)).flip(2)


def random_calls_around(q, k, v):
    return F.dropout(smooth(F.dropout(q, 0.5), k + torch.rand_like(k)), 0.5)


def gradients_off_inside(q, k, v):
    with torch.no_grad():
        out = smooth(q, k)
    return out * 2


def reversed_in_time(q, k, v):
    return smooth(q.flip(2), k.flip(2)).flip(2).transpose(1, 2).contiguous()


def checkpointed(q, k, v):
    return checkpoint(smooth, q * 2, k, use_reentrant=False) + v


@pytest.mark.parametrize(
    "function",
    [state_in_place, buffer_seen_before_and_after]
    + [
        pytest.param(x, marks=slow)
        for x in (
            *(buffer_of_the_caller, input_changed_after_its_use, factor_changed_in_place, rows_used_elsewhere),
            *(last_state_alone, random_calls_around, gradients_off_inside, reversed_in_time, checkpointed),
            *(rows_made_before_and_finished_after, both_directions, result_changed_through_a_view_between_loops),
            *(buffer_read_between_its_filling_and_the_loop, largest_of_an_input_that_is_overwritten),
        )
    ],
)
def test_writes_aliases_and_randomness_around_a_loop_are_eagers(function, backend):
    assert_same_effects(backend, function)
    loops = 2 if function in (both_directions, result_changed_through_a_view_between_loops) else 1
    backend.assert_outcomes(*[REPLACED] * loops)


@slow
def test_a_state_of_the_caller_keeps_its_strides(backend):
    def function(x, state):
        rows = []
        for t in range(x.shape[1]):
            rows.append(state.contiguous())  # a copy, as the state has gaps
            state.mul_(0.5).add_(x[:, t])
        return torch.stack(rows)

    x, states = torch.randn(3, 10, 4), torch.randn(3, 2, 4)
    copy = states.clone()
    assert_matches([backend.compile(function)(x, states[:, 0]), states], [function(x, copy[:, 0]), copy])
    backend.assert_outcomes(REPLACED)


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


@slow
def test_attention_between_loops_is_found_and_gets_real_inputs(backend):
    def function(q, k, v):
        x = F.scaled_dot_product_attention(smooth(q, k), k, v)
        return squash(attend(squash(x), k, v))

    assert_same_effects(backend, function)
    backend.assert_outcomes(*[REPLACED] * 4)
    assert all(backend.examples)


def test_the_gate_gets_what_reaches_the_core(backend):
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(2, 10, 8)
    backend.compile(lambda x: squash(layer(x)))(x)
    assert_matches(backend.examples, [[layer(x)]])
    assert "addmm" not in names(backend.requests[0].region)


@slow
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_casts_once(inside, backend, monkeypatch):
    def function(q, k, v):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
            return marked(q @ k[0, 0, :8], k, v)

    def loop(q, k, v):
        with torch.autocast("cpu", enabled=False):
            exact = k @ v[0, 0, :8]
        state, rows = q[:, :, 0].float(), []
        for t in range(q.shape[2]):
            state = (state[..., None, :] @ v[:, :, :8]).squeeze(-2).float().tanh() + exact[:, :, t] + q[:, :, t]
            rows.append(state)
        return torch.stack(rows, 2)

    inputs = draw()
    for marked in (loop, torch_kband.op(loop)):  # noqa: B007
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            assert_matches(backend.compile(function)(*inputs), function(*inputs))
    backend.assert_outcomes(REPLACED, REPLACED)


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


_AROUND = [
    lambda x, y: x * y,
    lambda x, y: x.add_(y),
    lambda x, y: x.mT.contiguous().mT,
    lambda x, y: x[:],
    lambda x, y: x.bfloat16().float(),
    lambda x, y: x.softmax(-1),
    lambda x, y: F.relu(x, True),
    lambda x, y: x - y.mean(-1, keepdim=True),
    lambda x, y: x.flip(2),
    lambda x, y: F.dropout(x, 0.3),
]


@slow
@pytest.mark.parametrize("seed", range(8))
def test_random_calls_around_random_loops(seed, backend):
    def function(*values):
        values = list(values)
        for call, a, b in plan:
            values.append(call(values[a], values[b]))
        return [values[number] for number in returned]

    rng, loops = random.Random(seed), [smooth, torch_kband.op(smooth), lambda x, y: squash(x)]
    plan = [
        (rng.choice(loops if number in (3, 7) else _AROUND), -rng.choice([1, 1, 2]), rng.randrange(3 + number))
        for number in range(11)
    ]
    returned = [6, 10, 13, rng.randrange(14)]
    assert_same_effects(backend, function)
    backend.assert_outcomes(REPLACED, REPLACED)


@slow
def test_inductor_compiles_what_is_emitted(device, request, monkeypatch):
    def function(x, gate, state):
        out = marked(x.cumsum(-1), gate, state)
        for t in range(x.shape[1]):
            state.mul_(0.5).add_(out[:, t])
        return out.mT

    request.getfixturevalue("backend" if device == "cpu" else "on_gpu")
    monkeypatch.delenv("KBAND_FALLBACK", raising=False)
    marked = torch_kband.op(lambda x, gate, state: smooth(x.cumsum(-1), gate, state).sort(-1).values)
    inputs = [x.to(device) for x in (*draw((2, 40, 8), 2), torch.randn(2, 8))]
    copies = [x.clone() for x in inputs]
    assert_matches([compiled(function)(*inputs), inputs], [function(*copies), copies])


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
