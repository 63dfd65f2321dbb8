"""ResNet-50, ViT, BERT and GPT-2 with kband's default settings, beside Inductor: results, times and cold compiles."""

import argparse
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.compare import release_memory
from benchmarks.options import BUILD, compile_caches, positive
from benchmarks.ordinary import verdicts
from benchmarks.ordinary.cold import compile_cold, kband_cache
from benchmarks.ordinary.networks import NETWORKS, Setup, build
from benchmarks.reference import relative_error
from benchmarks.results import Cell, ResultFile, recording_failure

BACKENDS = ("kband", "inductor")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.ordinary", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default=Setup.dtype, help="of the model")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=device, help="of the model")
    parser.add_argument("--tiny", action="store_true", help="one narrow layer and small inputs, as for a CPU")
    jobs = max((os.cpu_count() or 1) // 2, 1)
    parser.add_argument("--jobs", type=positive, default=jobs, help="cold compiles at once")
    parser.add_argument("--cold-start-seconds", type=positive, default=300, help="limit for one cold process")
    parser.add_argument("--cache-dir", type=Path, default=BUILD / "cache", help="its folder `ordinary` is emptied")
    parser.add_argument("--output", type=Path, default=BUILD / "ordinary.json", help="the JSON file to write")
    options = parser.parse_intermixed_args(argv)
    if unknown := [name for name in options.names if name not in NETWORKS]:
        parser.error(f"unknown model: {', '.join(unknown)}; choose from {', '.join(NETWORKS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    options.names = list(dict.fromkeys(options.names or NETWORKS))
    return options


def _merge_caches(folders: Sequence[Path], into: Path) -> None:
    """Where kband replaces nothing, both backends then load one compiled graph, and not two that were tuned apart."""
    for folder in folders:
        for source, target in zip(compile_caches(folder).values(), compile_caches(into).values()):
            if os.path.isdir(source):
                shutil.copytree(source, target, dirs_exist_ok=True)


def _outputs(model: Callable[..., Any], inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    return tuple(x for x in model(**inputs).values() if isinstance(x, Tensor))


def _measure(name: str, setup: Setup, cells: Mapping[str, Cell], kernels: Path) -> None:
    model, inputs = build(name, setup)
    eager, calls = _outputs(model, inputs), {}
    for backend, cell in cells.items():
        if "failure" in cell:
            continue
        with recording_failure(cell):
            options = {"cache_dir": kernels} if backend == "kband" else None
            call = partial(_outputs, torch.compile(model, backend=backend, dynamic=False, options=options), inputs)
            result, cell["warm_s"] = timing.timed(call)
            cell["difference"], calls[backend] = relative_error(result, eager), call
    samplers = {backend: timing.whole_call_sampler(call, setup.device) for backend, call in calls.items()}
    timing.take_turns(samplers, cells, "call_ms")
    if setup.device == "cuda":
        timing.measure_gpu_times({x: call for x, call in calls.items() if "failure" not in cells[x]}, cells)


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    setup, root = Setup(options.dtype, options.device, options.tiny), options.cache_dir.resolve() / "ordinary"
    shutil.rmtree(root, ignore_errors=True)
    os.environ.update(compile_caches(root / "timing"))
    # A network's two compiles start together, so that they meet the same load.
    folders = {(name, backend): root / f"{name}-{backend}" for name in options.names for backend in BACKENDS}
    cold = compile_cold(folders, setup, options.jobs, options.cold_start_seconds)
    file, found = ResultFile(options.output, setup), {}
    for (name, backend), cell in cold.items():  # now, in case the timing is cut short
        file.add("cold", f"{name}, {backend}", cell.get("seconds", cell.get("failure")))
    _merge_caches([folders[job] for job, cell in cold.items() if "failure" not in cell], root / "timing")
    for name in options.names:
        cells: dict[str, Cell] = {backend: {"cold": cold[name, backend]} for backend in BACKENDS}
        for cell in cells.values():
            cell.update({"failure": cell["cold"]["failure"]} if "failure" in cell["cold"] else {})
        shared: Cell = {}
        with recording_failure(shared), torch.no_grad():
            _measure(name, setup, cells, kband_cache(folders[name, "kband"]))
        cells = {backend: shared | cell for backend, cell in cells.items()}
        found[name] = verdicts.verdict(cells, setup.device, torch.finfo(getattr(torch, setup.dtype)).eps)
        file.add("models", name, found[name] | {"contenders": cells})
        print(verdicts.details(name, cells), flush=True)
        torch.compiler.reset()
        release_memory()
    print("", file.heading, verdicts.overview(found), f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
