"""Inductor's code for the region. The gate's use of Inductor's private API is here alone.

It lives in a worker of its own: it compiles while the search runs, can be killed at its time limit, and outlives a
kernel that crashes the examiner.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any, cast
from unittest import mock

import torch
import torch._inductor
from torch._functorch import config as functorch_config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker

from torch_kband.measure import timing
from torch_kband.measure.inductor_code import trimmed
from torch_kband.measure.protocol import UNRACED, GateError
from torch_kband.measure.reference import tf32
from torch_kband.measure.session import Session, Tell, release_memory
from torch_kband.region.graph import Region
from torch_kband.region.run import as_module, pulled_back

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


def _compiled(region: Region, inputs: list[torch.Tensor], options: dict[str, Any]) -> Callable[[], Any]:
    """For a gradient, both passes, as AOTAutograd and Inductor's partitioner divide them."""
    module, gradient = as_module(region.forward, inputs[0].device), region.gradient
    if gradient is None:
        return partial(cast(Any, torch._inductor.compile(module, [*inputs], options)), *inputs)
    end, count, aten = module.graph.output_node(), len(gradient.forward.inputs), torch.ops.aten
    for node in module.graph.find_nodes(op="call_function", target=aten.copy.default):  # it has no derivative
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.call_function(aten.clone.default, node.args[:1]))
        node.target = aten.copy_.default
    with module.graph.inserting_before(end):  # or the backward pass would also work on zeros for these
        detached = partial(module.graph.call_function, aten.detach.default)
        results = enumerate(cast(Any, end.args[0]))
        end.args = (tuple(x if n in gradient.given else detached((x,)) for n, x in results),)
    module.recompile()
    leaves = [x.detach().requires_grad_(n in gradient.wanted) for n, x in enumerate(inputs[:count])]
    # Compiled at its first call, the backward pass would keep the card from the examiner meanwhile.
    with torch.enable_grad(), functorch_config.patch(force_non_lazy_backward_lowering=True):
        compiled: Any = torch._inductor.compile(module, [*leaves], options)

    def both_passes() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        seeds = dict(zip(gradient.given, inputs[count:]))
        return pulled_back(lambda tensors: compiled(*tensors), leaves, gradient.wanted, seeds)

    return both_passes


class InductorSession(Session):
    def __init__(self, folder: str, tell: Tell, region: Region | None = None) -> None:
        """`region` is a shorter one that stands in for the task's."""
        super().__init__(folder, tell)
        _open["session"] = self
        task = self.task
        torch.compiler.reset()
        with self.device_turn():
            inputs = self.fresh_inputs(region)
        # With CUDA graphs it would copy its inputs, which it need not do inside a model.
        left_out = (UNRACED, "triton.cudagraphs") if task.is_close else (UNRACED,)
        options = {name: value for name, value in task.inductor_options if name not in left_out}
        self.modules: list[str] = []  # as Inductor generates them, or finds them in its cache
        with tf32(task.region.allow_tf32):
            with mock.patch.object(GraphLowering, "save_output_code", self.modules.append, create=True):
                self.call = _compiled(region or task.region, inputs, options)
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
        return {"milliseconds": self._gpu_milliseconds, "baseline": "inductor"} | self.code()

    def race(self) -> dict[str, Any]:
        with self.device_turn(), tf32(self.task.region.allow_tf32):
            milliseconds = self.race_milliseconds(self.call)
        # Its calls also pay for autograd on the host, as a step does with any kernel.
        if self.task.region.gradient and not self.task.is_close:
            milliseconds = min(milliseconds, self._gpu_milliseconds)
        return {"milliseconds": milliseconds, "baseline": "inductor"}

    @cached_property
    def _gpu_milliseconds(self) -> float:
        with self.device_turn(), tf32(self.task.region.allow_tf32):
            return timing.queued_milliseconds(self.call)
