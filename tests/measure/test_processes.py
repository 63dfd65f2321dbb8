import os
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest
import torch

from tests.measure import chunked
from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import compile_call, cuda_target
from torch_kband.measure import bytecode, channel
from torch_kband.measure.client import Gate, GateError, workers_started
from torch_kband.measure.compile_pool import CompilePool

COMPILER = "torch_kband.measure.compile_worker"


def judge_once():
    with Gate(chunked.task(chunked.inputs(32))) as gate:
        return gate.trials([chunked.kernel()], time.monotonic() + 600)[0]


@pytest.mark.slow
def test_a_later_gate_reuses_the_worker():
    judge_once()
    before = workers_started()
    assert judge_once().fault is None
    assert workers_started() == before


@pytest.mark.parametrize("program", ["/no/such/python", "false"])
def test_a_worker_that_does_not_start_is_an_error(monkeypatch, program):
    monkeypatch.setattr(channel, "_shelf", {})
    monkeypatch.setattr(sys, "executable", program)
    with pytest.raises(GateError, match=r"does not start|died"):
        judge_once()


def test_keys_stay_out_of_the_workers_environment(monkeypatch):
    secrets = (
        "OPENAI_API_KEY",
        "KBAND_LLM_API_KEY",
        "KBAND_LLM_BASE_URL",
        "HF_TOKEN",
        "TORCH_HUB_TOKEN",
        "https_proxy",
    )
    for name in (*secrets, "DATABASE_URL"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("TORCHINDUCTOR_REDIS_URL", "redis://me:made-up@cache")
    needed = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "TORCHINDUCTOR_CACHE_DIR", "CC", "LC_ALL"), "1")
    for name, value in needed.items():
        monkeypatch.setenv(name, value)
    assert "made-up" not in str(channel.child_environment())
    assert needed.items() <= channel.child_environment().items()


@pytest.mark.slow
def test_compilers_fill_the_cache_entry_that_loading_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    region = chunked.task(chunked.inputs(), lengths=()).region
    [right], [wrong] = (bind(k, region).calls for k in (chunked.kernel(), chunked.kernel("gate, 0", "gate, missing=0")))
    pool = CompilePool((9, 0), workers=1)
    pool.start()
    assert "missing" in pool.submit(wrong).result()
    assert pool.submit(right).result() is None
    pool.close()
    [binary] = tmp_path.glob("*/*.cubin")
    assert Path(compile_call(right, cuda_target((9, 0))).metadata_group[binary.name]) == binary
    helper = channel.borrow(COMPILER)
    libraries = Path(f"/proc/{helper.pid}/maps").read_text()
    helper.kill()
    assert "libtriton" in libraries
    assert "libtorch" not in libraries


def test_a_child_ends_with_its_parent():
    script = f"import os, {channel.__name__} as c; print(c.Channel({COMPILER!r}).pid, flush=True); os._exit(0)"
    status = Path(f"/proc/{int(subprocess.check_output([sys.executable, '-c', script], env=os.environ))}/status")

    def running():
        try:
            return "zombie" not in status.read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running()


@pytest.fixture
def fresh_bytecode():
    bytecode._folder.cache_clear()
    yield
    bytecode._folder.cache_clear()


def test_children_use_torchs_own_bytecode_where_it_has_some(fresh_bytecode, monkeypatch):
    monkeypatch.setattr(torch.__spec__, "cached", __file__)
    assert bytecode.bytecode_variables() == {}


def test_children_get_bytecode_in_a_private_folder_where_torch_has_none(fresh_bytecode, monkeypatch, tmp_path):
    source = tmp_path / "a model.py"
    source.write_text("size = 1")
    module = types.ModuleType("model")
    module.__file__ = str(source)
    monkeypatch.setattr(torch.__spec__, "cached", str(tmp_path / "missing.pyc"))
    monkeypatch.setattr(
        bytecode, "sys", types.SimpleNamespace(modules={"model": module, "blocked": None}, executable=sys.executable)
    )
    before = set(threading.enumerate())
    folder = Path(bytecode.bytecode_variables()["PYTHONPYCACHEPREFIX"])
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    assert len(list(folder.rglob("a model.*.pyc"))) == 1 and folder.stat().st_mode & 0o077 == 0
    assert list(tmp_path.iterdir()) == [source]
    child = channel.Channel(COMPILER)
    assert child.receive(120) == {"ready": True}
    assert f"PYTHONPYCACHEPREFIX={folder}" in Path(f"/proc/{child.pid}/environ").read_text()
    child.kill()
