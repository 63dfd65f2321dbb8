"""Cold compiles, side by side: their scheduling, and as a program, the fresh process of one."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import regions_of
from benchmarks.first_call import FirstCall, serve, watching_for_worker
from benchmarks.options import compile_caches
from benchmarks.ordinary.networks import Setup, build
from benchmarks.results import Cell
from benchmarks.timing import timed

Job = tuple[str, str]  # a network and a backend


class ColdCall(FirstCall):
    program = "benchmarks.ordinary.cold"


def kband_cache(folder: Path) -> Path:
    return folder / "kband-cache"


def compile_cold(folders: Mapping[Job, Path], setup: Setup, slots: int, seconds: float) -> dict[Job, Cell]:
    """Each job keeps all its caches in its own folder."""
    waiting, running, cells = list(folders), {}, {}
    with ExitStack() as processes:
        while waiting or running:
            while waiting and len(running) < slots:
                name, backend = job = waiting.pop(0)
                caches = compile_caches(folders[job]) | {"KBAND_CACHE_DIR": str(kband_cache(folders[job]))}
                process = processes.enter_context(ColdCall(**caches))
                process.send(name=name, backend=backend, setup=asdict(setup))
                running[job] = process, time.monotonic() + seconds
            for job, (process, deadline) in list(running.items()):
                if process.finished() or time.monotonic() > deadline:
                    cell = cells[job] = running.pop(job)[0].result(0)
                    print("cold", *job, cell.get("failure") or f"{cell['seconds']:.1f} s", flush=True)
            time.sleep(0.1)
    return cells


def _measure(name: str, backend: str, setup: dict[str, Any]) -> Cell:
    model, inputs = build(name, Setup(**setup))
    cell = watching_for_worker()
    if backend == "kband":
        cell["regions"], cell["seconds"] = timed(lambda: regions_of(model, (), inputs))
    else:
        _, cell["seconds"] = timed(lambda: torch.compile(model, dynamic=False)(**inputs))
    return cell


if __name__ == "__main__":
    serve(Path(sys.argv[1]), _measure)
