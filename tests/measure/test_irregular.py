"""Draws for indices, integers and ties. Another spelling in PyTorch stands for a written kernel."""

import pytest
import torch
import torch.nn.functional as F

from tests import irregular
from torch_kband.measure.cases import Cases
from torch_kband.measure.defined import run_defined
from torch_kband.measure.draws import Draw, Drawer
from torch_kband.measure.protocol import Task
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.region.trace import trace_region

CPU = torch.device("cpu")
SEEDED = torch.Generator().manual_seed(0)
X = torch.randn(24, 16, generator=SEEDED)
BAGS = torch.randint(0, 12, (24, 5), generator=SEEDED)
IDS = BAGS[:, 0].clone()


def top(x, k, later=False):
    order = (x.flip(-1) if later else x).sort(stable=True, descending=True).indices[:, :k]
    return x.shape[-1] - 1 - order if later else order


def chosen(x, indices):
    return torch.zeros_like(x, dtype=torch.bool).scatter(1, indices, True)


# The function, its inputs, other right spellings, and wrong ones.
SPELLINGS = {
    "padded bags": (
        lambda x, i: (x[i.clamp(min=0)] * (i >= 0)[..., None]).sum(1),
        (X, BAGS),
        [lambda x, i: (x[i.where(i >= 0, 0)] * (i >= 0)[..., None]).sum(1)],
        [lambda x, i: x[i.clamp(min=0)].sum(1), lambda x, i: (x[i.clamp(0, 22)] * (i >= 0)[..., None]).sum(1)],
    ),
    "hashed": (
        lambda x, i: x[i % 24],
        (X, BAGS),
        [],
        [lambda x, i: x[i.clamp(0, 23)], lambda x, i: x[i.fmod(24).abs()]],
    ),
    "offsets": (
        lambda x, i, j: x.index_select(0, i + j),
        (X, IDS, IDS.flip(0)),
        [],
        [lambda x, i, j: x[i], lambda x, i, j: x[j]],
    ),
    "last token": (lambda x, n: x.gather(1, n[:, None] - 1), (X, IDS + 1), [], [lambda x, n: x[:, :1]]),
    "along a dimension": (lambda x, i: x.take_along_dim(i, 1), (X, BAGS), [], [lambda x, i: x.gather(1, i % 12)]),
    "flat": (lambda x, i: x.take(i), (X, BAGS), [], [lambda x, i: x.take(i.fmod(24))]),
    "ignored targets": (
        lambda x, t: F.nll_loss(x, t, reduction="none"),
        (X, IDS),
        [lambda x, t: -x.gather(1, t.clamp(min=0)[:, None])[:, 0] * (t != -100)],
        [lambda x, t: -x.gather(1, t.clamp(min=0)[:, None])[:, 0]],
    ),
    "padding id": (lambda x, i: x[i] * (i != 3)[..., None], (X.repeat(999, 1), BAGS + 4), [], [lambda x, i: x[i]]),
    "integer keys": (
        lambda i: i.sort().values,
        (BAGS,),
        [],
        [lambda i: i.int().sort().values.long(), lambda i: i.abs().sort().values],
    ),
    "bytes": (lambda i: i.sort().values, (BAGS.byte(),), [], [lambda i: i.char().sort().values.byte()]),
    "floor division": (lambda i: i // 3, (BAGS,), [], [lambda i: i.div(3, rounding_mode="trunc")]),
    "integer divisor": (lambda i, j: i % j, (BAGS, BAGS + 1), [], [torch.fmod]),
    "positive only": (
        lambda x: x.log().sum(1),
        (X.exp(),),
        [],
        [lambda x: x.clamp(min=1e-3).log().sum(1)],
    ),
    "threshold": (
        lambda x: (x > 0.5).cumsum(1),
        (X,),
        [],
        [lambda x: (x >= 0.5).cumsum(1), lambda x: (x.abs() > 0.5).cumsum(1), lambda x: (x > 0.48).cumsum(1)],
    ),
    "soft mask": (lambda x, m: x * m, (X, (X > 0).float()), [], [lambda x, m: x * (m != 0)]),
    "buckets": (
        torch.bucketize,
        (X, torch.linspace(-2, 2, 9)),
        [lambda x, e: (x[..., None] > e).sum(-1)],
        [lambda x, e: (x[..., None] >= e).sum(-1)],
    ),
    "inverse transform": (
        lambda p, u: torch.searchsorted(p.cumsum(-1), u),
        (X.softmax(-1), X.sigmoid()),
        [lambda p, u: (u[..., None] > p.cumsum(-1)[:, None]).sum(-1)],
        [],
    ),
    "permuted columns": (
        lambda x, p: torch.zeros_like(x).scatter(1, p, x),
        (X, X.argsort()),
        [lambda x, p: x.gather(1, p.argsort())],
        [lambda x, p: x.gather(1, p)],
    ),
    "permuted rows": (
        lambda x, p: torch.zeros_like(x).index_put((p,), x),
        (X, X[:, 0].argsort()),
        [lambda x, p: x[(p % 24).argsort()]],
        [lambda x, p: x[p.argsort()]],
    ),
    "top values": (
        lambda x: x * chosen(x, x.topk(3).indices),
        (X,),
        [lambda x: x * chosen(x, top(x, 3)), lambda x: x * chosen(x, top(x, 3, later=True))],
        [lambda x: x * (x >= x.topk(3).values[:, -1:])],
    ),
    "at least the third": (
        lambda x: x * (x >= x.topk(3).values[:, -1:]),
        (X,),
        [],
        [lambda x: x * chosen(x, top(x, 3))],
    ),
    "nearest edge": (
        lambda x, e: torch.bucketize(x, e) / 9,
        (X, torch.linspace(-2, 2, 9)),
        [],
        [lambda x, e: torch.bucketize(x, e, right=True) / 9],
    ),
    "top mask": (
        lambda x: chosen(x, x.topk(3).indices),
        (X.bfloat16(),),
        [lambda x: chosen(x, top(x, 3)), lambda x: chosen(x, top(x, 3, later=True))],
        [lambda x: x >= x.topk(3).values[:, -1:]],
    ),
}


@pytest.mark.parametrize("with_real", [True, False], ids=["in a compile", "submitted"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_right_spellings_pass_and_wrong_ones_fail(name, with_real):
    function, inputs, right, wrong = SPELLINGS[name]
    cases = Cases(Task(trace_region(lambda *x: function(*x), inputs), CPU, inputs if with_real else None), None)
    every = [*cases.every(), *cases.hard()]
    for spelling in (function, *right):
        for case in every:
            case.check([spelling(*case.inputs)])
    for spelling in wrong:
        with pytest.raises(Fault):
            for case in every:
                case.check([spelling(*case.inputs)])


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x, i: x[i], 24),
        (lambda x, i: x[:, i], -17),
        (lambda x, i: x.gather(1, i), -1),
        (lambda x, i: x.scatter_add(1, i, x), 16),
        (lambda x, i: x.index_add(0, i[:, 0], x), 24),
        (lambda x, i: F.embedding(i, x), 24),
        (lambda x, i: F.nll_loss(x, i[:, 0]), 16),
        (lambda x, i: (i + 1) % i, 0),
    ],
)
def test_what_a_gpu_would_assert_on_is_never_run(function, value):
    with pytest.raises(Unusable):
        run_defined(trace_region(function, [X, BAGS]), [X, torch.full_like(BAGS, value)])


@pytest.mark.parametrize("with_real", [True, False], ids=["in a compile", "submitted"])
@pytest.mark.parametrize("name", irregular.IRREGULAR)
def test_eager_passes_every_case_of_the_examples(name, with_real):
    torch.manual_seed(0)
    function = irregular.IRREGULAR[name]
    inputs = irregular.draw_inputs(function)
    region = trace_region(function, inputs)
    cases = Cases(Task(region, CPU, inputs if with_real else None), None)
    every = [*cases.every(), *cases.hard()]
    assert len(every) >= 4
    for case in every:
        case.check(run_defined(region, case.inputs))


def test_a_shifted_index_gets_its_whole_range():
    region = trace_region(lambda x, i: x.index_select(0, i - 1), [X, torch.ones(999, dtype=torch.long)])
    assert Drawer(region, None, CPU).draw(Draw.FRESH)[1].unique().tolist() == list(range(1, 25))


@pytest.mark.gpu
def test_indices_made_from_floats_do_not_end_the_process():
    inputs = [torch.randn(16, device="cuda"), torch.rand(24, 16, device="cuda")]
    region = trace_region(lambda table, u: table[(u * 15).long()], inputs)
    cases = Cases(Task(region, inputs[0].device, inputs), None)
    assert len([*cases.every(), *cases.hard()]) >= 2
    torch.cuda.synchronize()
