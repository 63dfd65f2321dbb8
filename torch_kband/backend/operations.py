"""Dynamo's graph as operations that know their operands, their users and the writes between them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod
from operator import getitem
from typing import Any

from torch.fx import Graph, Node

from torch_kband.backend import dynamo
from torch_kband.backend.meaning import Meaning, meaning_of, tensor_sources
from torch_kband.region.graph import TensorSpec

IN_PLACE = "a tensor is changed in place while another name or view of it is in use"


@dataclass(eq=False)
class Operation:
    node: Node
    position: int
    spec: TensorSpec | None  # None unless the result is a tensor of a known size
    memory: int | None
    operands: list["Operation"]
    obstacle: str | None  # why no kernel can be called from where it stands
    call: Node  # the same for all results of one call, also after a splice
    users: list["Operation"] = field(default_factory=list)
    meaning: Meaning = field(default=Meaning(None, problem="it is an input"))
    problem: str | None = "it is an input"  # why it cannot be part of a region
    written: list["Operation"] = field(default_factory=list)  # the operands that it may change
    stale: list["Operation"] = field(default_factory=list)  # the operands that were changed since they were made
    writers: list["Operation"] = field(default_factory=list)  # all that may change its memory, before or after it
    autocasts: dynamo.Autocasts = ()
    needs_no_data: bool = False  # it follows from positions and constants alone, as a causal mask does

    @property
    def elements(self) -> int:
        return prod(self.spec.shape) if self.spec else 0

    @property
    def is_view(self) -> bool:
        return self.meaning.remaps and not self.written and any(x.memory == self.memory for x in self.operands)

    @property
    def base(self) -> "Operation | None":
        """The operand that it is another name or a view of, whether or not there is a rule for that view."""
        return None if self.written else next((x for x in self.operands if x.memory == self.memory), None)

    @property
    def reader(self) -> Node:
        """The node that reads its operands: an earlier one if it takes one result of a call that has several."""
        return next(filter(dynamo.is_unpacked, self.node.all_input_nodes), self.node)


def located(problem: str, operation: Operation | None) -> str:
    line = operation and dynamo.line_of(operation.node)
    return problem + (f" (line {line.number}: {line.code})" if line else "")


def read_graph(graph: Graph) -> list[Operation]:
    """In the order they run, with the bodies of higher-order calls.

    Later uses of a tensor that was changed in place are pointed at the call that did it, where that is all it takes.
    """
    reader = _Reader()
    reader.read(graph, (), "it needs forward-mode derivatives" if dynamo.may_have_tangents(graph) else None)
    operations = list(reader.operations.values())
    for operation in operations:
        if any(operation in user.stale for user in operation.users):
            operation.needs_no_data = False
        elif not operation.problem:
            operation.needs_no_data = all(operation.operands[n].needs_no_data for n, _ in operation.meaning.loads)
    return operations


def read_nodes(graph: Graph, nodes: Collection[Node]) -> list[Operation]:
    """Only these, which need no others, and with the graph left as it is."""
    reader, blocks = _Reader(edits=False), dynamo.autocasts_of(graph)
    return [reader.add(node, blocks[node], None) for node in nodes]


class _Reader:
    def __init__(self, edits: bool = True) -> None:
        self.edits = edits
        self.operations: dict[Node, Operation] = {}
        self.meanings: dict[Any, Meaning] = {}
        self.graphs: set[Graph] = set()
        self.sharing: dict[int | None, list[Operation]] = defaultdict(list)
        self.writers: dict[tuple[Graph, int | None], list[Operation]] = defaultdict(list)

    def read(self, graph: Graph, around: dynamo.Autocasts, obstacle: str | None) -> None:
        self.graphs.add(graph)
        reshaped = {id(dynamo.example(node)): node for node in graph.nodes if dynamo.reshapes(node)}
        for node, autocasts in dynamo.autocasts_of(graph, around).items():
            if not node.users and any(map(dynamo.is_unpacked, node.all_input_nodes)):
                graph.erase_node(node)  # such as the indices of a maximum, which would count as a result
                continue
            for body in dynamo.bodies_of(node):
                if body not in self.graphs:
                    inside = None if dynamo.is_checkpoint(node) else f"it is inside {dynamo.name_of(node)}"
                    self.read(body, autocasts, obstacle or inside)
            new = self.add(node, autocasts, obstacle)
            last_reshapes = (reshaped.get(id(dynamo.example(x.node))) for x in (new, *new.operands))
            if any(last and node <= last for last in last_reshapes):
                new.problem = "a tensor is reshaped in place"

    def add(self, node: Node, autocasts: dynamo.Autocasts, obstacle: str | None) -> Operation:
        tensor = dynamo.is_tensor(node)
        spec, memory = (dynamo.spec_of(node), dynamo.memory_of(node)) if tensor else (None, None)
        operands = [self.operations[source] for source in tensor_sources(node)]
        call = next(filter(dynamo.is_unpacked, node.all_input_nodes), node) if node.target is getitem else node
        new = self.operations[node] = Operation(node, len(self.operations), spec, memory, operands, obstacle, call)
        new.writers, new.autocasts = self.writers[node.graph, memory], autocasts
        if node.op not in ("placeholder", "get_attr"):
            new.meaning = meaning_of(node, [x.spec for x in operands], spec, autocasts, self.meanings)
            new.problem = new.meaning.problem
            self._follow_writes(new)
        if tensor or not dynamo.is_unpacked(node):
            for operand in operands:
                operand.users.append(new)
        self.sharing[memory].append(new)
        return new

    def _follow_writes(self, new: Operation) -> None:
        for operand in new.operands:
            if any(operand.position < x.position and x.node < new.reader for x in operand.writers):
                new.stale.append(operand)
        if traced := new.meaning.trace:
            new.written = [new.operands[number] for number in sorted(traced.written)]
            if new.written and self.edits and self._is_plain_update(new):
                new.written[0].node.replace_all_uses_with(new.node, lambda user: user > new.node)
            elif new.written:
                new.problem = IN_PLACE
        elif new.node.op != "output" and not dynamo.is_fused_attention(new.node):
            new.written = new.operands  # what cannot be traced may do anything
        for memory in {target.memory for target in new.written}:
            self.writers[new.node.graph, memory].append(new)

    def _is_plain_update(self, update: Operation) -> bool:
        """Whether an in-place call can be read as making a new tensor: nothing sees the old one afterwards."""
        target, *others = update.written
        if any(other is not target for other in others) or not update.meaning.is_exact:
            return False
        if (update.memory, update.spec) != (target.memory, target.spec):
            return False
        aliases = [alias.node for alias in self.sharing[target.memory]]
        if any(alias.op in ("placeholder", "get_attr") or alias.graph is not update.node.graph for alias in aliases):
            return False
        return all(user <= update.node for alias in aliases if alias is not target.node for user in alias.users)
