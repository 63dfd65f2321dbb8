"""Whole transformers models, unedited: kband with `adopt`, against eager, Inductor and FLA."""

import argparse
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_kband
from benchmarks import real_models, timing
from benchmarks.cases import Size
from benchmarks.options import BUILD, compile_caches, kband_cache, positive
from benchmarks.results import Cell, ResultFile, aligned, median, ratio, recording_failure
from torch_kband.backend.adopt.mixers import in_pytorch
from torch_kband.backend.adopt.routes import function_in

# For a training step: the contender to beat, the figure, and by how much.
TARGETS = {
    **dict.fromkeys(("qwen3_next", "kimi_linear"), ("eager", "call_ms", 5.0)),
    "mamba2": ("inductor", "call_ms", 8.0),
    **dict.fromkeys(("mamba", "rwkv", "recurrent_gemma"), ("eager", "call_ms", 20.0)),
    **dict.fromkeys(real_models.ATTENTION, ("inductor", "gpu_ms", 1.2)),
}
MOST_FIRST_SECONDS = 180
FLA_FUNCTIONS = {"qwen3_next": "torch_chunk_gated_delta_rule", "kimi_linear": "chunk_kimi_delta_attention"}
_SLOW_SECONDS = 1.0  # a call that takes longer is not repeated


@contextmanager
def without_fla(name: str, model: nn.Module) -> Iterator[None]:
    """transformers calls FLA wherever it can be imported."""
    with ExitStack() as stack:
        if function := FLA_FUNCTIONS.get(name):
            home = sys.modules[type(model).__module__]
            stack.enter_context(mock.patch.object(home, function, in_pytorch(function_in(getattr(home, function)))))
        yield


def step(model: nn.Module, inputs: dict[str, Tensor], weights: Tensor | None, context: Callable[[], Any]) -> list[Any]:
    """The output, and with `weights` for a loss, the parameters' gradients."""
    with context(), torch.set_grad_enabled(weights is not None):
        out = model(**inputs)[0]
        found = () if weights is None else torch.autograd.grad(out, [*model.parameters()], weights, allow_unused=True)
    return [out.detach(), *found]


def difference(ours: Sequence[Tensor | None], eagers: Sequence[Tensor | None]) -> float | None:
    """Relative RMS, over all the tensors together."""
    pairs = [(x.float(), y.float()) for x, y in zip(ours, eagers) if x is not None and y is not None]
    off, size = (sum(float(x.square().sum()) for x in xs) for xs in ([x - y for x, y in pairs], [y for _, y in pairs]))
    return ratio(off**0.5, size**0.5)


def calls_of(name: str, options: argparse.Namespace, dump: Path) -> dict[str, Callable[[], list[Any]]]:
    torch.manual_seed(0)
    with torch.device(options.device):
        model = real_models.build(name, not options.narrow).to(getattr(torch, options.dtype)).train(not options.prefill)
        inputs = {"input_ids": real_models.token_ids(options.batch, options.time, options.device)}
        if options.padded:
            inputs["attention_mask"] = (torch.arange(options.time) >= 5 * torch.arange(options.batch)[:, None]).long()
        shape = (options.batch, options.time, model.config.hidden_size)
        weights = None if options.prefill else torch.randn(shape, dtype=model.dtype)
    if name not in real_models.ATTENTION and not options.unadopted:
        torch_kband.adopt(model)  # which changes nothing for the other contenders
    plain = partial(without_fla, name, model)
    entrants = {
        "kband": (torch.compile(model, backend="kband", dynamic=False, options={"dump_dir": str(dump)}), nullcontext),
        "eager": (model, plain),
    }
    if options.inductor or options.unadopted or TARGETS[name][0] == "inductor":
        entrants["inductor"] = (torch.compile(model, dynamic=False), nullcontext)
    if name in FLA_FUNCTIONS and options.device == "cuda" and importlib.util.find_spec("fla"):
        entrants["fla"] = (model, nullcontext)
    return {key: partial(step, x, inputs, weights, context) for key, (x, context) in entrants.items()}


def measure(name: str, options: argparse.Namespace) -> dict[str, Cell]:
    torch.compiler.reset()
    dump = options.cache_dir / "models" / name
    shutil.rmtree(dump, ignore_errors=True)
    calls = {key: call for key, call in calls_of(name, options, dump).items() if key not in options.without}
    cells, results, quick = {key: Cell() for key in calls}, {}, {}
    for key, call in calls.items():
        with recording_failure(cells[key]):
            cells[key]["first_seconds"] = timing.timed(call)[1]
            if options.prefill:
                call()  # RWKV rescales its weights in its first call, so the second compiles again
            results[key] = timing.measure_once(call, cells[key], options.device)
            if cells[key]["call_ms"]["median"] < 1e3 * _SLOW_SECONDS:
                quick[key] = call
    for key, result in results.items() if "eager" in results else ():
        cells[key]["output_off_eager"] = difference(result[:1], results["eager"][:1])
        cells[key]["gradients_off_eager"] = difference(result[1:], results["eager"][1:])
    samplers = {key: timing.whole_call_sampler(call, options.device) for key, call in quick.items()}
    timing.take_turns(samplers, cells, "call_ms")
    if options.device == "cuda":
        timing.measure_gpu_times({key: call for key, call in quick.items() if key != "eager"}, cells)
    reports = (json.loads(path.read_text()) for path in sorted(dump.glob("*/6-report.json")))
    fields = ("status", "lowering", "reason", "line", "milliseconds", "cached", "trials", "seconds")
    cells.setdefault("kband", {})["regions"] = [{field: x.get(field) for field in fields} for x in reports]
    return cells


def verdict(name: str, cells: dict[str, Cell]) -> dict[str, Any]:
    baseline, figure, least = TARGETS[name]
    speedup = ratio(median(cells.get(baseline, {}), figure), median(cells["kband"], figure))
    is_met = speedup is not None and speedup >= least and cells["kband"]["first_seconds"] <= MOST_FIRST_SECONDS
    return {"over": baseline, "figure": figure, "speedup": speedup, "target": least, "met": is_met}


def details(name: str, cells: dict[str, Cell]) -> str:
    figures = ("first_seconds", "peak_mib", "output_off_eager", "gradients_off_eager", "failure")
    rows = [[key, median(x, "call_ms"), median(x, "gpu_ms"), *map(x.get, figures)] for key, x in cells.items()]
    regions = [[x["status"], x["lowering"], x["milliseconds"], x["reason"]] for x in cells["kband"]["regions"]]
    return "\n".join([aligned([[name, "call_ms", "gpu_ms", *figures], *rows]), aligned(regions)])


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(real_models.NAMES))
    parser.add_argument("--batch", type=positive, default=2)
    parser.add_argument("--time", type=positive, default=2048)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prefill", action="store_true", help="the forward pass alone, without gradients")
    parser.add_argument("--padded", action="store_true", help="pass a mask with padding on the left")
    parser.add_argument("--narrow", action="store_true", help="32 channels in place of 2048")
    parser.add_argument("--inductor", action="store_true", help="also where it takes many minutes to compile")
    parser.add_argument("--unadopted", action="store_true", help="without `adopt`, beside Inductor; for short lengths")
    parser.add_argument("--without", action="append", default=[], choices=("eager", "inductor", "fla"))
    parser.add_argument("--cache-dir", type=Path, default=BUILD / "cache", help="holds every compile cache")
    parser.add_argument("--output", type=Path, default=BUILD / "models.json", help="the JSON file to write")
    options = parser.parse_intermixed_args(argv)
    if unknown := [name for name in options.names if name not in real_models.NAMES]:
        parser.error(f"unknown model: {', '.join(unknown)}; choose from {', '.join(real_models.NAMES)}")
    options.cache_dir = options.cache_dir.resolve()
    caches = compile_caches(options.cache_dir)
    os.environ.update(caches, KBAND_CACHE_DIR=str(kband_cache(options)), TRITON_CACHE_AUTOTUNING="1")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    heads, dim = (2, 16) if options.narrow else (16, 128)
    size = Size(options.batch, heads, options.time, dim, options.dtype, options.device, not options.prefill)
    file, rows = ResultFile(options.output, size), []
    for name in options.names or real_models.NAMES:
        cells = measure(name, options)
        result = verdict(name, cells)
        file.add("models", name, result | {"contenders": cells})
        rows.append([name, *result.values()])
        print(details(name, cells), flush=True)
    heading = ["model", "over", "figure", "speedup", "training target", "met"]
    print("", file.heading, aligned([heading, *rows]), f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
