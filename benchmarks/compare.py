"""Measuring the contenders of one workload side by side."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import Case, Size, build_case
from benchmarks.contenders import enter, explain_regions
from benchmarks.reference import float64_result, relative_error
from benchmarks.results import Cell, recording_failure

ErrorMeasure = Callable[[Any], float]


def against_float64(case: Case) -> ErrorMeasure:
    truth = float64_result(case)
    return lambda result: relative_error(result, truth)


def compare(
    workload: str, size: Size, cells: Mapping[str, Cell], judge: Callable[[Case], ErrorMeasure] = against_float64
) -> None:
    """Fills the cell of each contender that has not failed or been skipped already."""
    shared: Cell = {}
    with recording_failure(shared), torch.no_grad():
        _measure(build_case(workload, size), cells, judge)
    for cell in cells.values():
        if "failure" not in cell:
            cell.update(shared)
    torch.compiler.reset()
    _release_memory()


def _release_memory() -> None:
    gc.collect()
    # After a fault on the device even this raises, and the cells have said so already.
    with recording_failure({}):
        torch.cuda.empty_cache()


def _measure(case: Case, cells: Mapping[str, Cell], judge: Callable[[Case], ErrorMeasure]) -> None:
    device = case.size.device
    calls, outputs = {}, {}
    for name, cell in cells.items():
        if "failure" in cell:
            continue
        with recording_failure(cell):
            seconds = 0.0
            if name == "kband":
                cell["regions"], seconds = timing.timed(lambda: explain_regions(case))
            entrant = enter(case, name)
            output, call_seconds = timing.timed(entrant.call)
            cell.setdefault("first_call", {"seconds": seconds or call_seconds, "caches": "shared"})
            if device == "cuda":
                cell["peak_mib"] = timing.peak_bytes(entrant.call) / 2**20
            calls[name], outputs[name] = entrant.call, entrant.to_workload_layout(output)

    if outputs:
        _record_errors(case, outputs, cells, judge)
    outputs.clear()
    _release_memory()
    timing.take_turns({name: timing.whole_call_sampler(call, device) for name, call in calls.items()}, cells, "call_ms")
    if device == "cuda":
        timing.take_turns({name: timing.host_sampler(call) for name, call in calls.items()}, cells, "host_us")
        timing.measure_gpu_times({name: call for name, call in calls.items() if "failure" not in cells[name]}, cells)


def _record_errors(
    case: Case, outputs: Mapping[str, Any], cells: Mapping[str, Cell], judge: Callable[[Case], ErrorMeasure]
) -> None:
    reference: Cell = {}
    with recording_failure(reference):
        error_of = judge(case)
    for name, output in outputs.items():
        if reference:
            cells[name]["no_reference"] = reference["failure"]
            continue
        with recording_failure(cells[name]):
            cells[name]["error"] = error_of(output)
