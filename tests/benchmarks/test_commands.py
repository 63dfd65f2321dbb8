"""The commands on a CPU, at tiny sizes."""

import json
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from benchmarks import __main__ as side_by_side
from benchmarks import decode, scaling, startup, warmup, workloads
from benchmarks.cases import Size, expand_names
from benchmarks.first_call import TIMED_OUT, FirstCall
from benchmarks.timing import copy_bandwidth
from torch_kband.backend import entry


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
        (decode, "taylor", "no decoding step for taylor"),
    ],
)
def test_bad_arguments_get_a_clear_error(run, capsys, command, argument, message):
    with pytest.raises(SystemExit, match="2"):
        run(command, argument)
    assert message in capsys.readouterr().err


def test_results_and_skips_reach_the_json_and_the_table(run, capsys):
    results = run(side_by_side, "gated_delta", "--contenders=eager,inductor,expert")
    cells = results["workloads"]["gated_delta"]["contenders"]
    assert (results["card"], results["size"]["time"]) == ("CPU", 16)
    assert results["versions"]["torch"] in torch.__version__
    assert 0 < cells["eager"]["call_ms"]["low"] <= cells["eager"]["call_ms"]["median"]
    assert "gpu_ms" not in cells["eager"]
    assert cells["chunk_gated_delta_rule"] == {"failure": "skipped: needs a GPU"}
    assert "gated_delta, inductor: skipped: compiling an unrolled token loop" in capsys.readouterr().out


def test_eager_runs_a_long_loop_once(run, monkeypatch):
    lengths, plain = [], workloads.ALL["gated_unit"]

    def counted(x, step):
        lengths.append(x.shape[1])
        return plain(x, step)

    monkeypatch.setitem(workloads.ALL, "gated_unit", counted)
    row = run(side_by_side, "gated_unit", "--contenders=eager")["workloads"]["gated_unit"]
    assert lengths.count(16) == 1
    assert row["floor_ms"] == pytest.approx(3 * 16 * 32 * 4 / copy_bandwidth("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(("contenders", "reference"), [("eager,kband", "eager"), ("kband", None)])
@pytest.mark.usefixtures("interpreted")
def test_kband_gets_a_loop_as_an_op(run, contenders, reference):
    results = run(side_by_side, "independent_rnn", f"--contenders={contenders}", "--no-cold-start")
    row = results["workloads"]["independent_rnn"]
    cell = row["contenders"]["kband"]
    assert [(region["status"], region["lowering"]) for region in cell["regions"]] == [("replaced", "stepped")]
    assert cell["error"] < 1e-5
    assert cell.get("error_against") == reference
    assert row["times_floor"] > 0


@pytest.mark.slow
def test_a_decoding_step_runs_on_both_backends(run, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    row = run(decode, "gated_unit")["workloads"]["gated_unit"]
    assert [cell["error"] < 1e-5 for cell in row["contenders"].values()] == [True, True]
    assert row["over_inductor"]["call_ms"] > 0


@pytest.mark.usefixtures("interpreted")
def test_the_mode_reaches_both_backends_and_the_heading(run, monkeypatch, capsys):
    compiles, searches, read = [], [], entry.read_settings

    def compile_in_eager(fn, backend, mode=None, compile=torch.compile, **others):
        compiles.extend([(backend, mode)] if isinstance(backend, str) else [])
        return fn if isinstance(backend, str) else compile(fn, backend=backend, **others)

    monkeypatch.setattr(torch, "compile", compile_in_eager)
    monkeypatch.setattr(entry, "read_settings", lambda *given: searches.extend(given[:1]) or read())
    monkeypatch.setattr(entry, "replace_regions", lambda job: [])
    results = run(side_by_side, "linear_cross_entropy", "--mode=max-autotune", "--no-warmup", "--no-cold-start")
    mode, cells = "max-autotune-no-cudagraphs", results["workloads"]["linear_cross_entropy"]["contenders"]
    assert (compiles, set(searches)) == ([("kband", mode), ("inductor", mode)], {mode})
    assert "float32-cpu-max-autotune," in capsys.readouterr().out
    assert cells["liger_fused_linear_ce"] == {"failure": "skipped: needs a GPU"}


def test_each_mode_has_a_warm_up_of_its_own(tmp_path, monkeypatch):
    process = mock.Mock(**{"result.return_value": {"seconds": 1.0}})
    monkeypatch.setattr(warmup, "FirstCall", lambda **environment: nullcontext(process))
    with mock.patch.dict(os.environ):
        for mode in ("default", "max-autotune", "max-autotune"):
            warmup.main(["swiglu", "--device=cpu", f"--cache-dir={tmp_path}", f"--mode={mode}"])
    assert [call.args[1].mode for call in process.start.call_args_list] == ["default", "max-autotune"]


def test_one_warm_up_takes_several_sizes_and_remembers_each(tmp_path, monkeypatch):
    started = []

    class Process:
        def finished(self):
            return True

        def start(self, workload, size, contender):
            started.append((size.batch, size.time, size.dim))

        def result(self, seconds):
            return {"seconds": 1.0}

    monkeypatch.setattr(warmup, "FirstCall", lambda **environment: nullcontext(Process()))
    common = ["taylor", "--device=cpu", "--jobs=4", f"--cache-dir={tmp_path}"]
    with mock.patch.dict(os.environ):
        warmup.main([*common, "--also=dim=128", "--also=batch=1,time=8", "--also=dim=64"])
        warmup.main([*common, "--dim=128"])
    assert started == [(4, 4096, 64), (4, 4096, 128), (1, 8, 64)]


@pytest.mark.parametrize(("size", "message"), [("width=3", "unknown axis: width"), ("dim", "not a positive whole")])
def test_a_bad_further_size_gets_a_clear_error(capsys, size, message):
    with pytest.raises(SystemExit, match="2"):
        warmup.main([f"--also={size}"])
    assert message in capsys.readouterr().err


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


@pytest.mark.slow
def test_a_backward_run_checks_the_gradients_too(run, monkeypatch):
    plain = workloads.ALL["windowed_softcap"]

    def with_a_wrong_gradient(q, k, v, sinks):
        return plain(q, k, v, sinks if sinks.dtype == torch.float64 else 2 * sinks - sinks.detach())

    def error():
        results = run(side_by_side, "windowed_softcap", "--backward", "--contenders=eager")
        return results["workloads"]["windowed_softcap"]["contenders"]["eager"]["error"]

    assert error() < 1e-5
    monkeypatch.setitem(workloads.ALL, "windowed_softcap", with_a_wrong_gradient)
    assert error() == pytest.approx(1, abs=1e-3)
