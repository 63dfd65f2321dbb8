"""Precompile a model and export it. Then, in new processes with an empty cache and no search: the same kernels, their
speed, and the seconds added to Inductor's start. Exits with 1 if a step fails or the kernels differ.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks.file_call import FileCall
from benchmarks.options import BUILD, compile_caches, positive
from benchmarks.results import Cell, aligned, median, write_json

MODEL = Path(__file__).parents[1] / "examples" / "gated_layer.py"
# Each with its backend. The first runs where the search ran, and the others where only the bundle is.
RUNS = {"searched": "kband", "shipped": "kband", "inductor": "inductor"}


def _kband(environment: dict[str, str], *arguments: object) -> Any:
    command = [sys.executable, "-m", "torch_kband.cli", *map(str, arguments), "--json"]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"kband {arguments[0]} ended with status {done.returncode}\n{done.stdout[-4000:]}")
    return json.loads(done.stdout)


def _measure(options: argparse.Namespace, folder: Path, content: dict[str, Any]) -> None:
    bundle, empty, runs = folder / "kernels.zip", folder / "production" / "kband", content["runs"]
    common = {"KBAND_INTERPRET": str(int(options.device == "cpu")), "KBAND_BUNDLES": "", "KBAND_CAPTURE_DIR": ""}
    build = common | compile_caches(folder / "build") | {"KBAND_CACHE_DIR": str(folder / "build" / "kband")}
    warm = {"KBAND_SEARCH": "off", "KBAND_STRICT": "1"}
    production = common | warm | compile_caches(folder / "production")
    production |= {"KBAND_CACHE_DIR": str(empty), "KBAND_BUNDLES": str(bundle)}
    # The first processes fill Triton's and Inductor's caches, side by side. Each later one has the GPU to itself.
    plan = [["shipped", "inductor"], ["searched"], *([name] for _ in range(options.repeats) for name in [*RUNS][1:])]
    with ExitStack() as stack:
        turns = [
            {name: stack.enter_context(FileCall(**(build | warm if name == "searched" else production))) for name in x}
            for x in plan
        ]
        started = time.monotonic()
        content["regions"] = _kband(build, "precompile", options.file)["regions"]
        content["precompile_s"] = time.monotonic() - started
        for region in content["regions"]:
            print(f"{region['status']} after {region['trials']} trials: {region['reason'] or region['lowering']}")
        content["bundle"] = _kband(build, "cache", "export", bundle)
        for number, turn in enumerate(turns):
            for name, process in turn.items():
                process.wait_for_imports()
                request = {"backend": RUNS[name], "device": options.device, "times_calls": 0 < number < 4}
                process.send(file=str(options.file), **request)
            for name, process in turn.items():
                label = name if number else f"{name}, cold"
                runs.setdefault(label, []).append(run := process.result(options.limit_seconds))
                print(f"{label}:", f"{run['failure']}\n{run['log']}" if "failure" in run else _told(run), flush=True)
                write_json(options.output, content)
    content["cache_stayed_empty"] = not any(empty.rglob("*"))


def _told(run: Cell) -> str:
    times = (f", {key} {value:.4g}" for key in ("call_ms", "gpu_ms") if (value := median(run.get("times", {}), key)))
    return f"first call {run['seconds']:.2f} s{''.join(times)}, kernels {run['kernels']}"


def summarize(content: dict[str, Any]) -> dict[str, Any]:
    runs = content["runs"]
    [searched], shipped = runs["searched"], [*runs["shipped, cold"], *runs["shipped"]]
    starts = {name: statistics.median(run["seconds"] for run in runs[name]) for name in runs}
    return {
        "kernels": len(searched["kernels"]),
        "same kernels": all(run["kernels"] == searched["kernels"] for run in shipped),
        "same result, bit for bit": all(run["result"] == searched["result"] for run in shipped),
        "no search and no gate": content["cache_stayed_empty"] and not any(run["worker_started"] for run in shipped),
        "precompile, s": content["precompile_s"],
        "bundle, bytes": content["bundle"]["bytes"],
        **{f"{name}: {key}": median(runs[name][0]["times"], key) for key in ("gpu_ms", "call_ms") for name in RUNS},
        **{f"{name}: first call, s": seconds for name, seconds in starts.items()},
        "added to Inductor's start, s": starts["shipped"] - starts["inductor"],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.shipping", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, default=MODEL, help="a model in KernelBench's convention")
    parser.add_argument("--repeats", type=positive, default=2, help="timed processes for each backend")
    parser.add_argument("--limit-seconds", type=positive, default=900, help="limit for one first call")
    parser.add_argument("--output", type=Path, default=BUILD / "shipping.json", help="the JSON file to write")
    options = parser.parse_args(argv)
    options.file, options.device = options.file.absolute(), "cuda" if torch.cuda.is_available() else "cpu"
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU, interpreted"
    content: dict[str, Any] = {"card": card, "torch": torch.__version__, "file": options.file.name, "runs": {}}
    with tempfile.TemporaryDirectory(prefix="kband-shipping-") as folder:
        _measure(options, Path(folder), content)
    if any("failure" in run for runs in content["runs"].values() for run in runs):
        sys.exit(f"A process failed. Wrote {options.output}")
    summary = content["summary"] = summarize(content)
    write_json(options.output, content)
    print("", f"{card}, {options.file.name}", aligned([*summary.items()]), f"Wrote {options.output}", sep="\n")
    if not (summary["kernels"] and summary["same kernels"] and summary["no search and no gate"]):
        sys.exit(1)


if __name__ == "__main__":
    main()
