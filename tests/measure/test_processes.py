import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.measure import chunked
from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import compile_call, cuda_target
from torch_kband.measure import channel
from torch_kband.measure.bytecode import bytecode_variables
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


def test_children_use_torchs_own_bytecode_where_it_has_some(monkeypatch):
    monkeypatch.setattr(torch.__spec__, "cached", __file__)
    assert bytecode_variables.__wrapped__() == {}


WITHOUT_BYTECODE = """
import multiprocessing, os, sys, time, types
from importlib.machinery import ModuleSpec
from pathlib import Path
import a_model
from torch_kband.measure import bytecode, channel

sys.modules["torch"], sys.modules["blocked"] = types.ModuleType("torch"), None
sys.modules["torch"].__spec__ = ModuleSpec("torch", None)
sys.modules["torch"].__spec__.cached = "missing.pyc"
child = channel.Channel("torch_kband.measure.compile_worker")
folder = Path(bytecode.bytecode_variables()["PYTHONPYCACHEPREFIX"])
assert child.receive(120) == {"ready": True}
assert f"PYTHONPYCACHEPREFIX={folder}" in Path(f"/proc/{child.pid}/environ").read_text()
child.kill()
while not list(folder.rglob("a_model.*.pyc")):
    time.sleep(0.1)
if not (forked := os.fork()):
    sys.exit(bytecode.bytecode_variables()["PYTHONPYCACHEPREFIX"] == str(folder))  # and its compilers still run
(process := multiprocessing.get_context("fork").Process(target=bytecode.bytecode_variables)).start()
process.join()
assert os.waitpid(forked, 0)[1] == process.exitcode == 0 and folder.stat().st_mode & 0o777 == 0o700
"""


def test_without_it_they_get_a_private_folder_that_lasts_as_long_as_its_owner(tmp_path):
    (tmp_path / "a_model.py").write_text("size = 1")
    (temporary := tmp_path / "temporary files").mkdir()
    environment = channel.child_environment() | {"TMPDIR": str(temporary)}
    environment["PYTHONPATH"] += os.pathsep + str(tmp_path)
    subprocess.run([sys.executable, "-B", "-c", WITHOUT_BYTECODE], env=environment, check=True, timeout=300)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a_model.py", "temporary files"]
