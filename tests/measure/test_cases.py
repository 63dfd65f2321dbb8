"""Draws and bounds, without a worker: a rounded copy of the truth stands for a kernel."""

import pytest
import torch
import torch.nn.functional as F

from tests.measure import chunked
from torch_kband.kernel.runner import Runner
from torch_kband.measure.arena import Arena, StrayWrite
from torch_kband.measure.cases import Cases
from torch_kband.measure.draws import Draw, Drawer
from torch_kband.measure.footprint import peak_bytes
from torch_kband.measure.protocol import Task
from torch_kband.measure.roles import Kind, find_roles
from torch_kband.measure.tolerance import Fault
from torch_kband.region.trace import trace_region

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cases(fn, *real):
    return {case.name: case for case in Cases(Task(trace_region(fn, real), CPU, real), None).every()}


def attend(q, k, v, bias):
    return ((q @ k.mT).float() / 4 + bias).softmax(-1).to(v.dtype) @ v


def causal_bias(length):
    return torch.full((length, length), -torch.inf).triu(1)


@pytest.mark.parametrize(
    ("fn", "second", "kind"),
    [
        (lambda x, y: x @ x.mT * y.cumsum(-1).exp(), torch.zeros(8, 8), Kind.LOG_GATE),
        (lambda x, y: x @ x.mT * y.cumprod(-1), torch.ones(8, 8), Kind.GATE),
        (lambda x, y: x @ x.mT * F.logsigmoid(y).cumsum(-1).exp(), torch.zeros(8, 8), Kind.GATE_LOGIT),
        (lambda x, y: (x @ x.mT + y).softmax(-1), torch.zeros(8, 8), Kind.BIAS),
        (lambda x, y: (x @ x.mT).masked_fill(y == 0, 0), torch.ones(8, 8), Kind.MASK),
        (lambda x, y: x @ x.mT * y, torch.ones(8, 8).tril(), Kind.MASK),
        (lambda x, y: x @ x.mT * (y[:, None] == y), torch.zeros(8, dtype=torch.long), Kind.INTEGER),
        (lambda x, y: (y[:, None, None] * torch.arange(8)).exp() * x, -torch.arange(1.0, 3), Kind.LOG_GATE),
        (lambda x, y: x @ y.exp().mT, torch.zeros(8, 8), Kind.DATA),
        (lambda x, y: x @ x.mT * (y[:, None] + y).exp(), torch.linspace(-1, 1, 8), Kind.DATA),
        (lambda x, y: x[y], torch.zeros(3, dtype=torch.long), Kind.INDEX),
        (lambda x, y: (x[:, :, None] * y[:, None]).cumsum(0), torch.zeros(8, 8), Kind.DATA),
    ],
)
def test_roles_come_from_the_graph(fn, second, kind):
    real = [torch.randn(8, 8), second]
    assert [role.kind for role in find_roles(trace_region(fn, real), real)] == [Kind.DATA, kind]


def test_fresh_inputs_keep_unit_rows_layouts_and_index_ranges():
    keys = F.normalize(torch.randn(9, 1, 4), dim=-1).expand(9, 3, 4)
    real = [keys, torch.randn(4, 9).T, torch.zeros(50, dtype=torch.long)]
    fresh = Drawer(trace_region(lambda a, b, at: (a * b[:, None])[at], real), real, CPU).draw(Draw.FRESH)
    assert [x.stride() for x in fresh] == [x.stride() for x in real]
    assert not torch.equal(fresh[0], keys)
    torch.testing.assert_close(fresh[0].norm(dim=-1), torch.ones(9, 3))
    assert 0 <= fresh[2].min() < fresh[2].max() < 9


def test_a_kernel_that_assumes_the_mask_fails():
    real = [*torch.randn(3, 2, 64, 16).bfloat16(), causal_bias(64)]
    case = cases(attend, *real)["other masks"]
    assert case.inputs[3].unique().tolist() == [-torch.inf, 0]
    with pytest.raises(Fault):
        case.check([attend(*case.inputs[:3], real[3])])


def test_large_first_rows_pass_and_do_not_hide_the_last():
    real = [*torch.randn(3, 2, 1024, 16).bfloat16(), causal_bias(1024)]
    [case, _] = Cases(Task(trace_region(attend, real), CPU, real), None).quick()
    result = attend(*case.inputs)
    assert case.check([result]) < 0.006
    result[0, -1] = result[0, -2]
    with pytest.raises(Fault, match=r"at \[0, 1023"):
        case.check([result])


def test_a_row_masked_whole_must_not_be_finite():
    real = [*torch.randn(3, 2, 32, 16), causal_bias(32)]
    real[3][5] = -torch.inf
    case, result = cases(attend, *real)["the real inputs"], attend(*real)
    assert case.check([result]) < 1e-6
    with pytest.raises(Fault):
        case.check([result.nan_to_num(0)])


def test_either_value_passes_where_the_formula_destroys_its_result():
    real = chunked.inputs(64, torch.float32)
    real[3][0, 50] = -1e30
    case = cases(chunked.formula, *real)["the real inputs"]
    eager = chunked.formula(*real)
    exact = chunked.formula(*(x.double() for x in real[:3]), real[3].double().clamp(min=-1e3)).float()
    assert (eager - exact).abs().max() > 1
    assert max(case.check([eager]), case.check([exact])) < 1e-5
    with pytest.raises(Fault):
        case.check([(eager + exact) / 2])


def test_draws_that_overflow_are_dropped():
    def factorised(x, log_gate):
        return x * (-log_gate.cumsum(-1)).exp()

    names = cases(factorised, torch.randn(4, 200), -torch.rand(4, 200) / 100)
    assert "weak decay" in names
    assert "strong decay" not in names


def test_fill_values_do_not_set_the_scale():
    def scores(q, k):
        return (q @ k.T).masked_fill(torch.ones(32, 32, dtype=torch.bool).triu(1), -1e9)

    case = cases(scores, *torch.randn(2, 32, 16))["fresh inputs"]
    result = scores(*case.inputs)
    assert case.check([result]) < 1e-6
    with pytest.raises(Fault):
        case.check([result + 0.01])


def test_integer_results_must_be_equal():
    case = cases(lambda x: x.gt(0).sum(-1), torch.randn(8, 8))["fresh inputs"]
    assert case.check([case.inputs[0].gt(0).sum(-1)]) == 0
    with pytest.raises(Fault, match="differs"):
        case.check([case.inputs[0].gt(0.5).sum(-1)])


def test_peak_memory_counts_live_tensors_and_not_views():
    region = trace_region(lambda x: x.T.exp().T.sin().cos(), [torch.zeros(10, 10)])
    assert peak_bytes(region, torch.float64) == 2 * 100 * 8


@pytest.mark.parametrize("which", ["inputs", "outputs"])
def test_guards_show_a_write_just_past_a_tensor(which):
    real = chunked.inputs(8)
    arena = Arena(Runner(chunked.kernel(), trace_region(chunked.formula, real), CPU), real)
    arena.check_bounds()
    tensor = getattr(arena, which)[0]
    beyond = tensor.as_strided((), (), tensor.storage_offset() + tensor.numel())
    assert beyond.isnan()
    beyond.zero_()
    with pytest.raises(StrayWrite):
        arena.check_bounds()


@pytest.mark.parametrize("has_room", [True, False])
def test_cases_are_prepared_only_as_far_as_they_are_kept(has_room, monkeypatch):
    real = [*torch.randn(3, 2, 24, 16), causal_bias(24)]
    if not has_room:
        monkeypatch.setattr("torch_kband.measure.cases._KEPT_SHARE", 0.0)
    all_cases, built, build = Cases(Task(trace_region(attend, real), CPU, real), None), [], Cases._build
    all_cases.quick()
    monkeypatch.setattr(Cases, "_build", lambda self, *draw: built.append(draw) or build(self, *draw))
    all_cases.prepare()
    early = len(built)
    count = len(list(all_cases.every())) - len(all_cases.quick())
    assert count > 1
    assert (early, len(built)) == ((count, count) if has_room else (1, count + 1))
