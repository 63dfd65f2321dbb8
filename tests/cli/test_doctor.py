import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from tests.cache.samples import A100, H100, record
from tests.scripted_server import ScriptedServer, Status, in_turn
from torch_kband.cache.bundles.bundle import pack
from torch_kband.cache.store import Store
from torch_kband.cli import doctor
from torch_kband.cli.main import app
from torch_kband.measure import profiler


def examine():
    result = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    findings = {}
    for finding in json.loads(result.stdout):
        findings.setdefault(finding["check"], []).append(f"{finding['status']}: {finding['detail']}")
    assert result.exit_code == ('"failed"' in result.stdout)
    return {check: "\n".join(lines) for check, lines in findings.items()}


@pytest.fixture
def with_gpu(monkeypatch):
    monkeypatch.setattr(doctor, "_gpus", lambda: [H100])
    monkeypatch.setattr(doctor, "_kernel", lambda *_: iter(()))


def test_no_gpu_and_an_old_triton_fail(monkeypatch):
    monkeypatch.setattr(doctor, "_gpus", list)
    monkeypatch.setattr(doctor, "installed_version", lambda *names: "3.5.1")
    found = examine()
    assert found["gpu"].startswith("failed") and "Triton 3.6 or newer" in found["versions"]
    assert found["endpoint"].startswith("skipped") and "Inductor" in CliRunner().invoke(app, ["doctor"]).stdout


@pytest.mark.slow
def test_a_kernel_goes_through_a_real_worker(monkeypatch, device):
    monkeypatch.setenv("KBAND_INTERPRET", "1")
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    found = examine()
    assert f"ok: a test kernel passed its check on {device}" in found["kernel"] and "failed" not in str(found)


def test_a_missing_profiler_is_told_from_one_without_counters(monkeypatch):
    for program, words in ((None, "neither on PATH"), ("/opt/ncu", "/opt/ncu gives no counters")):
        monkeypatch.setattr(profiler, "find_program", lambda program=program: program)
        assert words in doctor._profiler(works=False).detail


def test_the_cache_and_each_bundle_are_checked(with_gpu, tmp_path, monkeypatch):
    Store(tmp_path / "kband cache").merge([record(1)])
    older = replace(H100, driver="570.1")
    (tmp_path / "a.zip").write_bytes(
        pack([record(1, gpu=replace(H100, precision="tf32")), record(2, gpu=older), record(2, gpu=A100)])
    )
    monkeypatch.setenv("KBAND_BUNDLES", str(tmp_path / "a.zip"))
    found = examine()
    assert "1 kernel and 0 losses" in found["cache"] and "failed" not in str(found)
    assert "Of 3 records, 1 fit this machine as they are, and 1 after verification" in found["bundle"]
    (tmp_path / "kband cache/format-1/cache.db").write_bytes(b"junk" * 999)
    (tmp_path / "a.zip").write_bytes(b"PK")
    found = examine()
    assert "failed" in found["cache"] and "truncated" in found["bundle"]
    monkeypatch.setenv("KBAND_CACHE_DIR", str(tmp_path / "a.zip" / "cache"))
    assert "failed: it cannot be written" in examine()["cache"]


@pytest.mark.slow
def test_the_endpoint_is_asked_only_if_a_model_is_set(with_gpu, monkeypatch):
    with ScriptedServer(in_turn("ready", Status(401, "sk-secret-0123456789 is wrong"))) as server:
        monkeypatch.setenv("KBAND_LLM_BASE_URL", server.url)
        monkeypatch.setenv("KBAND_LLM_API_KEY", "sk-secret-0123456789")
        assert examine()["endpoint"].startswith("skipped") and not server.requests
        monkeypatch.setenv("KBAND_LLM_MODEL", "scripted")
        assert examine()["endpoint"] == "ok: scripted answered" and len(server.requests) == 1
        refused = examine()["endpoint"]
    assert refused.startswith("failed") and "KBAND_LLM_API_KEY" in refused and "sk-secret" not in refused
