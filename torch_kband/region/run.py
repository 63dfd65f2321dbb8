"""Running a region as PyTorch does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch

from torch_kband.region.graph import Here, Loop, Ref, Region, Step, TorchName


def call_arguments(
    step: Step, tensor: Callable[[Ref], Any], device: torch.device, widen: torch.dtype | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments of a step, with floating dtypes replaced by `widen`."""

    def decode(value: Any) -> Any:
        if isinstance(value, Ref):
            return tensor(value)
        if isinstance(value, Here):
            return device
        if isinstance(value, TorchName):
            return getattr(torch, value.name)
        if widen and isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize > 1:
            return widen
        return value

    # `decode` does not call itself: that would make a reference cycle, which keeps every tensor of a run alive.
    named = {name: list(map(decode, x)) if isinstance(x, tuple) else decode(x) for name, x in step.arguments}
    if widen and "half_to_float" in named:
        named["half_to_float"] = False
    positional = [named.pop(argument.name) for argument in step.operator._schema.arguments if not argument.kwarg_only]
    return positional, named


def step_operator(step: Step) -> Any:
    # A view that was free for the traced strides may need a copy for others.
    reshapes = step.name in ("view", "_unsafe_view") and step.overload == "default"
    return torch.ops.aten.reshape.default if reshapes else step.operator


def last_uses(region: Region) -> dict[int, int]:
    """For each tensor, the last step that needs it. Outputs outlive every step."""
    last = {ref.number: position for position, step in enumerate(region.steps) for ref in step.refs()}
    return last | {ref.number: len(region.steps) for ref in region.outputs}


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def run(
    region: Region,
    inputs: Sequence[torch.Tensor],
    widen: torch.dtype | None = None,
    operator_of: Callable[[Step], Any] | None = None,
) -> list[torch.Tensor]:
    """Eager results. With `widen`, floating inputs and every inner cast use that dtype instead."""
    device = inputs[0].device
    live = {number: x.to(widen) if widen and x.is_floating_point() else x for number, x in enumerate(inputs)}
    last, count = last_uses(region), len(inputs)
    with torch.no_grad(), _default_dtype(widen or torch.get_default_dtype()):
        for position, step in enumerate(region.steps):
            if loop := step.loop:
                results = _run_loop(loop, [live[ref.number] for ref in step.refs()], widen, operator_of)
            else:
                args, kwargs = call_arguments(step, lambda ref: live[ref.number], device, widen)
                results = (operator_of or step_operator)(step)(*args, **kwargs)
                del args, kwargs
            live.update(enumerate(results if isinstance(results, tuple | list) else [results], count))
            count += len(step.results)
            del results
            for number in [number for number in live if last.get(number, -1) <= position]:
                del live[number]
    return [live[ref.number] for ref in region.outputs]


def _run_loop(
    loop: Loop, tensors: list[torch.Tensor], widen: torch.dtype | None, operator_of: Callable[[Step], Any] | None
) -> list[torch.Tensor]:
    count, fixed = len(loop.carries), len(loop.carries) + len(loop.sequences)
    carries, rows = tensors[:count], []
    for t in range(loop.length):
        results = run(
            loop.body, [*carries, *(x[t] for x in tensors[count:fixed]), *tensors[fixed:]], widen, operator_of
        )
        carries = results[:count]
        rows.append(results[count:])
    return [*(x.contiguous() for x in carries), *(torch.stack(column).contiguous() for column in zip(*rows))]


def as_module(region: Region, device: torch.device) -> torch.fx.GraphModule:
    """The region as an FX module that returns a tuple, for Inductor or for reading."""
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(f"in{number}") for number in range(len(region.inputs))]
    for step in region.steps:
        args, kwargs = call_arguments(step, lambda ref: nodes[ref.number], device)
        node = graph.call_function(step_operator(step), tuple(args), kwargs)
        if [str(result.type) for result in step.operator._schema.returns] == ["Tensor"]:
            nodes.append(node)
        else:
            nodes.extend(graph.call_function(getitem, (node, part)) for part in range(len(step.results)))
    graph.output(tuple(nodes[ref.number] for ref in region.outputs))
    return torch.fx.GraphModule(torch.nn.Module(), graph)
