"""Time eager, Inductor, the expert and kband side by side."""

import argparse
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from benchmarks import table, warmup
from benchmarks.cases import GROUPS
from benchmarks.compare import compare
from benchmarks.contenders import contenders_of, reason_to_skip
from benchmarks.first_call import TIMED_OUT, FirstCall
from benchmarks.options import kband_cache, make_parser, parse, positive
from benchmarks.results import Cell, ResultFile


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser("benchmarks", __doc__, "results.json")
    warmup.add_options(parser)
    parser.add_argument("--no-warmup", action="store_true", help="start no warm-up; use what an earlier one left")
    parser.add_argument("--no-cold-start", action="store_true", help="let kband search inside the timing process")
    parser.add_argument("--keep-kband-cache", action="store_true", help="do not empty kband's cache first")
    parser.add_argument("--cold-start-seconds", type=positive, default=900, help="limit for one first call of kband")
    return parse(parser, argv, GROUPS)


def _cold_processes() -> Iterator[FirstCall]:
    """Each one does its imports while the one before it works."""
    with ExitStack() as processes:
        upcoming = processes.enter_context(FirstCall(empty_compile_caches=True))
        while True:
            current, upcoming = upcoming, processes.enter_context(FirstCall(empty_compile_caches=True))
            yield current


def _opening_cell(options: argparse.Namespace, workload: str, contender: str, cold: Iterator[FirstCall]) -> Cell:
    """What is known before the timing: a reason to skip, or a first call from another process."""
    if reason := reason_to_skip(workload, contender, options.device, options.compile_loops):
        return {"failure": f"skipped: {reason}"}
    if contender == "kband" and not options.no_cold_start:
        process = next(cold)
        process.start(workload, options.size, contender, explain=True)
        first = process.result(options.cold_start_seconds) | {"caches": "empty"}
        return {"first_call": first} | ({"failure": first["failure"]} if "failure" in first else {})
    first = warmup.recorded_first_call(options, warmup.Job(workload, contender, options.size)) or {}
    if first.get("failure") == TIMED_OUT:
        return {"failure": "skipped: the warm-up ended before it had compiled"}
    # Any other failure gets another try here: it may have come from sharing the card's memory.
    return {"first_call": first} if "seconds" in first else {}


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    if not options.no_warmup:
        warmup.warm_up(options, [options.size])
    if "kband" in options.contenders and not options.keep_kband_cache:
        shutil.rmtree(kband_cache(options), ignore_errors=True)
    file, results = ResultFile(options.output, options.size), {}
    with closing(_cold_processes()) as cold:
        for workload in options.names:
            names = contenders_of(workload, options.contenders)
            cells = results[workload] = {name: _opening_cell(options, workload, name, cold) for name in names}
            compare(workload, options.size, cells)
            file.content["geometric_means"] = table.geometric_means(results, options.device)
            file.add("workloads", workload, table.standings(cells, options.device) | {"contenders": cells})
            print(table.details(workload, cells), flush=True)
    print(f"\n{file.heading}\n{table.overview(results, options.device)}\nWrote {options.output}")


if __name__ == "__main__":
    main()
