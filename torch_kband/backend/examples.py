"""The values that reach a region in the call being compiled."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo, splice
from torch_kband.backend.extraction import Cut
from torch_kband.backend.operations import Operation
from torch_kband.backend.ops import opaque

_OWN_OPERATORS = (splice.NAMESPACE, opaque.NAMESPACE)


def real_inputs(
    module: GraphModule, arguments: Sequence[Any], operations: list[Operation], cut: Cut
) -> list[torch.Tensor] | None:
    if cut.before.graph is not module.graph:
        return None
    nodes, members = list(module.graph.nodes), {member.node for member in cut.members}
    wanted = [operation.node for operation in cut.inputs]
    values = real_values(module, arguments, operations, wanted, nodes[: nodes.index(cut.before)], cut.device, members)
    return values and [x.to(cut.device, spec.dtype) for x, spec in zip(values, cut.region.inputs)]


def real_values(
    module: GraphModule,
    arguments: Sequence[Any],
    operations: list[Operation],
    wanted: list[Node],
    nodes: list[Node],
    device: torch.device,
    members: Collection[Node] = (),  # of the region, whose own writes are not to be seen
) -> list[torch.Tensor] | None:
    """Runs those of the nodes that the wanted ones need, leaving no trace. None if that cannot be done safely."""
    if any(map(dynamo.is_fake, arguments)):
        return None
    known = {operation.node: operation for operation in operations}
    needed = _needed(nodes, known, wanted, members)
    for operation in (known[node] for node in needed if node in known and node.op.startswith("call")):
        traced = operation.meaning.trace
        is_harmless = (traced and not traced.foreign) or dynamo.is_fused_attention(operation.node)
        is_harmless = is_harmless or getattr(operation.call.target, "namespace", None) in _OWN_OPERATORS
        if (operation.operands or operation.memory) and not is_harmless:
            return None  # a collective, say, or an operator with effects

    written = {target.memory for node in needed if node in known for target in known[node].written}
    values = dict(zip(module.graph.find_nodes(op="placeholder"), map(dynamo.concrete, arguments)))
    autocasts = dynamo.autocasts_of(module.graph)
    last_use = {source: node for node in needed for source in node.all_input_nodes}
    devices = [device] if device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            for node in needed:
                if node.op.startswith("call"):
                    with dynamo.under(autocasts[node]):
                        values[node] = dynamo.call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
                else:
                    value = values[node] if node.op == "placeholder" else attrgetter(str(node.target))(module)
                    values[node] = value.clone() if dynamo.is_tensor(node) and known[node].memory in written else value
                for source in node.all_input_nodes:
                    if last_use[source] is node and source not in wanted:
                        del values[source]
    except (RuntimeError, IndexError):  # out of memory, or a fault that the real call will report itself
        return None
    return [values[node].detach() for node in wanted]


def _needed(
    nodes: list[Node], known: dict[Node, Operation], wanted: list[Node], members: Collection[Node]
) -> list[Node]:
    """The ancestors of the wanted nodes and the calls that write to their memory, in order."""
    needed, memories = set(wanted), {dynamo.memory_of(node) for node in wanted}
    for node in reversed(nodes):
        writes = node in known and node not in members and any(x.memory in memories for x in known[node].written)
        if writes or node in needed:
            needed.update([node, *node.all_input_nodes])
            memories.update(dynamo.memory_of(source) for source in node.all_input_nodes if dynamo.is_tensor(source))
    return [node for node in nodes if node in needed]
