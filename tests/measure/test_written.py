"""The gate on kernels that nobody derived: hard draws, tied indices, and limits."""

import pytest
import torch

from tests.formulas import FORMULAS, draw_inputs
from tests.measure.irregular_kernels import workload
from torch_kband.kernel.runner import Runner
from torch_kband.kernel.template import parse_template
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.measure.cases import Cases
from torch_kband.measure.client import Gate, GateError
from torch_kband.measure.draws import Draw, Drawer
from torch_kband.measure.protocol import Baseline, Task
from torch_kband.measure.tolerance import Fault
from torch_kband.region.run import run
from torch_kband.region.trace import trace_region

CPU = torch.device("cpu")

# A change to the right kernel, the fault, and whether only the hard draws show it.
WRONG = {
    "route_top_experts": [
        ("best - peak", "best", "out0", True),
        ("peak = tl.max(logits, 1)[:, None]", "peak = tl.maximum(tl.max(logits, 1), 0.0)[:, None]", "low mean", True),
        ("peak = tl.max(logits, 1)", "peak = (tl.max(logits, 1) + 0 * tl.sum(logits, 1))", "minus infinity", True),
        ("slot == k, index,", "slot == k, tl.where(k == 7, index ^ 1, index),", "does not tie", False),
        ("tl.store(experts + row * 8 + slot, chosen)", "pass", "never written", False),
    ],
    "sinkhorn_mixing": [("range(20)", "range(19)", "as large", True)],
    "gathered_attention": [
        ("scores - tl.max(scores, 1)[:, None]", "scores", "as large", True),
        ("tl.where(index < 0, index + 50, index)", "tl.maximum(index, 0)", "negative indices", True),
        ("index[:, :, None]", "(index[:, :, None] % 49)", "out0", False),
    ],
    "orthogonalize_blocks": [
        ("range(6)", "range(5)", "out0", False),
        ("tl.sum(x * x)", "tl.sum(x * x) + 1e-4", "as small", True),
        ("tl.sum(x * x)", "tl.sum(x * x).to(tl.float16).to(tl.float32)", "as large", True),
    ],
}


def task_of(function, inputs):
    return Task(trace_region(function, inputs), inputs[0].device, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_right_kernels_pass_and_shortcuts_fail(name, device):
    function, inputs, text = workload(name, device)
    task = task_of(function, inputs)
    with Gate(task, workers=4, baseline_seconds=0) as gate:
        right = parse_template(text, task.region).kernel()
        trial = gate.check(right)
        assert (trial.fault, gate.verdict(right, written=True).fault) == (None, None)
        assert trial.error < 0.01
        assert (trial.milliseconds is None) == (device == "cpu")
        for old, new, reason, only_hard in WRONG[name]:
            assert old in text
            wrong = parse_template(text.replace(old, new), task.region).kernel()
            assert reason in (gate.check(wrong).fault or "it passed"), new
            assert reason in gate.verdict(wrong, written=True).fault
            assert (gate.verdict(wrong).fault is None) == only_hard, new


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", sorted({*list(FORMULAS)[::5], "emptied_rows_zeroed", "packed_documents"}))
def test_derived_kernels_pass_the_hard_draws(name, dtype):
    function, _ = FORMULAS[name]
    task = task_of(function, draw_inputs(function, batch=1, time=40, dtype=dtype))
    space = PairwiseSpace(task.region)
    runner, cases = Runner(space.build(space.starts()[0]), task.region, CPU), list(Cases(task, None).hard())
    assert len(cases) >= 2
    for case in cases:
        try:
            case.check(runner(*case.inputs))
        except Fault as fault:
            pytest.fail(f"on {case.name}: {fault}")


@pytest.mark.parametrize("real", [None, [torch.zeros(64, 4, 4)]])
def test_logits_under_an_exp_are_drawn_wide_although_they_look_like_a_gate(real):
    function, inputs, _ = workload("sinkhorn_mixing", CPU)
    [logits] = Drawer(trace_region(function, inputs), real, CPU).draw(Draw.LARGE)
    assert logits.min() < -8 and logits.max() > 8


@pytest.mark.parametrize(
    ("function", "wraps"),
    [(lambda x, i: x[i].sum(1), True), (lambda x, i: x.gather(0, i), False), (lambda x, i: x[i % 5].sum(1), True)],
)
def test_indices_are_drawn_negative_only_where_eager_takes_them(function, wraps):
    task = task_of(function, [torch.randn(9, 4), torch.randint(0, 9, (20, 4))])
    assert any(case.inputs[1].min() < 0 for case in Cases(task, None).hard()) == wraps


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_a_window_is_not_taken_for_a_decay_that_the_scores_set(order):
    def composite(*inputs, window=None):
        q, k, v = (inputs[n] for n in order)
        distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
        gate = (q @ k.T / 8).sigmoid() * (distance >= 0) * (distance < (window or len(q)))
        left = (1 - gate).flip(1).cumprod(1).flip(1)
        return gate * torch.nn.functional.pad(left[:, 1:], (0, 1), value=1) @ v

    cases = Cases(task_of(composite, list(torch.randn(3, 200, 64))), None)
    for case in cases.every():
        case.check([composite(*case.inputs, window=128)])
    [opposed, *_] = [
        case for case in cases.hard() if (case.inputs[order[0]].mean() * case.inputs[order[1]].mean()) < -0.5
    ]
    opposed.check([composite(*opposed.inputs)])
    with pytest.raises(Fault):
        opposed.check([composite(*opposed.inputs, window=128)])


def real_case(function, x):
    return next(case for case in Cases(task_of(function, [x]), None).every() if case.name == Draw.REAL.value)


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (lambda x: x.topk(3).indices, [[3, 1, 0], [1, 3, 4]], [[1, 1, 0], [1, 0, 3], [1, 3, 2], [1, 3, -1], [1, 3, 5]]),
        (lambda x: x.softmax(-1).topk(3).indices.int(), [[3, 1, 4]], [[3, 3, 4], [3, 1, 2]]),
        (lambda x: x.T.topk(3, dim=0).indices.T[:, 1:], [[1, 4], [3, 0]], [[0, 4]]),
        (lambda x: x.argsort(), [[2, 4, 0, 3, 1]], [[2, 4, 4, 3, 1]]),
        (lambda x: x.sort(stable=True).indices, [[2, 0, 4, 1, 3]], [[2, 4, 0, 1, 3]]),
        (lambda x: x.argmax(1, keepdim=True), [[1], [3]], [[0]]),
        (lambda x: (-x).min(1).indices, [1, 3], [4]),
        (lambda x: x.argmax(), [1, 8], [9]),
    ],
)
def test_any_tied_index_is_right_and_no_other(function, right, wrong):
    x = torch.tensor([[1.0, 3, 0.9375, 3, 1]] * 2, dtype=torch.bfloat16)
    case, shape = real_case(function, x), function(x).shape
    assert [case.check([torch.tensor(row).expand(shape)]) for row in right] == [0] * len(right)
    for row in wrong:
        with pytest.raises(Fault):
            case.check([torch.tensor(row).expand(shape)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_eager_and_exact_choices_pass_every_case(dtype, axis):
    inputs = [torch.randn(9, 20, 16).to(dtype), torch.randn(16, 24).to(dtype)]
    task = task_of(lambda x, w: (x @ w).softmax(axis).topk(5, axis).indices.flatten(1), inputs)
    cases = Cases(task, None)
    for case in [*cases.every(), *cases.hard()]:
        for widen in (None, torch.float64):
            assert case.check(run(task.region, case.inputs, widen)) == 0
    with pytest.raises(Fault):
        cases.quick()[0].check([run(task.region, cases.quick()[0].inputs)[0].flip(0)])


def test_a_region_that_neither_fits_nor_lifts_is_an_error():
    function, inputs, _ = workload("route_top_experts", CPU)
    with pytest.raises(GateError, match="the truth does not fit in memory"):
        Cases(task_of(function, inputs), 1000).quick()


@pytest.mark.slow
def test_greed_for_memory_is_the_kernels_fault():
    function, inputs, text = workload("sinkhorn_mixing", CPU)
    task = task_of(function, inputs)
    scratch = text + "    waste = empty(1 << 40, 'float32')\n"
    hoard = text.replace("    for _", "    x = [[k] * 1000000 for k in range(200)]\n    for _", 1)
    hoard = hoard.replace("    for _", "    while True:\n        pass\n    for _", 1)
    with Gate(task, host_limit=1 << 30, kernel_seconds=60) as gate:
        faults = [gate.check(parse_template(x, task.region).kernel()).fault for x in (scratch, hoard, text)]
        assert (gate.baseline(), gate.profile([parse_template(text, task.region).kernel()])) == (Baseline(), [None])
    assert "its buffers take 4194304 MiB" in faults[0]
    assert "more than 1 GiB of host memory" in faults[1]
    assert faults[2] is None
