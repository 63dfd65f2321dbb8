"""Timing a contender's first call in a fresh process: the handle, and as a program, the process itself."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.cases import Size, build_case
from benchmarks.contenders import enter, explain_regions
from benchmarks.options import compile_caches
from benchmarks.results import Cell, recording_failure, write_json
from benchmarks.timing import timed

WORKER_MODULE = "torch_kband.measure.worker"
TIMED_OUT = "its first call passed the time limit"


class FirstCall:
    """The process imports torch at once, but leaves the GPU alone until `start`, so imports can overlap other work."""

    program = "benchmarks.first_call"

    def __init__(self, empty_compile_caches: bool = False, **environment: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="kband-first-call-"))
        if empty_compile_caches:
            environment |= compile_caches(self._folder)
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", self.program, str(self._folder)],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> "FirstCall":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def wait_for_imports(self) -> None:
        while not (self._folder / "imported").exists() and self._process.poll() is None:
            time.sleep(0.05)

    def start(self, workload: str, size: Size, contender: str, explain: bool = False) -> None:
        self.send(workload=workload, size=asdict(size), contender=contender, explain=explain)

    def send(self, **request: Any) -> None:
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(request).encode())

    def finished(self) -> bool:
        return (self._folder / "result.json").exists() or self._process.poll() is not None

    def result(self, seconds: float) -> Cell:
        """Waits at most `seconds`, then ends the process and its children, which frees their GPU memory."""
        deadline = time.monotonic() + seconds
        while not self.finished() and time.monotonic() < deadline:
            time.sleep(0.05)
        if (self._folder / "result.json").exists():
            cell = json.loads((self._folder / "result.json").read_text())
        elif self._process.poll() is None:
            cell = {"failure": TIMED_OUT}
        else:
            cell = {"failure": f"failed: its process ended with status {self._process.returncode}"}
        if "failure" in cell:
            cell["log"] = (self._folder / "log").read_text(errors="replace")[-4000:]
        self.close()
        return cell

    def close(self) -> None:
        if not self._folder.exists():
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def watching_for_worker() -> Cell:
    cell: Cell = {"worker_started": False}

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.posix_spawn") and WORKER_MODULE in str(arguments[1]):
            cell["worker_started"] = True

    sys.addaudithook(watch)
    return cell


def _tune_in_turns() -> None:
    """Inductor would otherwise choose its products' kernels by times taken beside the other warm-up processes."""
    from torch._inductor.runtime.benchmarking import benchmarker

    lock, benchmark = FileLock(f"{os.environ['TORCHINDUCTOR_CACHE_DIR']}.lock"), benchmarker.benchmark_gpu

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return benchmark(*args, **kwargs)

    benchmarker.benchmark_gpu = in_turn


def _measure(workload: str, size: dict[str, Any], contender: str, explain: bool) -> Cell:
    case = build_case(workload, Size(**size))
    cell = watching_for_worker()
    if contender == "inductor" and case.size.mode != "default":
        _tune_in_turns()
    if explain:
        cell["regions"], cell["seconds"] = timed(lambda: explain_regions(case))
    elif contender in ("inductor", "kband"):
        # torch.compile itself looks the backend up and imports it.
        _, cell["seconds"] = timed(lambda: enter(case, contender).call())
    else:
        _, cell["seconds"] = timed(enter(case, contender).call)
    return cell


def serve(folder: Path, measure: Callable[..., Cell]) -> None:
    import torch._dynamo  # Every contender needs it, so it stays out of the time.

    (folder / "imported").touch()
    if request := sys.stdin.read():
        cell: Cell = {}
        with recording_failure(cell), torch.no_grad():
            cell.update(measure(**json.loads(request)))
        write_json(folder / "result.json", cell)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), _measure)
