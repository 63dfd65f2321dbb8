"""What only a GPU shows: that regions and kernels made without one are those that it looks up."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.offline.models import ATTENTION, EXAMPLE, all_cached, kband, lengths, marked, model_in, saved, served
from torch_kband.cache.store import Store
from torch_kband.offline import run

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("on_gpu")]


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path, ATTENTION.replace("2, 24", "2, 4096").replace("sigmoid() @ v", "sigmoid() @ v / 4096"))


def without_gpu(*arguments):
    command = [sys.executable, "-m", "torch_kband.cli", "precompile", *arguments, "--json"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["regions"]


@pytest.mark.parametrize(("gate", "sizes"), [("softplus", "512..1024"), ("logsigmoid", "1024")])
def test_a_capture_on_the_cpu_has_the_keys_of_one_on_the_gpu(tmp_path, gate, sizes):
    path = saved(tmp_path, EXAMPLE.read_text().replace("softplus", gate))
    arguments = [path, "--train", "--size", f"seq_len={sizes}", "--capture"]
    without_gpu(*arguments, tmp_path / "cpu")
    kband("precompile", *arguments, tmp_path / "gpu")
    on_cpu, on_gpu = ({file.name for file in (tmp_path / name).iterdir()} for name in ("cpu", "gpu"))
    assert on_cpu == on_gpu and len(on_gpu) == 2


def test_regions_that_are_captured_on_the_cpu_are_searched_by_two_processes(path, tmp_path, monkeypatch):
    without_gpu(path, "--size", "length=4096,1024..4096", "--capture", tmp_path / "regions")
    monkeypatch.setattr(run, "local_devices", lambda kind: [torch.device("cuda", 0)] * 2)
    regions = kband("precompile", tmp_path / "regions", "--json")["regions"]
    assert [0 < x["milliseconds"] < x["baseline_milliseconds"] for x in regions] == [True, True]
    assert all_cached(served(model_in(path).cuda(), *lengths(4096, 1500, device="cuda"), fallback="eager"), 2)


def test_an_unmeasured_kernel_passes_the_gate_and_the_race_at_its_first_use(path, tmp_path):
    major, minor = torch.cuda.get_device_capability()
    [region] = without_gpu(path, "--size", "length=1024..4096", "--target", f"sm_{major}{minor}")
    assert "unmeasured" in region["reason"] and region["milliseconds"] is None
    [report] = served(model_in(path).cuda(), marked(*lengths(1500, device="cuda")), fallback="eager")
    assert report.source.endswith(region["source"]) and 0 < report.milliseconds < report.baseline_milliseconds
    [measured] = (x for x in Store(tmp_path / "kband cache").records() if not x.fingerprint.is_unmeasured)
    assert measured.entries[0].searched_on["card"] == "unmeasured"
