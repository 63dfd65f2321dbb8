"""A first call of a model's file in a fresh process, as production would make it: with torch.compile alone."""

import hashlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.first_call import FirstCall, serve, watching_for_worker
from benchmarks.results import Cell
from benchmarks.timing import measure_gpu_times, take_turns, timed, whole_call_sampler


class FileCall(FirstCall):
    program = "benchmarks.file_call"


def _measure(file: str, backend: str, device: str, times_calls: bool) -> Cell:
    module = sys.modules["shipped_model"] = ModuleType("shipped_model")
    sys.path.append(str(Path(file).parent))
    importlib.machinery.SourceFileLoader(module.__name__, file).exec_module(module)
    torch.manual_seed(0)
    model = module.Model(*module.get_init_inputs()).to(device).eval()
    inputs = [x.to(device) if isinstance(x, torch.Tensor) else x for x in module.get_inputs()]
    cell, compiled = watching_for_worker(), []

    def call() -> object:
        if not compiled:  # torch.compile itself looks the backend up and imports it
            compiled.append(torch.compile(model, backend=backend))
        return compiled[0](*inputs)

    result, cell["seconds"] = timed(call)
    # An operator's name is a hash of its region and of its kernel's source and launches.
    cell["kernels"] = sorted(x for x in torch._C._dispatch_get_all_op_names() if x.startswith("kband::region_"))
    outputs = (x.float().cpu().numpy().tobytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
    cell["result"] = hashlib.sha256(b"".join(outputs)).hexdigest()
    if times_calls:
        times: dict[str, Cell] = {backend: {}}  # apart, so that a failure here does not cost the rest
        take_turns({backend: whole_call_sampler(call, device)}, times, "call_ms")
        if device == "cuda":
            measure_gpu_times({backend: call}, times)
        cell["times"] = times[backend]
    return cell


if __name__ == "__main__":
    serve(Path(sys.argv[1]), _measure)
