"""A generic `associative_scan` leaves a tree of vmapped calls in the graph. Here it becomes one node, and back.

The slices and joins are run on labels that say which steps each row covers. That shows that row t of the result
combines steps 0 to t in order, whatever the shape of the tree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import getitem
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo
from torch_kband.backend.loops.repeats import MIN_STEPS
from torch_kband.backend.ops import bodies, scans
from torch_kband.backend.report import Cause, Kept
from torch_kband.region.graph import TensorSpec
from torch_kband.region.rolling import rolled
from torch_kband.region.trace import Untraceable

_SLICE = torch.ops.aten.slice
_MOVES = (_SLICE, torch.cat, torch.stack, torch.flatten, torch._C._nn.pad, torch.nn.functional.pad)
_ENTER, _EXIT = "_vmap_increment_nesting", "_vmap_decrement_nesting"
_BATCH, _UNBATCH = "_add_batch_dim", "_remove_batch_dim"


@dataclass(frozen=True)
class _Tree:
    nodes: list[Node]
    inputs: list[Node]  # the sequences, and then what `combine` reads by itself
    outputs: list[Node]  # one for each sequence
    combine: GraphModule  # of one row of each sequence on the left, one on the right, and the other inputs
    line: str


class _NoTree(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoTree


@contextmanager
def trees_folded(graph: Graph) -> Iterator[None]:
    """A tree whose node is not replaced inside the block is put back as it was."""
    folded: list[tuple[Node, Graph]] = []
    targets: dict[Any, Callable[..., Any] | None] = {}  # equal layers are traced once
    try:
        for node in graph.find_nodes(op="call_function", target=_SLICE):
            if dynamo.is_erased(node) or not (tree := _tree_at(node)):
                continue
            blocks = dynamo.autocasts_of(graph)[node]
            tensors = ((dynamo.spec_of(x), _device(x)) for x in tree.inputs)
            key = (tree.combine.code, tree.line, blocks, _active(tree), *tensors)
            if key not in targets:
                targets[key] = _target(tree, blocks)
            if target := targets[key]:
                folded.append(_fold(tree, target))
        yield
    finally:
        for node, copy in folded:
            if not dynamo.is_erased(node):
                _unfold(node, copy)


def _device(node: Node) -> torch.device:
    return dynamo.example(node).device


def _active(tree: _Tree) -> tuple[int, ...]:
    """The inputs that need gradients."""
    if not any(dynamo.example(x).requires_grad for x in tree.outputs):
        return ()
    return tuple(number for number, x in enumerate(tree.inputs) if dynamo.example(x).requires_grad)


def _tree_at(first: Node) -> _Tree | None:
    """A tree starts by taking the left one of each pair of rows from each sequence."""
    leaves, node = [], first
    while node.target is _SLICE and node.args[1:] == (0, 0, -1, 2):
        leaves.append(node.all_input_nodes[0])
        node = node.next
    if not leaves or not all(map(_is_static, leaves)) or (length := len(dynamo.example(leaves[0]))) < MIN_STEPS:
        return None
    try:
        _require(len(set(leaves)) == len(leaves) and all(len(dynamo.example(x)) == length for x in leaves))
        return _Walk(leaves, length).tree(first)
    except _NoTree:
        return None


def _is_static(node: Node) -> bool:
    return dynamo.is_tensor(node) and not dynamo.is_symbolic(node)


class _Walk:
    """The rows of a value are labelled 1 + first step * length + last step, or 0 if they are padding."""

    def __init__(self, leaves: list[Node], length: int) -> None:
        self.leaves, self.length = leaves, length
        self.steps = torch.arange(length, device="cpu")
        self.labels: dict[Node, torch.Tensor] = {}  # with size 1 in each dimension of a row
        self.owners = {leaf: leaf for leaf in leaves}  # the sequence that a value belongs to
        self.combines: list[tuple[GraphModule, list[Node]]] = []
        self.line = "unknown line"
        for leaf in leaves:
            self._label(leaf, leaf, self.steps, self.steps)

    def tree(self, node: Node) -> _Tree:
        nodes: list[Node] = []
        done: dict[Node, Node] = {}
        while len(done) < len(self.leaves):
            _require(node.op == "call_function")
            if dynamo.name_of(node) == _ENTER:
                nodes += self._combine(node)
            else:
                nodes.append(node)
                if dynamo.name_of(node) != "lazy_load_decompositions" and self._move(node):
                    done[self.owners[node]] = node
            node = nodes[-1].next
        outputs, members = [done[leaf] for leaf in self.leaves], set(nodes)
        _require(all(members.issuperset(x.users) for x in members.difference(outputs)))
        combine, others = self.combines[0]
        _require(all((x.code, read) == (combine.code, others) for x, read in self.combines))
        _require(members.isdisjoint(others) and all(map(_is_static, others)))
        return _Tree(nodes, [*self.leaves, *others], outputs, combine, self.line)

    def _label(self, node: Node, leaf: Node, first: torch.Tensor, last: torch.Tensor) -> None:
        self.owners[node] = leaf
        self.labels[node] = (1 + first * self.length + last).view(len(first), *[1] * (dynamo.example(leaf).dim() - 1))

    def _has_whole_rows(self, node: Node) -> bool:
        label, value, leaf = self.labels[node], dynamo.example(node), dynamo.example(self.owners[node])
        outer = label.shape[: label.dim() - leaf.dim() + 1]
        is_alike = value.dtype == leaf.dtype and value.shape == (*outer, *leaf.shape[1:])
        return is_alike and label.numel() == outer.numel()

    def _move(self, node: Node) -> bool:
        """Whether it is the result for its sequence."""
        owners = {self.owners.get(x) for x in node.all_input_nodes}
        _require(any(node.target is x for x in _MOVES) and _is_static(node) and len(owners) == 1 and all(owners))
        self.owners[node] = self.owners[node.all_input_nodes[0]]
        label = self.labels[node] = dynamo.call(node, *map_arg((node.args, node.kwargs), self.labels.__getitem__))
        _require(self._has_whole_rows(node))
        return label.dim() == self.labels[self.owners[node]].dim() and torch.equal(label.flatten(), 1 + self.steps)

    def _combine(self, node: Node) -> list[Node]:
        """The nodes of one vmapped call, which must join each row on the left with the steps right after it."""
        nodes, count = [node], len(self.leaves)
        while dynamo.name_of(nodes[-1]) != _EXIT:
            nodes.append(nodes[-1].next)
            _require(nodes[-1].op.startswith("call") and dynamo.name_of(nodes[-1]) != _ENTER)
        given, inner, results = nodes[1 : 1 + 2 * count], nodes[1 + 2 * count : -1 - count], nodes[-1 - count : -1]
        _require(len(nodes) >= 2 + 3 * count)
        _require(all(dynamo.name_of(x) == _BATCH and x.args[1] == 0 for x in given))
        _require(all(dynamo.name_of(x) == _UNBATCH and x.args[3] == 0 and _is_static(x) for x in results))
        sources = [x.all_input_nodes[0] for x in given]
        _require([self.owners.get(x) for x in sources] == 2 * self.leaves)
        _require(all(self.labels[x].dim() == self.labels[self.owners[x]].dim() for x in sources))
        rows = [self.labels[x].flatten() - 1 for x in sources]
        left, right = rows[0], rows[-1]
        _require(all(torch.equal(x, left if n < count else right) and (x >= 0).all() for n, x in enumerate(rows)))
        _require(torch.equal(left % self.length + 1, right // self.length))
        for result, leaf in zip(results, self.leaves):
            self._label(result, leaf, left // self.length, right % self.length)
            _require(self._has_whole_rows(result))
        returned = [x.all_input_nodes[0] for x in results]
        read = dict.fromkeys(x for user in (*inner, *results) for x in user.all_input_nodes)
        others = [x for x in read if x not in given and x not in inner]
        self.combines.append((GraphModule({}, _copy([*given, *others], inner, returned, renamed=True)), others))
        self.line = str(dynamo.line_of(inner[-1] if inner else node) or self.line)
        return nodes


def _copy(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], renamed: bool = False) -> Graph:
    graph = Graph()
    copies = dict(zip(inputs, [graph.placeholder(f"x{number}") for number in range(len(inputs))]))
    for number, node in enumerate(nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if renamed:  # so that equal calls have equal code
            copies[node].name = f"y{number}"
    graph.output([copies[x] for x in outputs])
    return graph


def _target(tree: _Tree, blocks: dynamo.Autocasts) -> Callable[..., Any] | None:
    """What the tree computes, with the loop for its body. None if no loop comes of it."""
    count, combine, devices = len(tree.outputs), tree.combine.forward, list(map(_device, tree.inputs))
    active = _active(tree)

    def as_tree(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        with dynamo.under(blocks):
            return scans.by_halves(combine, tensors[:count], tensors[count:])

    def as_loop(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        with dynamo.under(blocks):
            return scans.associative_scan(combine, tensors[:count], tensors[count:])

    def verify(args: Sequence[Any], _: Any) -> None:
        from torch_kband.backend.ops.twins import TwinGradients, verify_twin  # it loads the gate

        both = TwinGradients(as_loop, as_tree, program.inputs, devices, active) if active else None
        try:
            verify_twin(program, as_tree, devices, dict, [None if dynamo.is_fake(x) else x for x in args], both)
        except Kept:
            subject = "its combine function, or its gradient," if active else "its combine function"
            raise Kept(Cause.NOT_LIFTED, f"{subject} is not associative on the test inputs") from None

    try:
        program = rolled(as_loop, [cast(TensorSpec, dynamo.spec_of(x)) for x in tree.inputs], devices)
    except Untraceable:
        return None
    bodies.register(as_tree, bodies.Body(as_loop, tree.line, verify, program))
    return as_tree if program.loops else None


def _fold(tree: _Tree, target: Callable[..., Any]) -> tuple[Node, Graph]:
    graph, copy = tree.nodes[0].graph, _copy(tree.inputs, tree.nodes, tree.outputs)
    with graph.inserting_before(tree.nodes[0]):
        node = graph.call_function(target, tuple(tree.inputs))
        node.meta = {"example_value": list(map(dynamo.example, tree.outputs))}
        for number, old in enumerate(tree.outputs):
            old.replace_all_uses_with(graph.call_function(getitem, (node, number)), propagate_meta=True)
    for old in reversed(tree.nodes):
        graph.erase_node(old)
    return node, copy


def _unfold(node: Node, copy: Graph) -> None:
    graph = node.graph
    with graph.inserting_before(node):
        outputs: Any = graph.graph_copy(copy, dict(zip(copy.find_nodes(op="placeholder"), cast(Any, node.args))))
    for part in list(node.users):
        part.replace_all_uses_with(outputs[part.args[1]])
        graph.erase_node(part)
    graph.erase_node(node)
