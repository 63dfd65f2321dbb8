"""Measuring the contenders of one workload side by side."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import LINEAR, VECTOR_STATE, Case, Size, build_case
from benchmarks.contenders import enter, explain_regions, kind_of
from benchmarks.reference import float64_result, relative_error
from benchmarks.results import Cell, recording_failure

ErrorMeasure = Callable[[Any], float]


# Enough for eager to load its kernels before the one call that is timed.
REHEARSED_STEPS = 4


def against_float64(case: Case) -> ErrorMeasure:
    truth = float64_result(case)
    return lambda result: relative_error(result, truth)


def compare(
    workload: str,
    size: Size,
    cells: Mapping[str, Cell],
    judge: Callable[[Case], ErrorMeasure] = against_float64,
    build: Callable[[str, Size], Case] = build_case,
) -> None:
    """Fills the cell of each contender that has not failed or been skipped already."""
    shared: Cell = {}
    with recording_failure(shared), torch.no_grad():
        _measure(build(workload, size), cells, judge)
    for cell in cells.values():
        if "failure" not in cell:
            cell.update(shared)
    torch.compiler.reset()
    release_memory()


def release_memory() -> None:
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
            if name == "eager" and case.is_long_loop:
                enter(build_case(case.name, replace(case.size, time=REHEARSED_STEPS)), name).call()
                outputs[name] = timing.measure_once(enter(case, name).call, cell, device)
                continue
            seconds = _find_regions(case, cell) if name == "kband" else 0.0
            if "failure" in cell:
                continue
            entrant = enter(case, name)
            output, call_seconds = timing.timed(entrant.call)
            cell.setdefault("first_call", {"seconds": seconds or call_seconds, "caches": "shared"})
            if device == "cuda":
                cell["peak_mib"] = timing.peak_bytes(entrant.call) / 2**20
            calls[name], outputs[name] = entrant.call, entrant.to_workload_layout(output)

    if case.name in (*LINEAR, *VECTOR_STATE) and not case.size.backward:
        _record_floors(case, outputs, cells)
    if case.is_long_loop and "eager" in outputs:
        _record_errors_against_eager(case, outputs, cells)
    elif outputs:
        _record_errors(case, outputs, cells, judge)
    outputs.clear()
    release_memory()
    timing.take_turns({name: timing.whole_call_sampler(call, device) for name, call in calls.items()}, cells, "call_ms")
    if device == "cuda":
        timing.take_turns({name: timing.host_sampler(call) for name, call in calls.items()}, cells, "host_us")
        timing.measure_gpu_times({name: call for name, call in calls.items() if "failure" not in cells[name]}, cells)


def _find_regions(case: Case, cell: Cell) -> float:
    """The seconds that it took, which are none if a first call in another process has found them."""
    first = cell.get("first_call", {})
    if "regions" in first:
        cell["regions"], seconds = first["regions"], 0.0
    else:
        cell["regions"], seconds = timing.timed(lambda: explain_regions(case))
    if case.is_long_loop and not any(region["status"] == "replaced" for region in cell["regions"]):
        cell["failure"] = "skipped: the loop was not replaced, so it runs as in eager"
    return seconds


def _record_floors(case: Case, outputs: Mapping[str, Any], cells: Mapping[str, Cell]) -> None:
    for name, output in outputs.items():
        if kind_of(name) != "expert":  # experts get other inputs
            with recording_failure(cells[name]):
                tensors = [*case.inputs, *(output if isinstance(output, tuple) else [output])]
                cells[name]["floor_ms"] = sum(x.nbytes for x in tensors) / timing.copy_bandwidth(case.size.device)


def _record_errors_against_eager(case: Case, outputs: Mapping[str, Any], cells: Mapping[str, Cell]) -> None:
    """Its state is in float32, and a run in float64 would take longer than all the timing."""
    others = {name: output for name, output in outputs.items() if name != "eager"}
    _record_errors(case, others, cells, lambda _: lambda result: relative_error(result, outputs["eager"]))
    for name in others:
        cells[name]["error_against"] = "eager"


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
