"""Times every schedule of a grid for each region, on the GPU, and writes one table a region."""

import argparse
import csv
import itertools
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.ablation.regions import DEVELOPMENT, HELD_OUT
from benchmarks.workloads import make_inputs
from torch_kband.kernel.binding import bind
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.runner import Runner
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.lower.schedule import Schedule
from torch_kband.measure import timing
from torch_kband.measure.compile_pool import CompilePool
from torch_kband.region.trace import trace_region

TABLES = Path(__file__).with_name("tables")
# The plausible middle of each space. Leaving out the hopeless values favours random choice.
GRIDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "streamed": {
        "rows": (64, 128),
        "columns": (32, 64, 128),
        "warps": (4, 8),
        "stages": (2, 3, 4),
        "heads_first": (False, True),
        "max_registers": (None, 168, 128),
    },
    "chunked": {
        "rows": (32, 64, 128),
        "values": (16, 32, 64),
        "warps": (4, 8),
        "stages": (2, 3, 4),
        "segments": (1, 2, 4, 8),
    },
}
_TIMING_MILLISECONDS = 6.0
_AGREEMENT = 0.02  # with the first kernel that runs, which is enough to expose a miscompile


def schedules(space: PairwiseSpace) -> list[Schedule]:
    """The first guesses, then the grid of the first one's lowering."""
    first = space.starts()[0]
    grid = GRIDS[first.lowering]
    points = (replace(first, **dict(zip(grid, values))) for values in itertools.product(*grid.values()))
    return list(dict.fromkeys([*space.starts(), *points]))


def _rows(space: PairwiseSpace, inputs: tuple[torch.Tensor, ...]) -> list[dict[str, Any]]:
    rows, agreed = [], None
    for schedule in schedules(space):
        kernel = space.build(schedule)
        row = asdict(schedule) | {"start": schedule in space.starts(), "kernel": kernel.digest[:8]}
        row |= {name: round(amount) for name, amount in asdict(space.work(schedule)).items()}
        rows.append(row)
        try:
            runner = Runner(kernel, space.region, "cuda")
        except KernelError:
            continue
        result = runner(*inputs)[0].float()
        agreed = result if agreed is None else agreed
        if (result - agreed).norm() <= _AGREEMENT * agreed.norm():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would empty the allocator each time
                graph.capture_begin()
                runner(*inputs)
                graph.capture_end()
            used = runner.loaded[-1]
            row["milliseconds"] = round(timing.gpu_milliseconds(graph.replay, _TIMING_MILLISECONDS), 5)
            row |= asdict(timing.resources(used.registers, used.shared_bytes, used.threads, used.spills))
    return rows


def main() -> None:
    regions = DEVELOPMENT | HELD_OUT
    parser = argparse.ArgumentParser("python -m benchmarks.ablation.tabulate", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(regions)}")
    parser.add_argument("--output", type=Path, default=TABLES, help="the folder to write to")
    options = parser.parse_args()
    if unknown := set(options.names) - set(regions):
        parser.error(f"there is no region {min(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    pool = CompilePool(torch.cuda.get_device_capability(), max(1, len(os.sched_getaffinity(0)) - 1))
    jobs = []
    for name in options.names or regions:
        function, size = regions[name]
        inputs = make_inputs(function, *size)
        space = PairwiseSpace(trace_region(function, inputs))
        calls = [call for schedule in schedules(space) for call in bind(space.build(schedule), space.region).calls]
        jobs.append((name, space, inputs, [pool.submit(call) for call in calls]))
    for name, space, inputs, compiling in jobs:
        for future in compiling:
            future.result()
        rows = _rows(space, inputs)
        with (options.output / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, max(rows, key=len), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        times = [row["milliseconds"] for row in rows if "milliseconds" in row]
        print(f"{name}: {len(times)} of {len(rows)} ran on {torch.cuda.get_device_name()}", flush=True)
    pool.close()


if __name__ == "__main__":
    main()
