"""A size that is read off a temporary would keep that temporary alive, and look like a use of its values."""

from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic import symbols

_READS = frozenset({"size", "sym_size", "numel", "nelement", "sym_numel"})


def read_sizes_from_inputs(graph: Graph) -> None:
    """Also in the graphs of higher-order calls. Each step leaves a graph that computes the same."""
    nodes = symbols.nodes_of_symbols(graph)
    for node in list(graph.nodes) if nodes else ():
        for body in dynamo.bodies_of(node):
            read_sizes_from_inputs(body)
            if body.owning_module:
                body.owning_module.recompile()
        if _is_read(node) and dynamo.symbols_in(_plain(dynamo.example(node))) <= nodes.keys():
            _replace(node, nodes)


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, torch.Size) else value


def _is_read(node: Node) -> bool:
    is_read = node.op.startswith("call") and dynamo.name_of(node) in _READS and not dynamo.is_erased(node)
    is_size = is_read and isinstance(dynamo.example(node), torch.SymInt | torch.Size)
    return is_size and all(x.op != "placeholder" for x in node.all_input_nodes if dynamo.is_tensor(x))


def _substitute(user: Node, old: Node, new: Any) -> None:
    user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)


def _replace(node: Node, nodes: dict[Any, Node]) -> None:
    graph, value = node.graph, _plain(dynamo.example(node))
    for user in list(node.users):
        if isinstance(value, tuple) and user.target is getitem and isinstance(dynamo.example(user), torch.SymInt):
            _replace(user, nodes)
        elif user.op != "output" and not (isinstance(value, tuple) and user.args[:1] == (node,)):
            with graph.inserting_before(node):
                parts = [symbols.node_for(x, graph, nodes) for x in (value if isinstance(value, tuple) else [value])]
            new = tuple(parts) if isinstance(value, tuple) else parts[0]
            _substitute(user, node, new)
    for user in [x for x in node.users if x.target is getitem and not x.users]:
        graph.erase_node(user)
    if not node.users:
        graph.erase_node(node)
