import pytest
import torch

from torch_kband.kernel.runner import Runner
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.restatement import trace_restatement
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable, trace_region

TEXT = '''import torch
import torch.nn.functional as F

def restated(q, k, v):
    """The loop as one masked product."""
    b, t, d = q.shape
    time = torch.arange(t)
    scores = torch.einsum("bid,bjd->bij", q, k).float()
    scores *= 1 / math.sqrt(d)
    scores = scores.masked_fill(~(time[:, None] >= time[None, :]), float("-inf"))
    return torch.nn.functional.softmax(scores, dim=-1).to(v.dtype) @ v.view(*v.shape[:-1], -1)
'''


def row_by_row(q, k, v):
    rows = [(q[:, t, None] @ k[:, : t + 1].mT / 4).softmax(-1) @ v[:, : t + 1] for t in range(q.shape[1])]
    return torch.cat(rows, 1)


def restate(body, function=torch.exp):
    return trace_restatement(f"def restated(x):\n    {body}\n", trace_region(function, [torch.zeros(3, 4)]), "cpu")


@pytest.mark.parametrize(
    "layout",
    [
        lambda y: y,
        lambda y: y.transpose(0, 1).contiguous().transpose(0, 1),
        lambda y: torch.cat([y, y], -1)[..., :16],
        lambda y: y.half(),
    ],
    ids=["plain", "transposed", "gaps", "cast"],
)
def test_a_restatement_lifts_and_its_kernel_serves_the_region(layout, device):
    inputs = list(torch.randn(3, 2, 9, 16, device=device))
    region = trace_region(lambda *x: layout(row_by_row(*x)), inputs)
    restated = trace_restatement("\ufeff" + TEXT.replace("\n", "\r\n"), region, device)
    assert (restated.inputs, restated.output_specs) == (region.inputs, region.output_specs)
    space = PairwiseSpace(restated)
    torch.testing.assert_close(Runner(space.build(space.starts()[0]), region, device)(*inputs), run(region, inputs))


def test_several_outputs():
    x = torch.randn(3, 4)
    body = "low, high = x.chunk(2, -1); "
    body += "return [x.max(-1).values, torch.cat([high, low], 1).clamp(min=torch.finfo(x.dtype).eps)]"
    results = run(restate(body, lambda x: (x.sum(1), x + 1)), [x])
    torch.testing.assert_close(results, [x.amax(1), x.roll(2, 1).clamp(min=2.0**-23)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x.sum(0)", r"shape \[4\], and the region's has \[3, 4\]"),
        ("return x, x", "must return 1 tensor"),
        ("y = x", "returns nothing"),
        ("return x @ x", "line 2: RuntimeError"),
        ("return y", "line 2: `y` is unknown"),
        ("for _ in range(3): x = x + 1", "no loop"),
        ("x[0] = 1", "torch.where"),
        ("return x.add_(1)", "add_ is not allowed"),
        ("return F.relu(x, True)", "in place"),
        ("return torch.exp(x, out=x)", "keywords"),
        ("return torch.load('weights.pt')", "torch.load is not allowed"),
        ("return open('notes.txt')", "open is not allowed"),
        ("return x.__class__", "not allowed"),
        ("return torch.os", "not allowed"),
        ("return (lambda: x)()", "not allowed"),
        ("return x * float(x.sum())", "line 2"),
        ("return x * 9 ** 9 ** 9", r"over 2 \*\* 40"),
        ("return 'a' * 10 ** 9", "operators take"),
        ("return max(torch.arange(10 ** 9))", "take numbers"),
        ("return torch.arange(10 ** 9).chunk(10 ** 9)", "at most 64"),
        ("y = (1,)" + "; y = y + y" * 40, "more than 64 items"),
        ("y = (1,)" + "; y = (y, y)" * 40, "nested too deeply"),
        ("x = x + 1; " * 700, "more than 2000 terms"),
        ("return " + "-" * 100 + "x", "nested more than"),
        ("return x #" + "x" * 20_000, "the limit is"),
        ("return (", "does not parse"),
        ("return x\nprint(1)", r"write `def restated\(in0\):`"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals(body, message):
    with pytest.raises(Untraceable, match=message):
        restate(body)
