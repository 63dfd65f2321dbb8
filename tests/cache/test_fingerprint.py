from types import SimpleNamespace

import pytest
import torch

from torch_kband.cache import fingerprint as module
from torch_kband.cache.fingerprint import driver_version, fingerprint

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "line",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.95.05  Tue Sep 23 10:11:16 UTC 2025",
        "NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  580.95.05  Release Build",
    ],
)
def test_a_gpu_is_described_and_differs_from_the_interpreter(monkeypatch, tmp_path, line):
    (tmp_path / "version").write_text(f"{line}\nGCC version:  gcc version 12.3.0\n")
    monkeypatch.setattr(module, "NVIDIA_VERSION_FILE", tmp_path / "version")
    card = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    found = fingerprint(torch.device("cuda"))
    assert (found.card, found.capability, found.driver) == ("NVIDIA H100 (132 SMs)", "9.0", "580.95.05")
    assert found.triton[0].isdigit()
    assert found.digest != fingerprint(CPU).digest


def test_a_driver_that_cannot_be_found_is_unknown(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "NVIDIA_VERSION_FILE", tmp_path / "missing")
    monkeypatch.setattr(module.ctypes, "CDLL", lambda name: object())
    assert driver_version() == "unknown"


def test_precision_flags_change_the_fingerprint():
    matmul, exact = torch.backends.cuda.matmul, fingerprint(CPU)
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert fingerprint(CPU).digest != exact.digest
    finally:
        matmul.fp32_precision = before
