"""Random lengths through one function: Dynamo's compiles, the error, stalls, and the price of run-time sizes."""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import torch_kband
from benchmarks import workloads
from benchmarks.cases import Size
from benchmarks.options import make_parser, parse, positive
from benchmarks.results import Cell, ResultFile, aligned, median
from benchmarks.timing import measure_gpu_times, take_turns, timed, whole_call_sampler

LONGEST_WITH_GRADIENTS = 256  # that are checked. Eager's backward pass takes quadratic time
Inputs = Sequence[torch.Tensor]


def _inputs(function: Callable[..., Any], size: Size, trains: bool) -> list[torch.Tensor]:
    torch.manual_seed(0)
    dtype = getattr(torch, size.dtype)
    drawn = workloads.make_inputs(function, size.batch, size.heads, size.time, size.dim, dtype, size.device)
    return [x.requires_grad_(trains) for x in drawn]


def _prefix(tensors: Inputs, like: Inputs) -> list[torch.Tensor]:
    cut = (x.detach()[tuple(map(slice, other.shape))] for x, other in zip(tensors, like))
    return [
        x.clone(memory_format=torch.contiguous_format).requires_grad_(y.requires_grad) for x, y in zip(cut, tensors)
    ]


def _step(function: Callable[..., Any], inputs: Inputs) -> list[torch.Tensor]:
    """The sequence that it returns, then any gradients."""
    out = tree_leaves(function(*inputs))[0]
    return [out, *(torch.autograd.grad(out, inputs, out.detach()) if out.requires_grad else ())]


def _error(ours: torch.Tensor, eager: torch.Tensor) -> float:
    ours, eager = ours.detach().double(), eager.detach().double()
    return float(((ours - eager).norm() / eager.norm().clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf))


def _compiles() -> int:
    return sum(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())


def _marked(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch_kband.op(function) if function in workloads.RECURRENCE.values() else function


def _lengths(function: Callable[..., Any], compiled: Callable[..., Any], options: argparse.Namespace) -> Cell:
    """The first length is that of the race, which then finds its static kernel in the cache."""
    generator, size = random.Random(options.seed), replace(options.size, time=max(options.longest, options.time))
    longest, calls = _inputs(function, size, options.backward), []
    with torch.no_grad():  # the loops are causal, so one eager call holds the result of every shorter one
        whole = _step(function, longest) if function in workloads.RECURRENCE.values() else None
    for length in [options.time, *(generator.randint(1, options.longest) for _ in range(options.count))]:
        inputs = _prefix(longest, _inputs(function, replace(size, time=length, device="meta"), False))
        before = _compiles()
        results, seconds = timed(partial(_step, compiled, inputs))
        with torch.set_grad_enabled(options.backward and length <= LONGEST_WITH_GRADIENTS):
            expected = _prefix(whole, results) if whole and not torch.is_grad_enabled() else _step(function, inputs)
        error = max(map(_error, results, expected))
        calls.append({"length": length, "seconds": seconds, "compiles": _compiles() - before, "error": error})
    later = sorted(call["seconds"] * 1e3 for call in calls if not call["compiles"]) or [None]
    return {
        "compiles": sum(call["compiles"] for call in calls),
        "compile_seconds": sum(call["seconds"] for call in calls if call["compiles"]),
        "worst_error": max(call["error"] for call in calls),
        "slowest_first_call_ms": later[-1],
        "median_first_call_ms": later[len(later) // 2],
        "calls": calls,
    }


def _race(function: Callable[..., Any], dynamic: Callable[..., Any], options: argparse.Namespace) -> dict[str, Cell]:
    op, inputs = _marked(function), _inputs(function, options.size, options.backward)
    static = torch.compile(lambda *args: op(*args), backend="kband", dynamic=False)
    calls = {"dynamic": partial(_step, dynamic, inputs), "static": partial(_step, static, inputs)}
    cells: dict[str, Cell] = {name: {} for name in calls}
    for call in calls.values():
        call()
    take_turns({name: whole_call_sampler(call, options.device) for name, call in calls.items()}, cells, "call_ms")
    if options.device == "cuda":
        measure_gpu_times(calls, cells)
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.lengths", __doc__, "lengths.json")
    parser.add_argument("--count", type=positive, default=100, help="of random lengths")
    parser.add_argument("--longest", type=positive, default=8192, help="of them")
    parser.add_argument("--seed", type=int, default=0, help="of the lengths")
    options = parse(parser, argv, ["gated_delta"])
    mixers = workloads.ATTENTION | workloads.RECURRENCE
    if others := [name for name in options.names if name not in mixers]:
        parser.error(f"no sequence in {', '.join(others)}; choose from {', '.join(mixers)}")
    file = ResultFile(options.output, options.size)
    figures = ("compiles", "compile_seconds", "worst_error", "slowest_first_call_ms", "median_first_call_ms")
    heading = ["compiles", "their s", "worst error", "slowest new length ms", "median ms"]
    rows: list[list[Any]] = [["", *heading, f"T={options.time} GPU ms", "static", "call ms", "static"]]
    for name in options.names:
        torch._dynamo.reset()
        function = mixers[name]
        compiled = torch.compile(_marked(function), backend="kband")
        cell = _lengths(function, compiled, options)
        cell |= _race(function, compiled, options)
        file.add("workloads", name, cell)
        times = (median(cell[kind], key) for key in ("gpu_ms", "call_ms") for kind in ("dynamic", "static"))
        rows.append([name, *(cell[figure] for figure in figures), *times])
    print(file.heading, aligned(rows), f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
