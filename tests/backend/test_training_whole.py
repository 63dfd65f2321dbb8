"""Training with nothing left out: derived kernels, the gate, the cache, Inductor, several processes."""

import copy
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_kband
from tests.backend.training import Model, assert_trains_like, loop_inputs
from tests.checks import assert_matches, compiled

ROOT = Path(__file__).parents[2]


def running_average(x, gate):
    weights = gate.exp()
    return (weights * x).cumsum(1) / weights.cumsum(1)


def train_on_running_averages():
    assert_trains_like(compiled(running_average), running_average, loop_inputs())
    [region] = torch_kband.explain(running_average, *loop_inputs()).regions
    assert region.status == region.backward.status == "replaced" and region.cached and region.backward.cached


@pytest.mark.slow
def test_the_report_has_both_passes_and_the_cache_serves_another_process(interpreted):
    report = torch_kband.explain(running_average, *loop_inputs())
    [region] = report.regions
    for part in (region, region.backward):
        assert part.status == "replaced" and "@triton.jit" in part.source and part.error < 1e-5 and not part.cached
    assert region.key != region.backward.key and 0 < region.backward.seconds < region.seconds
    assert f"{region.lowering} + {region.backward.lowering}" in repr(report)
    assert report.to_dict()["regions"][0]["backward"]["key"] == region.backward.key
    script = f"from tests.backend import {Path(__file__).stem} as tests; tests.train_on_running_averages()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"KBAND_SEARCH": "off"}, check=True)


@pytest.mark.slow
def test_under_inductor(ungated, monkeypatch):
    def gradients(model, variant):
        variant(x).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    monkeypatch.delenv("KBAND_FALLBACK")
    model, x = Model(), torch.randn(2, 10, 8)
    twin = copy.deepcopy(model)
    assert_matches(gradients(model, ungated.compile(model, mode="reduce-overhead")), gradients(twin, twin))
    ungated.assert_outcomes("replaced", "replaced")


@pytest.mark.slow
def test_two_processes_with_ddp_and_fsdp(interpreted, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "tests.backend.ranks", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["whole"]["graphs"] == 1 < found["split"]["graphs"]
        for way, regions in ("whole", 1), ("split", 2), ("sharded", 2):
            assert found[way]["outcomes"] == [["replaced", "replaced"]] * regions, found
