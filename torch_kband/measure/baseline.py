"""Inductor's code for the region. The gate's use of Inductor's private API is here alone.

It lives in a worker of its own: it compiles while the search runs, can be killed at its time limit, and outlives a
kernel that crashes the examiner.
"""

import weakref
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch._inductor
from torch._inductor.runtime.benchmarking import benchmarker

from torch_kband.measure import timing
from torch_kband.measure.draws import Draw, Drawer
from torch_kband.measure.protocol import GateError
from torch_kband.measure.reference import tf32
from torch_kband.measure.session import Session, release_memory
from torch_kband.region.run import as_module

_open: weakref.WeakValueDictionary[str, Session] = weakref.WeakValueDictionary()
_benchmark = benchmarker.benchmark_gpu


def _benchmark_in_turn(*args: Any, **kwargs: Any) -> Any:
    """Inductor also times candidates of its own while it compiles."""
    session = _open.get("session")
    with session.device_turn() if session else nullcontext():
        return _benchmark(*args, **kwargs)


# For the life of the worker, because Inductor keeps the method that it first sees.
benchmarker.benchmark_gpu = _benchmark_in_turn  # type: ignore[method-assign]


class Baseline(Session):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        _open["session"] = self
        task = self.task
        torch.compiler.reset()
        with self.device_turn():
            real = None if task.real_inputs is None else [x.to(task.device) for x in task.real_inputs]
            inputs = Drawer(task.region, real, task.device).draw(Draw.FRESH)
            del real
        with tf32(task.region.allow_tf32):
            module = as_module(task.region, task.device)
            compiled: Any = torch._inductor.compile(module, [*inputs], dict(task.inductor_options))
            self.call = partial(compiled, *inputs)
            with self.device_turn():
                with suppress(torch.OutOfMemoryError):
                    # The first call tunes. With CUDA graphs, the second records and the third replays.
                    for _ in range(3):
                        self.call()
                    if self.on_gpu:
                        torch.cuda.synchronize()
                    return
                release_memory()  # what the error's frames held, before the examiner's turn
        raise GateError("Inductor's code does not fit in memory")

    def race(self) -> dict[str, Any]:
        with self.device_turn(), tf32(self.task.region.allow_tf32):
            return {"milliseconds": timing.call_milliseconds(self.call), "baseline": "inductor"}
