"""The LLM search on the workloads, through prompt and reply files: every attempt, and the winners side by side.

Each run replays the replies that are there, measures the new ones, and writes the next prompts.
"""

import argparse
import math
import multiprocessing
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import torch_kband
from benchmarks import timing
from benchmarks.cases import GROUP_OF, GROUPS, Size, build_case
from benchmarks.compare import against_float64
from benchmarks.options import BUILD, make_parser, parse, positive
from benchmarks.results import Cell, ResultFile, aligned, median, ratio, recording_failure

WORKLOADS = [*GROUPS["irregular"], "taylor", "stick_breaking", "matrix_lstm", "normalized_linear"]
UNTAUGHT = ["route_top_experts", "orthogonalize_blocks"]
REPLIES = Path(__file__).with_name("replies")
FULL, PLAIN, BUILT_IN = "taught", "untaught", "built-in"


def _variables(options: argparse.Namespace, variant: str) -> dict[str, str]:
    # The searches share the card, so each ends by its own rule and not by the clock.
    variables = {"KBAND_CACHE_DIR": str(options.cache_dir / f"kband-{variant}"), "KBAND_BUDGET_SECONDS": "600"}
    if variant != BUILT_IN:
        variables |= {
            "KBAND_LLM_EXCHANGES": str(options.exchanges.resolve() / variant),
            "KBAND_LLM_CONCURRENCY": str(options.prompts),
        }
    return variables | ({"KBAND_SKILLS": "off", "KBAND_TECHNIQUES": "off"} if variant == PLAIN else {})


def _search(workload: str, size: Size, variables: dict[str, str]) -> Cell:
    cell: Cell = {}
    with recording_failure(cell), torch.no_grad(), mock.patch.dict(os.environ, variables):
        case = build_case(workload, size)
        [region] = torch_kband.explain(case.fn, *case.inputs).regions
        cell |= asdict(region) | {"source": None}
    return cell


def _attempts(workload: str, variant: str, cell: Cell) -> str:
    llm = cell.get("llm") or {"turns": [], "skills": {}, "baseline_milliseconds": None, "waiting": 0}
    outcome = cell.get("failure") or cell["reason"] or f"replaced, {cell['lowering']}"
    lines = [f"{workload}, {variant}: {outcome}; to beat {llm['baseline_milliseconds']}; {llm['waiting']} waiting"]
    best = math.inf
    for turn in llm["turns"]:
        best = min(best, turn["milliseconds"] or math.inf)
        result = " ".join(turn["fault"].split())[:160] if turn["fault"] else f"{turn['milliseconds'] or 0:.4g} ms"
        lines.append(f"  {turn['name']}: {result}; best so far {best:.4g}")
    return "\n".join(lines + [f"  skill {name}: {speedup}" for name, speedup in llm["skills"].items()])


def _side_by_side(options: argparse.Namespace, workload: str, variants: Sequence[str]) -> dict[str, Cell]:
    case, cells, calls = build_case(workload, options.size), dict[str, Cell](), {}
    error_of = against_float64(case)
    for name in ("inductor", *variants):
        cached = {"cache_dir": options.cache_dir / f"kband-{name}", "search": "off"}
        backend: dict[str, Any] = {} if name == "inductor" else {"backend": "kband", "options": cached}
        with recording_failure(cells.setdefault(name, {})):
            call = partial(torch.compile(case.fn, dynamic=False, **backend), *case.inputs)
            cells[name]["error"], calls[name] = error_of(call()), call
    samplers = {name: timing.whole_call_sampler(call, options.device) for name, call in calls.items()}
    timing.take_turns(samplers, cells, "call_ms")
    if options.device == "cuda":
        timing.measure_gpu_times(calls, cells)
    torch.compiler.reset()
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.llm", __doc__, "llm.json")
    parser.add_argument(
        "--exchanges", type=Path, default=BUILD / "exchanges", help="if missing, it starts from the recorded replies"
    )
    parser.add_argument("--prompts", type=positive, default=2, help="unanswered prompts for each region")
    parser.add_argument("--jobs", type=positive, default=max((os.cpu_count() or 1) // 2, 1), help="searches at a time")
    parser.add_argument("--compare", action="store_true", help="also time the winners against the built-in search")
    options = parse(parser, argv, WORKLOADS)
    if not options.exchanges.exists():
        shutil.copytree(REPLIES, options.exchanges)
    variants = {
        name: [FULL, *[PLAIN] * (name in UNTAUGHT), *[BUILT_IN] * (options.compare and GROUP_OF[name] == "attention")]
        for name in options.names
    }
    file = ResultFile(options.output, options.size)
    jobs = [(name, variant) for name in reversed(options.names) for variant in variants[name]]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        searches = [pool.submit(_search, name, options.size, _variables(options, variant)) for name, variant in jobs]
        for (name, variant), search in zip(jobs, searches):
            file.add(variant, name, search.result())
            print(_attempts(name, variant, search.result()), flush=True)
    rows: list[list[Any]] = [["GPU ms", "inductor", BUILT_IN, FULL, PLAIN, "x inductor", f"x {BUILT_IN}", "error"]]
    for name in options.names if options.compare else ():
        with torch.no_grad():
            cells = _side_by_side(options, name, variants[name])
        file.add("side by side", name, cells)
        inductor, built_in, full, plain = (median(cells.get(column, {}), "gpu_ms") for column in rows[0][1:5])
        speedups = ratio(inductor, full), ratio(built_in, full)
        rows.append([name, inductor, built_in, full, plain, *speedups, cells[FULL].get("error")])
    print("", file.heading, aligned(rows) if options.compare else "", f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
