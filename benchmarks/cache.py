"""Look-ups among many entries, and how export and import grow with their number. It needs no GPU."""

import argparse
import hashlib
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.options import BUILD, positive
from benchmarks.results import aligned, write_json
from torch_kband.cache.bundles.locations import kept_open
from torch_kband.cache.choice import best
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.record import Record
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.kernel.check import jit_functions
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.settings import Settings

GPU = Fingerprint("NVIDIA H100 80GB HBM3 (132 SMs)", "9.0", "580.95.05", "2.11.0", "3.6.0", "", 2)
SOURCES = Path(__file__).parents[1] / "examples" / "kernels"
LOOK_UPS = 300


def records(count: int, shapes_a_source: int) -> Iterator[Record]:
    """Generated kernels of real size, under made-up keys. Lengths are parameters, so many shapes share a source."""
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.py"))]
    for number in range(count):
        variant = number // shapes_a_source
        source = f"# {variant}\n{sources[variant % len(sources)]}"
        launches = tuple(
            Launch(name, (f"cdiv(in0.shape[2], {1 + number})",), ("in0.stride(1)",) * len(parameters))
            for name, parameters in jit_functions(source).items()
        )
        entry = Entry(Kernel(source, launches), {"rows": 64}, "streamed", milliseconds=1.0, budget_seconds=15.0)
        yield Record(hashlib.sha256(str(number).encode()).hexdigest(), GPU, [entry])


def command(cache_dir: Path, *arguments: object) -> dict[str, float]:
    """In a process of its own, as a user runs it."""

    def cpu_seconds() -> float:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    environment = {name: value for name, value in os.environ.items() if not name.startswith("KBAND_")}
    wall, cpu = time.perf_counter(), cpu_seconds()
    words = [sys.executable, "-m", "torch_kband.cli", "cache", *map(str, arguments), "--json"]
    subprocess.run(words, env=environment | {"KBAND_CACHE_DIR": str(cache_dir)}, stdout=subprocess.DEVNULL, check=True)
    return {"wall_s": time.perf_counter() - wall, "cpu_s": cpu_seconds() - cpu}


def look_ups(settings: Settings, keys: Sequence[str]) -> dict[str, float]:
    """Of a bundle's, the slowest are those that meet a source first, and check its syntax."""
    walls, cpus = [], []
    for key in random.Random(0).choices(keys, k=LOOK_UPS):
        wall, cpu = time.perf_counter(), time.process_time()
        if best(Results(settings, key, GPU).entries(), settings) is None:
            raise RuntimeError(f"the entry {key} is lost")
        walls.append(1e3 * (time.perf_counter() - wall))
        cpus.append(1e3 * (time.process_time() - cpu))
    medians = {"wall_ms": statistics.median(walls), "cpu_ms": statistics.median(cpus)}
    return medians | {"cpu_p95_ms": statistics.quantiles(cpus, n=20)[-1]}


def measure(folder: Path, count: int, shapes_a_source: int) -> dict[str, Any]:
    made, bundle = list(records(count, shapes_a_source)), folder / "kernels.zip"
    Store(folder / "first").merge(made)
    found = {"export": command(folder / "first", "export", bundle)}
    found["import"] = command(folder / "second", "import", bundle, "--trust")
    keys, wall, cpu = [one.region for one in made], time.perf_counter(), time.process_time()
    kept_open(str(bundle), ())
    found["open"] = {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
    found["cache"] = look_ups(Settings(cache_dir=folder / "second"), keys)
    found["bundle"] = look_ups(Settings(cache_dir=folder / "empty", bundles=(str(bundle),)), keys)
    flat = {f"{step} {name}": value for step, values in found.items() for name, value in values.items()}
    return {"entries": count, "MiB": bundle.stat().st_size / 2**20, **flat}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cache", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("counts", nargs="*", type=positive, default=[1, 2500, 5000, 10_000], help="numbers of entries")
    parser.add_argument("--shapes-a-source", type=positive, default=100, help="entries that share one kernel source")
    parser.add_argument("--output", type=Path, default=BUILD / "cache.json", help="the JSON file to write")
    options, columns = parser.parse_args(argv), []
    for count in options.counts:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), count, options.shapes_a_source))
        write_json(options.output, {"shapes_a_source": options.shapes_a_source, "sizes": columns})
    print(aligned([[name, *(column[name] for column in columns)] for name in columns[0]]))
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
