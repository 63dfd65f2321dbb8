"""Running a region as PyTorch does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from torch_kband.region.graph import RMS_EPSILON, Gradient, Here, Loop, Ref, Region, Step, TorchName
from torch_kband.region.trace import without_data

Function = Callable[[Iterable[torch.Tensor]], list[torch.Tensor]]
OperatorOf = Callable[[Region, Step], Any]  # for a step in a loop, the region is the body
RunLoop = Callable[[Loop, Function, Sequence[torch.Tensor]], list[torch.Tensor]]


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
    if widen and step.name == "_fused_rms_norm" and named["eps"] is None and step.results[0].dtype != torch.float64:
        named["eps"] = RMS_EPSILON
    positional = [named.pop(argument.name) for argument in step.operator._schema.arguments if not argument.kwarg_only]
    return positional, named


def step_operator(step: Step) -> Any:
    if step.name == "tensor":  # a table of numbers. ATen's own call writes to memory that a fake tensor does not have
        return torch.tensor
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


def in_turn(loop: Loop, body: Function, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of a loop over these carries, sequences and shared tensors. It changes no tensor in place."""
    count, fixed = len(loop.carries), len(loop.carries) + len(loop.sequences)
    carries, rows = tensors[:count], []
    # The gradient of each `x[t]` would be as large as all of x.
    sequences = [x.unbind() if x.requires_grad and torch.is_grad_enabled() else x for x in tensors[count:fixed]]
    for t in range(loop.length):
        results = body([*carries, *(x[t] for x in sequences), *tensors[fixed:]])
        carries = results[:count]
        rows.append(results[count:])
    return [*(x.contiguous() for x in carries), *(torch.stack(column).contiguous() for column in zip(*rows))]


def run(
    region: Region,
    inputs: Sequence[torch.Tensor],
    widen: torch.dtype | None = None,
    operator_of: OperatorOf | None = None,
    run_loop: RunLoop = in_turn,
) -> list[torch.Tensor]:
    """Eager results. With `widen`, floating inputs and every inner cast use that dtype instead."""
    gradient, operator_of = region.gradient, operator_of or (lambda _, step: step_operator(step))
    function = _decoded(region.forward, inputs[0].device, widen, operator_of, run_loop)
    with torch.no_grad(), _default_dtype(widen or torch.get_default_dtype()):
        widened = (x.to(widen) if widen and x.is_floating_point() else x for x in inputs)
        return _gradients(gradient, function, list(widened)) if gradient else function(widened)


def _gradients(gradient: Gradient, forward: Function, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    count = len(gradient.forward.inputs)
    # Leaving inference mode also brings autograd back inside a custom op.
    with torch.inference_mode(False), torch.autocast(inputs[0].device.type, enabled=False):
        tensors = [x.clone() if x.is_inference() else x.detach() for x in inputs]
        cotangents = dict(zip(gradient.given, tensors[count:]))
        found = pulled_back(forward, tensors[:count], gradient.wanted, cotangents)
    laid_out = (replace(gradient.forward.inputs[n].dense, dtype=x.dtype) for n, x in zip(gradient.wanted, found))
    return [spec.empty(x.device).copy_(x) for spec, x in zip(laid_out, found)]


def differentiable(region: Region, device: torch.device) -> Function:
    """Its calls as they are, in the caller's grad mode."""
    return _decoded(region, device, None, lambda _, step: step_operator(step), in_turn)


def _copied(like: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """`aten.copy`, which has no derivative."""
    if torch.is_grad_enabled() and (like.requires_grad or source.requires_grad):
        return like.clone().copy_(source)
    return torch.ops.aten.copy.default(like, source, non_blocking)


def pulled_back(
    function: Function, inputs: Sequence[torch.Tensor], wanted: Sequence[int], cotangents: Mapping[int, torch.Tensor]
) -> list[torch.Tensor]:
    """The gradients of the `wanted` inputs, from the cotangents of some outputs. Zeros where none arrives."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() if n in wanted else x for n, x in enumerate(inputs)]
        outputs, sources = function(leaves), [leaves[n] for n in wanted]
        reached = [n for n in cotangents if outputs[n].requires_grad]
        if not reached:
            return [torch.zeros_like(x) for x in sources]
        ends, seeds = [outputs[n] for n in reached], [cotangents[n] for n in reached]
        found = torch.autograd.grad(ends, sources, seeds, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(sources, found)]


def _decoded(
    region: Region, device: torch.device, widen: torch.dtype | None, operator_of: OperatorOf, run_loop: RunLoop
) -> Function:
    """All that does not depend on the tensors is done here, so a loop pays for it once."""
    last, count = last_uses(region), len(region.inputs)
    calls: list[tuple[Any, list[Any], dict[str, Any], int]] = []
    dying: list[list[int]] = [[] for _ in range(len(region.steps) + 1)]
    for number in range(count):
        dying[last.get(number, 0)].append(number)
    for position, step in enumerate(region.steps):
        if loop := step.loop:
            body = _decoded(loop.body, device, widen, operator_of, run_loop)
            calls.append((partial(run_loop, loop, body), [list(step.refs())], {}, count))
        else:
            operator = _copied if step.name == "copy" else operator_of(region, step)
            calls.append((operator, *call_arguments(step, lambda ref: ref, device, widen), count))
        for number in range(count, count + len(step.results)):
            dying[last.get(number, position)].append(number)
        count += len(step.results)

    def function(inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        live = dict(enumerate(inputs))
        for (operator, args, kwargs, first), dead in zip(calls, dying):
            results = operator(*[_bound(x, live) for x in args], **{k: _bound(x, live) for k, x in kwargs.items()})
            live.update(enumerate(results if isinstance(results, tuple | list) else [results], first))
            del results
            for number in dead:
                live.pop(number, None)
        return [live[ref.number] for ref in region.outputs]

    return function


def _bound(value: Any, live: dict[int, torch.Tensor]) -> Any:
    if type(value) is list:
        return [live[item.number] if type(item) is Ref else item for item in value]
    return live[value.number] if type(value) is Ref else value


def as_module(region: Region, device: torch.device) -> torch.fx.GraphModule:
    """The region as an FX module that returns a tuple, for Inductor or for reading. Loops are unrolled."""
    if region.gradient:
        with without_data([device]):
            module = make_fx(lambda *tensors: tuple(run(region, tensors)))(*(x.empty(device) for x in region.inputs))
        module.graph.eliminate_dead_code()
        module.recompile()
        return module
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"in{number}") for number in range(len(region.inputs))]
    graph.output(tuple(_emitted(graph, region, inputs, device)))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _emitted(graph: torch.fx.Graph, region: Region, inputs: list[Node], device: torch.device) -> list[Node]:
    nodes = list(inputs)
    for step in region.steps:
        if loop := step.loop:
            operands, body = (
                [nodes[ref.number] for ref in step.refs()],
                partial(_emitted, graph, loop.body, device=device),
            )
            nodes.extend(unrolled(loop, operands, body, lambda operator, *args: graph.call_function(operator, args)))
            continue
        args, kwargs = call_arguments(step, lambda ref: nodes[ref.number], device)
        node = graph.call_function(step_operator(step), tuple(args), kwargs)
        if [str(result.type) for result in step.operator._schema.returns] == ["Tensor"]:
            nodes.append(node)
        else:
            nodes.extend(graph.call_function(getitem, (node, part)) for part in range(len(step.results)))
    return [nodes[ref.number] for ref in region.outputs]


def unrolled(
    loop: Loop, operands: list[Node], body: Callable[[list[Node]], list[Node]], call: Callable[..., Node]
) -> list[Node]:
    """As `in_turn`, but as nodes of a graph. `call(operator, *arguments)` adds one."""
    aten, count, fixed = torch.ops.aten, len(loop.carries), len(loop.carries) + len(loop.sequences)
    carries, rows = operands[:count], []
    for t in range(loop.length):
        results = body([*carries, *(call(aten.select.int, x, 0, t) for x in operands[count:fixed]), *operands[fixed:]])
        carries = results[:count]
        rows.append(results[count:])
    stacked = [call(aten.stack.default, list(column)) for column in zip(*rows)]
    return [call(aten.contiguous.default, x) for x in (*carries, *stacked)]
