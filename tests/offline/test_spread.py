"""Searches on several devices and machines, and what happens when they are stopped."""

import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import torch_kband
from tests.cache.samples import A100, H100
from tests.offline.models import all_cached, kband, lengths, model_in, saved, served
from torch_kband.backend.report import RegionReport
from torch_kband.cache.captured import read_captured
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.store import Store
from torch_kband.offline import run
from torch_kband.offline.sizes import BadInput
from torch_kband.offline.spread import Lost, spread
from torch_kband.offline.targets import target_named

pytestmark = pytest.mark.usefixtures("interpreted")
CPU = torch.device("cpu")


def region(name):
    return SimpleNamespace(line=name, key=name, share=1.0, region=SimpleNamespace(gradient=None))


def seat(search):
    return SimpleNamespace(name="seat", search=search, close=lambda: None)


def test_an_idle_seat_takes_over_from_one_that_is_lost():
    begun, done = threading.Event(), threading.Event()

    def failing(captured):
        begun.set()
        done.wait()
        raise Lost("gone")

    def working(captured):
        begun.wait()
        done.set()
        return RegionReport(captured.line, "replaced")

    reports = spread([region("a"), region("b")], [seat(failing), seat(working)])
    assert [(x.line, x.status) for x in reports] == [("a", "replaced"), ("b", "replaced")]


@pytest.mark.parametrize(("count", "second"), [(3, "replaced"), (1, "kept")])
def test_a_region_that_ends_its_seats_does_not_end_them_all(count, second):
    def search(captured):
        if captured.line == "fatal":
            raise Lost("gone")
        return RegionReport(captured.line, "replaced")

    reports = spread([region("fatal"), region("b")], [seat(search) for _ in range(count)])
    assert "were lost" in reports[0].reason and reports[1].status == second


def test_one_fingerprint_times_everything():
    older = replace(H100, driver="1.0")
    found = [A100, A100, A100, H100, H100, older]
    assert run.chosen_card(found, target_named("h100"), None) == H100 == run.chosen_card(found[3:], None, None)
    assert run.chosen_card(found, None, replace(older, precision="other")) == older
    for target, own, words in [
        (None, None, "choose with --target"),
        (target_named("h200"), None, "are for h200, and the cluster has"),
        (None, replace(H100, triton="9"), "Triton 9, and the cluster has"),
    ]:
        with pytest.raises(BadInput, match=words):
            run.chosen_card(found, target, own)


@pytest.mark.slow
def test_each_local_device_searches_a_region(tmp_path, monkeypatch, capsys):
    def twice(x, y):
        return model(x), model(y)

    model, inputs = model_in(saved(tmp_path)), [x for [x] in lengths(20, 21)]
    monkeypatch.setattr(run, "local_devices", lambda kind: [CPU, CPU])
    with torch.no_grad():
        report = torch_kband.precompile(twice, *inputs)
    assert all_cached(report.regions, 2) and capsys.readouterr().err.count("s on cpu)") == 2


@pytest.mark.slow
def test_each_local_device_has_a_compiled_models_options(tmp_path, monkeypatch, capsys):
    model, inputs = model_in(saved(tmp_path)), [x for [x] in lengths(20, 21)]
    options = {"cache_dir": tmp_path / "own", "budget_seconds": 0}
    twice = torch.compile(lambda x, y: (model(x), model(y)), backend="kband", options=options)
    monkeypatch.setattr(run, "local_devices", lambda kind: [CPU, CPU])
    with torch.no_grad():
        report = torch_kband.precompile(twice, *inputs)
    assert all_cached(report.regions, 2) and capsys.readouterr().err.count("s on cpu)") == 2
    assert [x.budget_seconds for one in Store(tmp_path / "own").records() for x in one.entries] == [0, 0]
    assert not (tmp_path / "kband cache").exists()


@pytest.mark.slow
def test_the_command_resumes_after_ctrl_c_and_after_a_kill(tmp_path):
    kband("precompile", path := saved(tmp_path), "--size", "length=20,21,22", "--capture", tmp_path / "regions")
    command, store = (
        [sys.executable, "-m", "torch_kband.cli", "precompile", tmp_path / "regions"],
        Store(tmp_path / "kband cache"),
    )
    for done, (how, code) in enumerate([(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)], 1):
        # Holding the locks of the later regions keeps the command from finishing before the signal.
        with ExitStack() as stack:
            for captured in read_captured(tmp_path / "regions")[done:]:
                stack.enter_context(store.lock(captured.key, fingerprint(CPU)))
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=_hear_ctrl_c)
            assert any(f"[{done}/3]" in line for line in stack.enter_context(process).stderr)
            process.send_signal(how)
            assert ("resumes" in process.stderr.read()) == (how == signal.SIGINT)
        assert process.returncode == code and len(store.records()) == done
    regions = kband("precompile", tmp_path / "regions", "--json")["regions"]
    assert [x["cached"] for x in regions] == [True, True, False]
    assert all_cached(served(model_in(path), *lengths(22)), 1)


def _hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with it ignored
