"""Dynamo makes a length symbolic when it changes, and fixes it again to unroll a loop, but only where it was asked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo
from torch_kband.backend.loops.sites import Site


def fix_lengths(graph: Graph, sites: list[Site], arguments: Sequence[Any]) -> bool:
    """Fixes a loop's symbols if each equals a size that is fixed already, since a new length recompiles anyway.

    Returns whether the graph changed.
    """
    inputs = [dynamo.example(x) for x in graph.find_nodes(op="placeholder") if dynamo.is_tensor(x)]
    sizes = [size for x in inputs for size in x.shape if isinstance(size, torch.SymInt)]
    fixed = {dynamo.concrete(size) for size in sizes if not dynamo.symbols_in(size)}
    loops = [site.nodes for site in sites if not site.body and not site.obstacle]
    if not (fixed and loops) or any(map(dynamo.must_stay_dynamic, arguments)):
        return False
    if any(map(dynamo.reads_a_size_from_data, graph.nodes)):  # the checks on such sizes must still run
        return False
    lengths = {s: size for size in sizes if dynamo.concrete(size) in fixed for s in dynamo.symbols_in(size)}
    for nodes in loops:
        read = dict.fromkeys(x for node in nodes for x in (node, *node.all_input_nodes))
        symbols = dynamo.symbols_in([dynamo.example(x) for x in read])
        for symbol in symbols if symbols <= lengths.keys() else ():
            int(lengths[symbol])  # adds the guard
    return _fold_numbers(graph)


def _fold_numbers(graph: Graph) -> bool:
    """Puts numbers in the place of the nodes that can have only one value."""
    numbers: dict[Node, Any] = {
        node: dynamo.concrete(value)
        for node in graph.nodes
        if isinstance(value := dynamo.example(node), torch.SymInt | torch.SymFloat) and not dynamo.symbols_in(value)
    }
    numbers = {node: number for node, number in numbers.items() if node.target != "item"}
    for user in {user for node in numbers for user in node.users if user.op != "output"}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: numbers.get(x, x))
    for node in numbers:
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return bool(numbers)
