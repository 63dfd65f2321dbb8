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


def running_average(x, gate):
    weights = gate.exp()
    return (weights * x).cumsum(1) / weights.cumsum(1)


@pytest.mark.slow
def test_the_report_has_both_passes_and_the_cache_serves_them(interpreted):
    inputs = loop_inputs()
    [first], [again] = (torch_kband.explain(running_average, *inputs).regions for _ in range(2))
    for region in (first, first.backward):
        assert region.status == "replaced" and "@triton.jit" in region.source and region.error < 1e-5
    assert first.key != first.backward.key and not first.backward.cached and again.backward.cached
    assert_trains_like(compiled(running_average), running_average, inputs)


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
    environment, root = os.environ | {"GLOO_SOCKET_IFNAME": loopback}, Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.backend.ranks", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["whole"]["graphs"] == 1 < found["split"]["graphs"]
        for way in ("whole", "split", "sharded"):
            assert found[way]["outcomes"] == [["replaced", "replaced"]] * 2, found
