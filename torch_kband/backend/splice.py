"""A kernel enters the graph as one custom operator."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_kband.backend import dynamo
from torch_kband.backend.extraction import Cut
from torch_kband.backend.grad_modes import gradients_on
from torch_kband.backend.library import Namespace, hashed_name
from torch_kband.backend.snapshots import snapshot_for
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.runner import Runner
from torch_kband.region.graph import Region, TensorSpec
from torch_kband.region.run import run

NAMESPACE = "kband"
_namespace = Namespace(NAMESPACE)


def operator_for(kernel: Kernel, region: Region, device: torch.device) -> torch._ops.OpOverload:
    return _operator(kernel.digest, lambda: Runner(kernel, region, device), region, device)


def eager_operator(region: Region, device: torch.device) -> torch._ops.OpOverload:
    """Runs the region call by call, out of Inductor's sight."""

    def runner(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return run_eagerly(region, inputs, region.output_specs)

    return _operator("eager", lambda: runner, region, device)


def blank_operator(region: Region, device: torch.device) -> torch._ops.OpOverload:
    return _operator("blank", lambda: lambda *_: blank_results(region, device), region, device)


def blank_results(region: Region, device: torch.device) -> list[torch.Tensor]:
    """Values that later code can divide by, or index with."""
    return [spec.empty(device).fill_(not spec.is_integer) for spec in region.output_specs]


def run_eagerly(region: Region, inputs: Sequence[torch.Tensor], outputs: Sequence[TensorSpec]) -> list[torch.Tensor]:
    device = inputs[0].device
    with torch.autocast(device.type, enabled=False):
        return [spec.empty(device).copy_(x) for spec, x in zip(outputs, run(region, inputs))]


def _operator(
    digest: str, make_runner: Callable[[], Any], region: Region, device: torch.device
) -> torch._ops.OpOverload:
    def outputs(_: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [spec.empty(device) for spec in region.output_specs]

    return define_operator(f"{region.key} {digest}", len(region.inputs), device, make_runner, outputs)


def define_operator(
    content: str,
    count: int,
    device: torch.device,
    make_runner: Callable[[], Any],
    fake_outputs: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]],
) -> torch._ops.OpOverload:
    """On `count` tensors, without gradients. `content` holds all it does."""

    def kernels() -> dict[str, Any]:
        return {device.type.upper(): make_runner().__call__, "Autograd": torch.library.fallthrough_kernel}

    return registered("region", f"{content} {device}", count, kernels, lambda *inputs: fake_outputs(inputs))


def registered(
    kind: str, content: str, count: int, kernels: Callable[[], dict[str, Any]], fake: Callable[..., Any] | None = None
) -> torch._ops.OpOverload:
    """One operator for each content. If `kernels` raises, no operator is left behind."""
    name = hashed_name(kind, content)
    with _namespace.lock:
        if name not in _namespace.operators:
            _namespace.define(name, count, kernels(), fake)
        return _namespace.operators[name]


def splice(graph: Graph, cut: Cut, target: torch._ops.OpOverload, sizes: Sequence[Node] = ()) -> None:
    """Call the operator in place of the region. Members that others still need stay.

    After the region's inputs it takes an uninitialised vector of each of the `sizes`.
    """
    old = dict.fromkeys(operation.node for operation in cut.members)
    readers = {operation.reader for operation in cut.members}
    new: dict[Node, Node] = {}
    own = cut.before.graph  # a checkpointed function has a graph of its own
    with own.inserting_before(cut.before), gradients_on(own, cut.gradients_are_off):
        inputs = [_converted(own, x.node, cut.device, spec.dtype) for x, spec in zip(cut.inputs, cut.region.inputs)]
        for number, operation in enumerate(cut.inputs if cut.gradient else ()):
            if copy := snapshot_for(operation.node):
                inputs[number] = own.call_function(copy, (inputs[number],))
        inputs += [own.call_function(torch.empty, (x,), {"dtype": torch.bool, "device": cut.device}) for x in sizes]
        outputs = [output.node for output in cut.outputs]
        call = add_call(own, target, inputs, list(map(dynamo.example, outputs)), outputs[0])
        new.update((output, add_result(call, number, output)) for number, output in enumerate(outputs))
        for node in (node for view in cut.views for node in (view.reader, view.node)):
            if node not in new:
                new[node] = own.node_copy(node, lambda source: new.get(source, source))
    inside = {*old, *(x for x in readers if old.keys() >= x.users.keys())}
    for operation in (*cut.outputs, *cut.views):
        operation.node.replace_all_uses_with(new[operation.node], lambda user: user not in inside)
        operation.node = new[operation.node]  # a later region may read it
    for node in reversed(old):
        _erase_if_unused(own, node)
    if own is not graph and own.owning_module:
        own.owning_module.recompile()


def add_call(
    graph: Graph, target: torch._ops.OpOverload, inputs: Sequence[Node], examples: list[torch.Tensor], old: Node
) -> Node:
    """At the graph's point of insertion, and on the line of `old`."""
    call = graph.call_function(target, tuple(inputs))
    call.meta.update(example_value=examples, stack_trace=old.meta.get("stack_trace"))
    return call


def add_result(call: Node, number: int, old: Node) -> Node:
    """One of the call's results, to stand for `old`."""
    result = call.graph.call_function(operator.getitem, (call, number))
    result.meta = dict(old.meta)
    return result


def _converted(graph: Graph, node: Node, device: torch.device, dtype: torch.dtype) -> Node:
    if (dynamo.example(node).device, dynamo.example(node).dtype) == (device, dtype):
        return node
    # Without waiting, which is safe towards a GPU only.
    return graph.call_method("to", (node, device, dtype), {"non_blocking": device.type == "cuda"})


def _erase_if_unused(graph: Graph, node: Node) -> None:
    if not node.users and not dynamo.is_erased(node):
        calls = [source for source in node.all_input_nodes if dynamo.is_unpacked(source)]
        graph.erase_node(node)
        for call in calls:
            _erase_if_unused(graph, call)
