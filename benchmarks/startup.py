"""What kband adds to Inductor once the caches are warm: at a process's first call, and at every call."""

import argparse
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks import table
from benchmarks.compare import compare
from benchmarks.first_call import FirstCall
from benchmarks.options import make_parser, parse, positive
from benchmarks.results import Cell, ResultFile, aligned, median

BACKENDS = ("kband", "inductor")


def _first_calls(options: argparse.Namespace, workload: str) -> dict[str, list[Cell]]:
    """One process for each backend fills the caches, one asks kband what it did, and the rest are timed in turns."""
    plan = [("fill", backend) for backend in BACKENDS] + [("explain", "kband")]
    plan += [(backend, backend) for _ in range(options.repeats) for backend in BACKENDS]
    runs: dict[str, list[Cell]] = {}
    with ExitStack() as stack:
        processes = [stack.enter_context(FirstCall()) for _ in plan]
        for process in processes:
            process.wait_for_imports()
        for process, (purpose, backend) in zip(processes, plan):
            process.start(workload, options.size, backend, explain=purpose == "explain")
            run = process.result(options.limit_seconds)
            runs.setdefault(purpose, []).append(run)
            print(f"{workload}, {purpose}, {backend}:", run.get("failure") or f"{run['seconds']:.2f} s", flush=True)
    return runs


def _difference(kband: float | None, inductor: float | None) -> float | None:
    return None if kband is None or inductor is None else kband - inductor


def summarize(runs: dict[str, list[Cell]], cells: dict[str, Cell]) -> dict[str, Any]:
    def seconds(backend: str) -> float | None:
        times = [run["seconds"] for run in runs[backend] if "seconds" in run]
        return statistics.median(times) if times else None

    [explained] = runs["explain"]
    workers = [run["worker_started"] for run in (explained, *runs["kband"]) if "worker_started" in run]
    kband_host, inductor_host = (median(cells[backend], "host_us") for backend in BACKENDS)
    return {
        "kband_s": seconds("kband"),
        "inductor_s": seconds("inductor"),
        "added_s": _difference(seconds("kband"), seconds("inductor")),
        "searched": any(r["trials"] and not r["cached"] for r in explained["regions"])
        if "regions" in explained
        else None,
        "worker": any(workers) if workers else None,
        "kband_us": kband_host,
        "inductor_us": inductor_host,
        "added_us": _difference(kband_host, inductor_host),
        "status": table.kband_status(explained),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.startup", __doc__, "startup.json")
    parser.add_argument("--repeats", type=positive, default=2, help="timed processes for each backend")
    parser.add_argument("--limit-seconds", type=positive, default=900, help="limit for one process")
    options = parse(parser, argv, ["causal_linear", "forgetting"])
    file, rows, notes = ResultFile(options.output, options.size), [], []
    for workload in options.names:
        runs = _first_calls(options, workload)
        cells: dict[str, Cell] = {backend: {} for backend in BACKENDS}
        compare(workload, options.size, cells)
        print(table.details(workload, cells), flush=True)
        summary = summarize(runs, cells)
        file.add("workloads", workload, summary | {"processes": runs, "contenders": cells})
        rows.append([workload, *summary.values()])
        notes += [f"{workload}, {name}: {run['failure']}" for name in runs for run in runs[name] if "failure" in run]
    heading = ["warm start", *(key.replace("_", " ") for key in summary)]
    print("", file.heading, aligned([heading, *rows]), *notes, f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
