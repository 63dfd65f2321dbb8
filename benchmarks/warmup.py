"""Compile Inductor and the experts in parallel processes, into the caches that the timing process reads."""

import argparse
import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import GROUPS, MODES, Size
from benchmarks.contenders import KINDS, contenders_of, reason_to_skip
from benchmarks.first_call import TIMED_OUT, FirstCall
from benchmarks.options import AXES, make_parser, parse, positive
from benchmarks.results import Cell, write_json

# Inductor's code stores the score matrices, several gigabytes each at the default size.
MOST_INDUCTOR_PROCESSES = 4


class Job(NamedTuple):
    workload: str
    contender: str
    size: Size


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--contenders", type=_kinds, default=",".join(KINDS), metavar="A,B", help="who runs, separated by commas"
    )
    parser.add_argument("--mode", choices=MODES, default=Size.mode, help="of kband and Inductor alike")
    parser.add_argument("--compile-loops", action="store_true", help="also give token loops to Inductor")
    parser.add_argument("--jobs", type=positive, default=os.cpu_count() or 1, help="processes in the warm-up")
    parser.add_argument("--warmup-seconds", type=positive, default=600, help="limit for the whole warm-up")


def _kinds(text: str) -> list[str]:
    if unknown := [kind for kind in text.split(",") if kind not in KINDS]:
        raise argparse.ArgumentTypeError(f"unknown contender: {', '.join(unknown)}; choose from {', '.join(KINDS)}")
    return text.split(",")


def _size_changes(text: str) -> dict[str, int]:
    pairs = [part.partition("=")[::2] for part in text.split(",")]
    if unknown := [axis for axis, _ in pairs if axis not in AXES]:
        raise argparse.ArgumentTypeError(f"unknown axis: {', '.join(unknown)}; choose from {', '.join(AXES)}")
    return {axis: positive(number) for axis, number in pairs}


def _record_path(options: argparse.Namespace, job: Job) -> Path:
    return options.cache_dir / "warmup" / str(job.size) / f"{job.workload}.{job.contender}.json"


def recorded_first_call(options: argparse.Namespace, job: Job) -> Cell | None:
    path = _record_path(options, job)
    return json.loads(path.read_text()) if path.exists() else None


def _jobs_to_do(options: argparse.Namespace, sizes: Sequence[Size]) -> list[Job]:
    jobs = [
        Job(workload, contender, size)
        for size in dict.fromkeys(sizes)
        for workload in options.names
        for contender in contenders_of(workload, {"inductor", "expert"} & set(options.contenders))
        if not reason_to_skip(workload, contender, options.device, options.compile_loops)
        and "seconds" not in (recorded_first_call(options, Job(workload, contender, size)) or {})
    ]
    # The long jobs first: the transformer, then the experts, which autotune, the chunked ones longest.
    return sorted(
        jobs, key=lambda job: (job.workload != "transformer", job.contender == "inductor", "recurrent" in job.contender)
    )


def _next_job(waiting: list[Job], running: list[Job], slots: int) -> Job | None:
    if len(running) >= slots:
        return None
    inductor_fits = sum(job.contender == "inductor" for job in running) < MOST_INDUCTOR_PROCESSES
    experts_running = sum(job.contender != "inductor" for job in running)
    # Inductor's jobs run in waves, so the experts leave them their places until the last wave has begun.
    inductor_waits = any(job.contender == "inductor" for job in waiting)
    expert_fits = not inductor_waits or experts_running < slots - MOST_INDUCTOR_PROCESSES
    return next((job for job in waiting if (inductor_fits if job.contender == "inductor" else expert_fits)), None)


def warm_up(options: argparse.Namespace, sizes: Sequence[Size]) -> None:
    """Runs the first calls that have no record yet. One that is cut short resumes from the caches next time."""
    waiting, running = _jobs_to_do(options, sizes), {}
    deadline = time.monotonic() + options.warmup_seconds
    # To tune a product, Inductor compiles dozens of kernels.
    threads = 1 if options.mode == "default" else max(1, (os.cpu_count() or 1) // MOST_INDUCTOR_PROCESSES)

    def record(job: Job, cell: Cell) -> None:
        write_json(_record_path(options, job), cell | {"caches": "warm-up"})
        print("warm-up", *job, cell.get("failure") or f"{cell['seconds']:.1f} s", flush=True)

    with ExitStack() as processes:
        while (waiting or running) and time.monotonic() < deadline:
            while job := _next_job(waiting, list(running), options.jobs):
                waiting.remove(job)
                running[job] = processes.enter_context(FirstCall(TORCHINDUCTOR_COMPILE_THREADS=str(threads)))
                running[job].start(job.workload, job.size, job.contender)
            for job in [job for job, process in running.items() if process.finished()]:
                record(job, running.pop(job).result(0))
            time.sleep(0.1)
        for job, process in running.items():
            record(job, process.result(0))
    for job in waiting:
        record(job, {"failure": TIMED_OUT})


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.warmup", __doc__, output=None)
    add_options(parser)
    parser.add_argument(
        "--also",
        type=_size_changes,
        action="append",
        default=[],
        metavar="AXIS=N,...",
        help="one more size; repeatable",
    )
    options = parse(parser, argv, GROUPS)
    warm_up(options, [options.size, *(replace(options.size, **changes) for changes in options.also)])


if __name__ == "__main__":
    main()
