"""Model files, the command, and a production process's view of what they leave in the cache."""

import json
import runpy
from pathlib import Path

import torch
from typer.testing import CliRunner

from tests.checks import assert_matches
from torch_kband.backend import entry
from torch_kband.cli.main import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "gated_layer.py"

ATTENTION = """
import torch

batch, length = 2, 24
width = 16
shape = (batch, length, width)


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = torch.nn.Linear(width, 3 * width)
        torch.nn.init.constant_(self.project.bias, 0.123456)

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        return (q @ k.mT).sigmoid() @ v


def get_inputs():
    print("making inputs")
    return [torch.randn(shape)]


def get_init_inputs():
    return [width]
"""

LOOP = """
import torch
import torch_kband

length: int = 20


@torch_kband.op
def fading(x, gate):
    state, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = gate[:, t].sigmoid() * state + x[:, t]
        outputs.append(state)
    return torch.stack(outputs, 1)


class Model(torch.nn.Module):
    def forward(self, x, gate):
        return fading(x, gate)


def get_inputs():
    return [torch.randn(2, length, 8), torch.randn(2, length, 8)]


def get_init_inputs():
    return []
"""


def saved(folder, text=ATTENTION, name="my model.py"):
    (path := folder / name).write_text(text)
    return path


def model_in(path):
    names = runpy.run_path(str(path))
    return names["Model"](*names["get_init_inputs"]())


def kband(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def served(model, *calls, trains=False, **options):
    """The reports of a plain torch.compile that may not search, once its results are checked against eager."""
    reports, replace_regions = [], entry.replace_regions
    entry.replace_regions = lambda job: reports.extend(found := replace_regions(job)) or found
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="kband", options={"search": False, "strict": True} | options)
    try:
        with torch.set_grad_enabled(trains):
            for inputs in calls:
                assert_matches(ours := compiled(*inputs), theirs := model(*inputs))
                if trains:
                    wanted = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
                    assert_matches(*(torch.autograd.grad(x.square().sum(), wanted) for x in (ours, theirs)))
    finally:
        entry.replace_regions = replace_regions
    return reports


def lengths(*values, device="cpu"):
    return [[torch.randn(2, value, 16, device=device)] for value in values]


def all_cached(reports, count, trains=False):
    passes = [x for report in reports for x in (report, report.backward) if x]
    return [(x.status, x.cached) for x in passes] == [("replaced", True)] * count * (1 + trains)


def marked(inputs, dim=1):
    for x in inputs:
        torch._dynamo.mark_dynamic(x, dim)
    return inputs
