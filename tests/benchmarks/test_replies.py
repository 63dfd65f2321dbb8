"""Model-written replies that won on a GPU, replayed at a small size in the interpreter."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

import torch_kband
from benchmarks import workloads
from benchmarks.llm import FULL, REPLIES
from tests.checks import assert_matches, compiled, truth_of
from torch_kband.cli.main import app
from torch_kband.search.skills.library import read_bundle

pytestmark = pytest.mark.usefixtures("interpreted")


def small(name, time):
    function = workloads.ALL[name]
    return function, workloads.make_inputs(function, batch=1, heads=1, time=time, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder"), [("gathered_attention", "ac794b8762fa9749"), ("orthogonalize_blocks", "b57d26d0bd31c206")]
)
def test_a_first_kernel_replays_as_a_reply_file(name, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("KBAND_LLM_EXCHANGES", str(tmp_path))
    function, inputs = small(name, 16)
    [waiting] = torch_kband.explain(function, *inputs).regions
    shutil.copy(REPLIES / FULL / folder / "first-0.reply.md", tmp_path / waiting.key)
    [region] = torch_kband.explain(function, *inputs).regions
    assert (waiting.status, region.status, region.lowering) == ("kept", "replaced", "written")
    assert_matches(compiled(function)(*inputs), truth_of(function, inputs), torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("stick_breaking", "a70fa06e00ed62eb/rewrite-algorithm-of-32c897b2-0"),
        ("normalized_linear", "27c85ef72a5906e4/rewrite-algorithm-of-aa363032-0"),
    ],
)
def test_a_rewrite_passes_the_gate_as_a_submission(name, reply):
    function, inputs = small(name, 160)
    torch_kband.explain(function, *inputs)
    result = CliRunner().invoke(app, ["region", "submit", str(REPLIES / FULL / f"{reply}.reply.md")])
    assert result.exit_code == 0, result.output
    assert torch_kband.explain(function, *inputs).regions[0].lowering == "written"
    assert_matches(compiled(function)(*inputs), truth_of(function, inputs), torch.bfloat16)


def test_the_learnt_skills_can_be_imported():
    assert [skill.speedup >= 1.2 for skill in read_bundle(REPLIES / "skills.json")] == [True, True]
