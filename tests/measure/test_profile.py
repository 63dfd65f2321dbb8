"""Nsight Compute's counters and Inductor's code, and the turns that workers take on a card."""

import os
import sys
import tempfile
import threading
import time
from queue import Queue

import pytest
import torch

from tests.measure import chunked
from torch_kband.kernel.plan import Kernel
from torch_kband.measure import profiler
from torch_kband.measure.client import Gate
from torch_kband.measure.inductor_code import trimmed
from torch_kband.measure.protocol import Task
from torch_kband.measure.remote import Remote
from torch_kband.measure.session import TASK_FILE, turn
from torch_kband.region.trace import trace_region

ONCE = chunked.kernel()
TWICE = Kernel(ONCE.source, ONCE.launches * 2)
UNITS = ("sm", "dram", "lts")


def report(*launches):
    lines = ["==PROF== Connected to process 7", '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"']
    for number, (name, duration, *shares) in enumerate(launches):
        lines.append(f'"{number}","{name}","gpu__time_duration.sum","ns","{duration}"')
        for unit, share in zip(UNITS, shares):
            lines.append(f'"{number}","{name}","{unit}__throughput.avg.pct_of_peak_sustained_elapsed","%","{share}"')
    return "\n".join(lines)


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Profiles two kernels with an `ncu` that runs the given Python code."""
    task, folder = chunked.task(chunked.inputs(32), lengths=()), tmp_path / "with spaces"
    folder.mkdir()
    torch.save(task, folder / TASK_FILE)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CUDA_HOME", str(folder))

    def call(code):
        if code is not None:
            (folder / "fake.py").write_text(f"import os, subprocess, sys, time\n{code}\n")
            (folder / "ncu").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{folder}/fake.py" "$@"\n')
            (folder / "ncu").chmod(0o755)
        return profiler.profile([ONCE, TWICE], task.region, str(folder))

    return call


GOOD = report(
    ("chunked", 5, 1, 2, 3), ("chunked", "1,000", 80, 0, 4), ("fill", 9, 9, 9, 9), ("chunked", 3000, 40, 8, 4)
)


@pytest.mark.slow
def test_counters_are_weighted_by_time(profile, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    code = f"""assert "OPENAI_API_KEY" not in os.environ and "--clock-control none" in " ".join(sys.argv)
subprocess.run(sys.argv[sys.argv.index("--metrics") + 2 :], check=True)
print({GOOD!r})"""
    assert profile(code) == [{"sm": 1, "dram": 2, "l2": 3}, {"sm": 50, "dram": 6, "l2": 4}]


@pytest.mark.parametrize(
    "code",
    [
        "print('==ERROR== ERR_NVGPUCTRPERM'); sys.exit(1)",
        "print('==WARNING== No kernels were profiled.')",
        f"print({GOOD.replace('80', 'n/a')!r})",
        f"print({GOOD.replace('80', 'nan')!r})",
        f"print({GOOD[:-60]!r})",
        'sys.stdout.buffer.write(b\'"\\xff\\0\\n"a"\')',
        "time.sleep(600)",
    ],
    ids=["refused", "nothing", "n/a", "nan", "cut short", "binary", "hangs"],
)
def test_a_failure_gives_nothing_and_is_remembered(profile, monkeypatch, code):
    monkeypatch.setattr(profiler, "PROFILE_SECONDS", 1)
    assert profile(code) == profile(f"print({GOOD!r})") == [None, None]


def test_without_the_profiler(profile):
    assert profile(None) == [None, None]


MODULE = """
# kernel path: /tmp/torchinductor/ab/cabc.py
triton_poi_0 = async_compile.triton('triton_poi_0', '''
import triton
@triton_heuristics.pointwise(size_hints={'x': 8}, filename=__file__)
@triton.jit
def triton_poi_0(in_ptr0, XBLOCK : tl.constexpr):
    tl.store(in_ptr0, 1)
''', device_str='cuda')
class Runner:
    def call(self, args):
        arg0_1, = args
        args.clear()
        assert_size_stride(arg0_1, (8, ), (1, ))
        triton_poi_0.run(arg0_1, 8)
        del arg0_1
def benchmark_compiled_module(): ...
"""


def test_inductors_code_is_trimmed():
    kernel = "@triton.jit\ndef triton_poi_0(in_ptr0, XBLOCK: tl.constexpr):\n    tl.store(in_ptr0, 1)"
    assert trimmed(MODULE) == f"{kernel}\n\ndef call(self, args):\n    arg0_1, = args\n    triton_poi_0.run(arg0_1, 8)"
    assert trimmed("int main() {}") is None


@pytest.mark.slow
def test_inductors_code_is_found_on_a_cold_and_on_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.save(Task(trace_region(torch.mm, list(torch.zeros(2, 8, 8))), torch.device("cpu")), tmp_path / TASK_FILE)
    remote, codes = Remote("own cache", ("open_baseline", str(tmp_path)), 60), []
    for _ in range(2):
        codes.append(remote.ask("code")["code"])
        remote.kill()
        assert list(tmp_path.glob("inductor/*/*.py"))
    assert codes[0] == codes[1]
    assert codes[0].startswith("def call(") and "extern_kernels.mm" in codes[0]


def test_gates_take_turns_on_one_card_only(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    heard = Queue()

    def second_gate():
        with turn("first", "another folder", heard.put):
            heard.put({"inside": True})

    with turn("first", "a folder", heard.put), turn("second", "a folder", heard.put):
        threading.Thread(target=second_gate).start()
        assert list(heard.get(timeout=60)) == ["queued_at"]
        assert heard.empty()
    assert [list(heard.get(timeout=60)) for _ in range(2)] == [["waited"], ["inside"]]
    assert sorted(os.listdir(tmp_path)) == [f"kband-{os.getuid()}-{card}.lock" for card in ("first", "second")]


@pytest.mark.parametrize(("queued_at", "patient", "ready"), [(90, True, True), (90, False, False), (110, True, False)])
def test_waiting_for_the_card_moves_only_a_patient_deadline(monkeypatch, queued_at, patient, ready):
    class Worker:
        now = 0

        def __init__(self):
            self.script = [
                (queued_at, {"queued_at": queued_at}),
                (900, {"waited": 900 - queued_at}),
                (905, {"reply": {}}),
            ]

        def send(self, *request):
            pass

        def receive(self, seconds):
            if self.script[0][0] > self.now + seconds:
                self.now += seconds
                return None
            self.now, message = self.script.pop(0)
            return message

    remote, worker = Remote("", (), 1), Worker()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: worker.now)
        patch.setattr(remote, "spawn", lambda: worker)
        assert remote.ready_by(100, patient) == ready


@pytest.mark.gpu
def test_baseline_and_counters_on_a_gpu():
    with Gate(chunked.task(chunked.inputs(512, device="cuda", heads=64), ()), 2, baseline_seconds=300) as gate:
        baseline, trial = gate.baseline(), gate.check(ONCE)
        counters = gate.profile([ONCE, chunked.kernel(grid="in9"), TWICE])
        assert gate.verdict(ONCE, written=True).baseline == "inductor"
    assert (baseline.name, trial.fault) == ("inductor", None)
    assert 0 < baseline.milliseconds < 100 and 0 < trial.milliseconds < 100
    assert "@triton.jit" in baseline.code and "def call(" in baseline.code and "triton_heuristics" not in baseline.code
    if counters == [None] * 3:
        pytest.skip("Nsight Compute is missing or may not read the counters")
    assert counters[1] is None
    assert all(0 < counters[n][name] <= 100 for n in (0, 2) for name in ("sm", "dram", "l2"))
