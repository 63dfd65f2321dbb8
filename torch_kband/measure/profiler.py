"""How much of the card's throughput kernels use, from Nsight Compute's counters."""

import csv
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch_kband.kernel.binding import bind
from torch_kband.kernel.plan import Kernel
from torch_kband.measure.environment import child_environment
from torch_kband.region.graph import Region

PROFILE_SECONDS = 120.0

_UNITS = {"sm": "sm", "dram": "dram", "l2": "lts"}
_COUNTERS = {name: f"{unit}__throughput.avg.pct_of_peak_sustained_elapsed" for name, unit in _UNITS.items()}
_DURATION = "gpu__time_duration.sum"
_CHILD = "torch_kband.measure.profiled"

_failed: set[str] = set()  # the programs that have failed in this process


def find_program() -> str | None:
    return shutil.which("ncu") or shutil.which("ncu", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")


def profile(kernels: Sequence[Kernel], region: Region, folder: str) -> list[dict[str, float] | None]:
    """The kernels must compile. `folder` is an open gate's."""
    program = find_program()
    launches = [[call.function for call in bind(kernel, region).calls] for kernel in kernels]
    if program is None or program in _failed or not any(launches):
        return [None] * len(kernels)
    try:
        counts = iter(_parse(_run(program, kernels, folder), [name for names in launches for name in names]))
        return [_weighted([next(counts) for _ in names]) if names else None for names in launches]
    except (OSError, subprocess.SubprocessError, csv.Error, KeyError, ValueError):
        _failed.add(program)
        return [None] * len(kernels)


def _run(program: str, kernels: Sequence[Kernel], folder: str) -> str:
    with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".json") as file, tempfile.TemporaryFile() as report:
        json.dump([kernel.to_dict() for kernel in kernels], file)
        file.flush()
        command = [program, "--csv", "--clock-control", "none", "--profile-from-start", "off", "--print-units", "base"]
        command += ["--metrics", ",".join([*_COUNTERS.values(), _DURATION])]
        command += [sys.executable, "-m", _CHILD, folder, file.name, str(math.ceil(PROFILE_SECONDS))]
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=report,
            stderr=subprocess.DEVNULL,
            env=child_environment() | {"LC_ALL": "C"},
            start_new_session=True,
        )
        try:
            if process.wait(PROFILE_SECONDS):
                raise subprocess.CalledProcessError(process.returncode, Path(program).name)
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        report.seek(0)
        return report.read().decode(errors="replace")


def _parse(report: str, functions: list[str]) -> list[dict[str, float]]:
    """The counters of each launch, in order."""
    launches: dict[tuple[str, str], dict[str, float]] = {}
    for row in csv.DictReader((line for line in report.splitlines() if line.startswith('"')), restval=""):
        if row["Kernel Name"] in functions and row["Metric Name"] in (*_COUNTERS.values(), _DURATION):
            value = float(row["Metric Value"].replace(",", ""))
            if not 0 <= value < math.inf:
                raise ValueError(f"a counter reads {value}")
            launches.setdefault((row["ID"], row["Kernel Name"]), {})[row["Metric Name"]] = value
    if [name for _, name in launches] != functions:
        raise ValueError("the report does not list the launches that were made")
    return list(launches.values())


def _weighted(launches: list[dict[str, float]]) -> dict[str, float]:
    total = sum(launch[_DURATION] for launch in launches)
    if not total:
        raise ValueError("the launches took no time")
    return {name: sum(x[counter] * x[_DURATION] for x in launches) / total for name, counter in _COUNTERS.items()}
