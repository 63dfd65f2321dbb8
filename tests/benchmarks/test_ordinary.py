"""The ordinary models' benchmark, tiny and on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.ordinary import __main__ as ordinary
from benchmarks.ordinary import verdicts
from benchmarks.ordinary.networks import NETWORKS, Setup, build

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_timing_process_reuses_the_cold_compiles(tmp_path):
    output = tmp_path / "out.json"
    options = ["resnet50", "--tiny", "--device=cpu", "--jobs=2", f"--cache-dir={tmp_path}", f"--output={output}"]
    # Code without vector instructions compiles in half the time. Under pytest, Inductor's cache keys are others.
    environment = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "0"}
    subprocess.run([sys.executable, "-m", "benchmarks.ordinary", *options], env=environment, cwd=ROOT, check=True)
    found = json.loads(output.read_text())["models"]["resnet50"]
    assert found["matches_eager"] and found["speedup"] > 0 and found["cold_ratio"] > 0
    assert found["contenders"]["kband"]["cold"]["regions"] is not None
    cold, timing = (
        {x.name for x in tmp_path.glob(f"ordinary/{folder}/inductor/fxgraph/*/*")}
        for folder in ("resnet50-*", "timing")
    )
    assert cold and timing == cold


@pytest.mark.parametrize("name", NETWORKS)
def test_each_tiny_network_runs(name):
    model, inputs = build(name, Setup(device="cpu", tiny=True))
    first = model(**inputs)[0]
    assert (len(first), first.dtype, model.training) == (2, torch.bfloat16, False) and first.isfinite().all()


def cell(milliseconds, seconds, difference, **cold):
    times = {"median": milliseconds, "low": milliseconds, "high": milliseconds}
    return {"gpu_ms": times, "difference": difference, "cold": {"seconds": seconds, **cold}}


@pytest.mark.parametrize(
    ("kband", "met"),
    [
        (cell(10.05, 29, 0.03), [True, True, True]),
        (cell(10.2, 31, 0.05), [False, False, False]),
        ({"failure": "out of memory", "cold": {}}, [False, False, False]),
    ],
)
def test_the_targets_are_set_by_inductor(kband, met):
    found = verdicts.verdict({"kband": kband, "inductor": cell(10, 20, 0.02)}, "cuda", rounding=0.008)
    assert [found[key] for key in ("matches_eager", "no_slower", "compiles_in_time")] == met


def test_equal_regions_share_a_line_and_a_failure_shows():
    region = {"status": "kept", "line": "/lib/transformers/bert.py:7", "lowering": None, "reason": "is too small"}
    cells = {"kband": cell(1, 1, 0, regions=[region] * 12), "inductor": {"failure": "out of memory", "cold": {}}}
    text = verdicts.details("bert", cells)
    assert "12 kept at bert.py:7: is too small" in text and "inductor: out of memory" in text


def test_an_unknown_model_gets_a_clear_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        ordinary.main(["alexnet"])
    assert "unknown model: alexnet" in capsys.readouterr().err
