"""The commands on a CPU, at tiny sizes."""

import json
import os
from unittest import mock

import pytest
import torch

from benchmarks import __main__ as side_by_side
from benchmarks import scaling, startup, workloads
from benchmarks.cases import Size, expand_names
from benchmarks.first_call import TIMED_OUT, FirstCall


@pytest.fixture
def run(tmp_path):
    def run_command(command, *arguments):
        output = tmp_path / "results.json"
        size = ["--batch=1", "--heads=2", "--time=16", "--dim=8", "--dtype=float32", "--device=cpu"]
        with mock.patch.dict(os.environ):
            command.main([*size, f"--cache-dir={tmp_path}", f"--output={output}", *arguments])
        return json.loads(output.read_text())

    return run_command


def test_groups_expand_in_order_without_repeats():
    names = expand_names(["taylor", "attention", "transformer"])
    assert (names[0], names[-1], len(names)) == ("taylor", "transformer", 12)


@pytest.mark.parametrize(
    ("command", "argument", "message"),
    [
        (side_by_side, "tailor", "unknown workload: tailor"),
        (side_by_side, "--contenders=eager,xla", "unknown contender: xla"),
        (side_by_side, "--time=0", "not a positive whole number"),
        (scaling, "taylor", "no scaling benchmark for taylor"),
        (startup, "tailor", "unknown workload: tailor"),
    ],
)
def test_bad_arguments_get_a_clear_error(run, capsys, command, argument, message):
    with pytest.raises(SystemExit, match="2"):
        run(command, argument)
    assert message in capsys.readouterr().err


def test_results_and_skips_reach_the_json_and_the_table(run, capsys):
    results = run(side_by_side, "gated_delta")
    cells = results["workloads"]["gated_delta"]["contenders"]
    assert (results["card"], results["size"]["time"]) == ("CPU", 16)
    assert results["versions"]["torch"] in torch.__version__
    assert 0 < cells["eager"]["call_ms"]["low"] <= cells["eager"]["call_ms"]["median"]
    assert cells["eager"]["error"] < 1e-5
    assert "gpu_ms" not in cells["eager"]
    assert cells["chunk_gated_delta_rule"] == {"failure": "skipped: needs a GPU"}
    assert "gated_delta, inductor: skipped: compiling an unrolled token loop" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "failure"),
    [(torch.OutOfMemoryError("full"), "out of memory"), (ValueError("bad\nmore"), "failed: ValueError: bad")],
)
@pytest.mark.slow
def test_a_failure_is_a_cell_and_the_run_goes_on(run, monkeypatch, error, failure):
    def broken(q, k, v):
        raise error

    monkeypatch.setitem(workloads.ALL, "taylor", broken)
    results = run(side_by_side, "taylor", "sigmoid", "--contenders=eager")["workloads"]
    assert results["taylor"]["contenders"]["eager"]["failure"] == failure
    assert "call_ms" in results["sigmoid"]["contenders"]["eager"]


def test_a_first_call_ends_at_its_time_limit():
    with FirstCall() as process:
        process.start("taylor", Size(1, 1, 8, 8, "float32", "cpu"), "eager")
        assert process.result(0)["failure"] == TIMED_OUT


@pytest.mark.slow
def test_inductor_is_compiled_in_the_warm_up_and_timed_after_it(run, monkeypatch):
    # With an empty cache, probing the vector units would take longer than all the rest.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    cell = run(side_by_side, "causal_linear", "--contenders=inductor")["workloads"]["causal_linear"]["contenders"]
    assert cell["inductor"]["first_call"]["caches"] == "warm-up"
    assert cell["inductor"]["call_ms"]["median"] > 0
    assert cell["inductor"]["error"] < 1e-5
