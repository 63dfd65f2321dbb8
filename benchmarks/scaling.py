"""How kband's time and memory grow at ten times the length, and whether it runs where eager cannot."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks import table
from benchmarks.cases import LINEAR, Case, Size
from benchmarks.compare import ErrorMeasure, compare
from benchmarks.options import make_parser, parse, positive
from benchmarks.reference import float64_rows, relative_error
from benchmarks.results import Cell, ResultFile, aligned, ratio

LONG = ("causal_linear", "forgetting")
GROWTH = 10
RANDOM_ROWS = 28


def _against_sampled_rows(case: Case) -> ErrorMeasure:
    length = case.size.time
    drawn = torch.randint(length, (RANDOM_ROWS,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = sorted({0, length // 2, max(length - 2, 0), length - 1, *drawn})
    truth = float64_rows(case, rows)
    return lambda result: relative_error(result[:, :, rows], truth)


def _measure(workload: str, size: Size, contenders: Sequence[str]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {name: {} for name in contenders}
    compare(workload, size, cells, _against_sampled_rows)
    print(table.details(f"{workload} T={size.time}", cells), flush=True)
    return cells


def _growth(options: argparse.Namespace, file: ResultFile) -> list[list[Any]]:
    rows = []
    for workload in (name for name in options.names if name in LINEAR):
        sizes = options.size, replace(options.size, time=GROWTH * options.time)
        short, long = (_measure(workload, size, ["kband"])["kband"] for size in sizes)
        times = [table.time_of(cell, options.device) for cell in (short, long)]
        ratios = {
            "time_ratio": ratio(times[1], times[0]),
            "memory_ratio": ratio(long.get("peak_mib"), short.get("peak_mib")),
        }
        file.add("growth", workload, ratios | {"short": short, "long": long})
        statuses = [cell.get("failure") or table.kband_status(cell) for cell in (short, long)]
        rows.append([workload, *times, *ratios.values(), long.get("error"), *statuses])
    heading = [f"T={options.time} to {GROWTH}T", "ms", "ms", "x time", "x memory", "error", "status", "status"]
    return [heading, *rows] if rows else []


def _long(options: argparse.Namespace, file: ResultFile) -> list[list[Any]]:
    rows, size = [], replace(options.size, batch=options.long_batch, time=options.long_time)
    for workload in (name for name in options.names if name in LONG):
        cells = _measure(workload, size, ["kband", "eager"])
        file.add("long", workload, {"batch": size.batch, "time": size.time} | cells)
        kband, eager = cells["kband"], cells["eager"]
        figures = [table.time_of(kband, size.device), kband.get("peak_mib"), kband.get("error")]
        status = kband.get("failure") or table.kband_status(kband)
        rows.append([workload, *figures, status, eager.get("failure") or table.time_of(eager, size.device)])
    return [[f"T={size.time}, batch {size.batch}", "ms", "MiB", "error", "status", "eager ms"], *rows] if rows else []


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.scaling", __doc__, "scaling.json")
    parser.add_argument("--only", choices=("growth", "long"), help="run one of the two parts")
    parser.add_argument("--long-time", type=positive, default=65536, help="length in the long part")
    parser.add_argument("--long-batch", type=positive, default=4, help="batch in the long part")
    known = list(dict.fromkeys(LINEAR + LONG))
    options = parse(parser, argv, known)
    if others := [name for name in options.names if name not in known]:
        parser.error(f"no scaling benchmark for {', '.join(others)}; choose from {', '.join(known)}")
    file = ResultFile(options.output, options.size)
    parts = [part for name, part in (("growth", _growth), ("long", _long)) if options.only in (None, name)]
    tables = [aligned(rows) for part in parts if (rows := part(options, file))]
    if not tables:
        parser.error(f"the {options.only} part has none of these workloads")
    print("", file.heading, *tables, f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
