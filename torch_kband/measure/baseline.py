"""Inductor's code for the region. The gate's use of Inductor's private API is here alone.

It lives in a worker of its own: it compiles while the search runs, can be killed at its time limit, and outlives a
kernel that crashes the examiner.
"""

import weakref
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker

from torch_kband.measure import timing
from torch_kband.measure.inductor_code import trimmed
from torch_kband.measure.protocol import GateError
from torch_kband.measure.reference import tf32
from torch_kband.measure.session import Session, Tell, release_memory
from torch_kband.region.graph import Region
from torch_kband.region.run import as_module

_MOST_CHARACTERS = 200_000  # of code in one reply

_open: weakref.WeakValueDictionary[str, Session] = weakref.WeakValueDictionary()
_benchmark = benchmarker.benchmark_gpu


def _benchmark_in_turn(*args: Any, **kwargs: Any) -> Any:
    """Inductor also times candidates of its own while it compiles."""
    session = _open.get("session")
    with session.device_turn() if session else nullcontext():
        return _benchmark(*args, **kwargs)


# For the life of the worker, because Inductor keeps the method that it first sees.
benchmarker.benchmark_gpu = _benchmark_in_turn  # type: ignore[method-assign]


class InductorSession(Session):
    def __init__(self, folder: str, tell: Tell, region: Region | None = None) -> None:
        """`region` is a shorter one that stands in for the task's."""
        super().__init__(folder, tell)
        _open["session"] = self
        task = self.task
        torch.compiler.reset()
        with self.device_turn():
            inputs = self.fresh_inputs(region)
        self.modules: list[str] = []  # as Inductor generates them, or finds them in its cache
        with tf32(task.region.allow_tf32):
            module = as_module(region or task.region, task.device)
            with mock.patch.object(GraphLowering, "save_output_code", self.modules.append, create=True):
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

    def code(self) -> dict[str, Any]:
        code = trimmed(self.modules[-1]) if self.modules else None
        return {"code": code and code[:_MOST_CHARACTERS]}

    def describe(self) -> dict[str, Any]:
        with self.device_turn(), tf32(self.task.region.allow_tf32):
            milliseconds = timing.queued_milliseconds(self.call)
        return {"milliseconds": milliseconds, "baseline": "inductor"} | self.code()

    def race(self) -> dict[str, Any]:
        with self.device_turn(), tf32(self.task.region.allow_tf32):
            return {"milliseconds": timing.call_milliseconds(self.call), "baseline": "inductor"}
