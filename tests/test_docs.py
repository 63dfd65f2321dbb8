"""The Python examples of the README and the docs run, given the names that their pages take for granted."""

import linecache
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_kband
from tests.checks import assert_matches
from torch_kband.kernel.runner import Runner
from torch_kband.kernel.template import parse_template
from torch_kband.region.graph import Gradient
from torch_kband.region.restatement import trace_restatement
from torch_kband.region.run import run
from torch_kband.region.trace import trace_region

pytestmark = pytest.mark.usefixtures("interpreted")
ROOT, CPU = Path(__file__).parents[1], torch.device("cpu")
BLOCKS = {
    path.stem: blocks
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    if (blocks := re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text(encoding="utf-8")))
}
PULL = """import triton
import triton.language as tl

@triton.jit
def pull(a, b, cotangent, of_a, of_b, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(of_a + i, tl.load(cotangent + i, mask=i < n) * tl.load(b + i, mask=i < n), mask=i < n)
    tl.store(of_b + i, tl.load(cotangent + i, mask=i < n) * tl.load(a + i, mask=i < n), mask=i < n)

"""


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(16))

    def forward(self, x):
        return (x @ (x * self.scale).mT).sigmoid() @ x


class WithLoss(Model):
    def forward(self, x):
        return SimpleNamespace(loss=super().forward(x).square().mean())


def executed(page, number=0, **given):
    """The names after the example has run."""
    text, name = BLOCKS[page][number], f"<{page}.md, example {number}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), names := {"__name__": "example", "torch": torch, **given})
    return SimpleNamespace(**names)


def test_every_example_is_run_here():
    counts = {"README": 1, "formulas": 1, "gate": 1, "kernel-form": 4, "models": 1, "precompile": 1, "recurrences": 1}
    counts |= {"settings": 2, "shapes": 2, "training": 2}
    assert {page: len(blocks) for page, blocks in BLOCKS.items()} == counts


@pytest.mark.slow
def test_the_readme(capsys):
    inputs = dict(zip("qkv", torch.randn(3, 2, 24, 16)), log_gate=-torch.rand(2, 24))
    example = executed("README", **inputs)
    assert "replaced" in capsys.readouterr().out
    assert_matches(example.fast(**inputs), example.gated_attention(**inputs))


@pytest.mark.slow
def test_a_marked_loop():
    example, inputs = executed("recurrences"), [*torch.randn(3, 1, 12, 16) / 4, torch.rand(1, 12), torch.eye(16)[None]]
    assert_matches(example.fast(*inputs), example.delta_rule(*inputs))
    assert [(x.status, x.cached) for x in torch_kband.explain(example.delta_rule, *inputs).regions] == [
        ("replaced", True)
    ]


@pytest.mark.slow
def test_training_and_its_report(capsys):
    given = {"torch_kband": torch_kband, "model": (model := WithLoss()), "batch": (x := torch.randn(1, 24, 16))}
    executed("training", 0, **given)
    assert_matches(model.scale.grad, torch.autograd.grad(model(x).loss, model.scale))
    assert "@triton.jit" in executed("training", 1, **given).region.backward.source
    assert repr(executed("formulas", args=[x], kwargs={}, **given).report) in capsys.readouterr().out


@pytest.mark.slow
def test_precompiling_and_dynamic_sizes():
    model, x = Model(), torch.randn(1, 24, 16)
    [region] = executed("precompile", torch_kband=torch_kband, model=model, x=x).report.regions
    assert region.status == "replaced" and "sizes" in region.schedule
    with torch.no_grad():
        assert_matches(executed("shapes", model=model).fast(x := torch.randn(1, 31, 16)), model(x))


def test_options_and_adopting():
    """Both wait for a first call, so the options are read by one that has no region."""
    layer, x = torch.nn.Linear(4, 4), torch.randn(4)
    assert_matches(eval(BLOCKS["settings"][0], {"torch": torch, "model": layer})(x), layer(x))
    with pytest.warns(UserWarning, match="kband"):
        assert_matches(executed("models", torch_kband=torch_kband, model=layer).model(x), layer(x))


@pytest.mark.slow
def test_precompiling_for_a_mode(monkeypatch, capsys):
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "0")
    with torch.no_grad():
        executed("settings", 1, torch_kband=torch_kband, model=Model(), x=torch.randn(1, 24, 16))
    assert "replaced" in capsys.readouterr().out


def test_packed_sequences():
    causal, segments = torch.ones(3, 3, dtype=torch.bool).tril(), torch.tensor([[0, 1, 1]])
    example = executed("shapes", 1, causal=causal, segments=segments, gate=torch.ones(1, 3, 1))
    assert example.allowed[0, 0].tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]
    assert example.gate.flatten().tolist() == [0, 0, 1]


@pytest.mark.slow
def test_a_kernel_file_and_its_way_through_the_gate():
    region = trace_region(lambda x: x.sum(1), [x := torch.randn(5, 7)])
    example = executed("kernel-form", 1, text=BLOCKS["kernel-form"][0], region=region)
    assert example.template.knobs == {"ROWS": (16, 4, 64), "WARPS": (4, 8)}
    given = {"real_inputs": [x], "other_lengths": (), "kernels": [example.kernel], "best": example.kernel}
    gated = executed("gate", region=region, device=CPU, deadline=math.inf, **given)
    assert gated.trials[0].fault is None and gated.verdict.wins


def test_a_backward_plan():
    a, b, cotangent = torch.randn(3, 70)
    region = Gradient(trace_region(torch.mul, [a, b]), wanted=(0, 1), given=(0,)).region
    kernel = parse_template(PULL + BLOCKS["kernel-form"][2], region).kernel()
    assert_matches(Runner(kernel, region, CPU)(a, b, cotangent), [cotangent * b, cotangent * a])


def test_a_restatement():
    function, inputs = executed("kernel-form", 3, math=math).restated, list(torch.randn(2, 8, 16))
    restated = trace_restatement(BLOCKS["kernel-form"][3], trace_region(function, inputs), CPU)
    assert_matches(run(restated, inputs), function(*inputs))
