"""Each node of Dynamo's graph, read through ATen: what it computes, and which axes it takes from where."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Reduce
from torch_kband.lift.call import REMAPS
from torch_kband.lift.lifter import lift
from torch_kband.region.graph import TensorSpec
from torch_kband.region.trace import Trace, Untraceable, trace

Dims = frozenset[int]


@dataclass(frozen=True)
class Meaning:
    """What a call does. Equal calls share one."""

    trace: Trace | None
    element: Expr | None = None  # of the result; None if it does not lift
    indices: tuple[Expr, ...] = ()
    problem: str | None = None

    def dims_of(self, expr: Expr) -> Dims:
        return frozenset(
            dim for dim, index in enumerate(self.indices) if isinstance(index, Index) and index in expr.free
        )

    @cached_property
    def loads(self) -> list[tuple[int, Load]]:
        """Each read of an operand, with the operand's number."""
        return [(int(load.tensor.name[2:]), load) for load in self.element.loads()] if self.element else []

    @cached_property
    def remaps(self) -> bool:
        return self.trace is not None and all(step.name in REMAPS for step in self.trace.region.steps)

    @cached_property
    def reduces(self) -> bool:
        return self.element is not None and any(isinstance(node, Reduce) for node in self.element.walk())


@dataclass(eq=False)
class Operation:
    node: Node
    position: int
    first_read: int  # earlier than its position if it takes one result of a call that has several
    spec: TensorSpec | None  # None unless the result is a tensor of a known size
    memory: int | None
    operands: list["Operation"] = field(default_factory=list)
    users: list["Operation"] = field(default_factory=list)
    meaning: Meaning = Meaning(None, problem="it is an input")
    written: list["Operation"] = field(default_factory=list)
    overwritten: bool = False  # its memory is changed in a way that no formula here follows

    @property
    def problem(self) -> str | None:
        if self.overwritten and self.meaning.element:
            return "its result is changed in place through a view or an index"
        return self.meaning.problem

    @property
    def elements(self) -> int:
        return prod(self.spec.shape) if self.spec else 0

    @property
    def is_view(self) -> bool:
        return self.meaning.remaps and not self.written and any(x.memory == self.memory for x in self.operands)

    @property
    def reshapes(self) -> bool:
        """Whether it changes a tensor's sizes in place. Dynamo then keeps only the last ones."""
        return self.node.target in ("squeeze_", "unsqueeze_", "transpose_", "t_", "resize_", "as_strided_", "set_")

    @cached_property
    def needs_no_data(self) -> bool:
        """Whether it follows from positions and constants alone, as a causal mask does."""
        return not self.problem and all(self.operands[number].needs_no_data for number, _ in self.meaning.loads)


def read_graph(graph: Graph) -> list[Operation]:
    """In the graph's order. Later uses of a tensor that was changed in place are pointed at the call that did it."""
    autocasts, meanings = dynamo.autocasts_of(graph), dict[Any, Meaning]()
    operations: dict[Node, Operation] = {}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    sharing: dict[int | None, list[Operation]] = {}
    overwritten: set[int | None] = set()
    for node, position in positions.items():
        tensor = dynamo.is_tensor(node)
        first_read = min([position, *(positions[x] for x in node.all_input_nodes if dynamo.is_unpacked(x))])
        spec, memory = (dynamo.spec_of(node), dynamo.memory_of(node)) if tensor else (None, None)
        new = Operation(node, position, first_read, spec, memory)
        new.operands = [operations[source] for source in _tensor_sources(node)]
        if node.op not in ("placeholder", "get_attr"):
            new.meaning = _meaning(new, autocasts[node], meanings)
            traced = new.meaning.trace
            unknown = traced is None and node.op != "output" and not dynamo.is_fused_attention(node)
            new.written = [new.operands[n] for n in sorted(traced.written)] if traced else new.operands * unknown
        if new.meaning.trace and new.written:
            if _is_plain_update(new, sharing[new.written[0].memory], positions):
                new.written[0].node.replace_all_uses_with(node, lambda user, after=position: positions[user] > after)
            else:
                overwritten.update(target.memory for target in new.written)
        if tensor or not dynamo.is_unpacked(node):
            for operand in new.operands:
                operand.users.append(new)
        operations[node] = new
        sharing.setdefault(new.memory, []).append(new)
    for operation in operations.values():
        operation.overwritten = operation.memory in overwritten
        operation.needs_no_data  # noqa: B018  (in order, so that it never recurses far)
    return list(operations.values())


def _tensor_sources(node: Node) -> list[Node]:
    sources: list[Node] = []

    def note(source: Node) -> None:
        if dynamo.is_tensor(source):
            sources.append(source)
        elif dynamo.is_unpacked(source):
            sources.extend(_tensor_sources(source))

    map_arg((node.args, node.kwargs), note)
    return sources


def _is_plain_update(update: Operation, aliases: list[Operation], positions: dict[Node, int]) -> bool:
    """Whether an in-place call can be read as making a new tensor: nothing sees the old one afterwards."""
    target, *others = update.written
    if any(other is not target for other in others) or not update.meaning.element:
        return False
    if (update.memory, update.spec) != (target.memory, target.spec):
        return False
    if any(alias.node.op in ("placeholder", "get_attr") for alias in aliases):
        return False
    users = (user for alias in aliases if alias is not target for user in alias.node.users)
    return all(positions[user] <= update.position for user in users)


def _meaning(operation: Operation, autocasts: dynamo.Autocasts, known: dict[Any, Meaning]) -> Meaning:
    node, specs = operation.node, [operand.spec for operand in operation.operands if operand.spec]
    if node.op not in ("call_function", "call_method") or not (specs or operation.spec):
        return Meaning(None, problem="it is not a tensor operation")
    if dynamo.is_fused_attention(node):
        return Meaning(None, problem="it is a fused kernel already")
    if len(specs) < len(operation.operands):
        return Meaning(None, problem="a size depends on data")
    devices = [dynamo.example(operand.node).device for operand in operation.operands]

    def describe(source: Node) -> Any:
        if dynamo.is_tensor(source):
            return "tensor"
        if dynamo.is_unpacked(source):
            return source.target, map_arg((source.args, source.kwargs), describe)
        return dynamo.concrete(dynamo.example(source))

    def run(*tensors: torch.Tensor) -> Any:
        remaining = list(tensors)

        def argument(source: Node) -> Any:
            if dynamo.is_tensor(source):
                return remaining.pop(0)
            if dynamo.is_unpacked(source):
                return dynamo.call(source, *map_arg((source.args, source.kwargs), argument))
            if not isinstance(value := dynamo.concrete(dynamo.example(source)), int | float):
                raise Untraceable("an argument is neither a tensor nor a number")
            return value

        arguments = map_arg((node.args, node.kwargs), argument)
        with dynamo.under(autocasts):
            return dynamo.call(node, *arguments)

    key = (node.target, repr(map_arg((node.args, node.kwargs), describe)), *specs, *devices, operation.spec, autocasts)
    if key not in known:
        known[key] = _lifted(run, specs, devices, operation.spec, getattr(node.target, "__name__", node.target))
    return known[key]


def _lifted(
    run: Any, specs: list[TensorSpec], devices: list[torch.device], result: TensorSpec | None, name: str
) -> Meaning:
    try:
        traced = trace(run, specs, devices)
    except Untraceable:
        return Meaning(None, problem=f"{name} cannot be traced")
    outputs = [(spec.shape, spec.dtype) for spec in traced.region.output_specs] if traced.faithful else None
    if result is None or outputs != [(result.shape, result.dtype)]:
        return Meaning(traced, problem=f"there is no rule for {name}")
    try:
        (output,) = lift(traced.region)
    except Unsupported as error:
        return Meaning(traced, problem=str(error))
    return Meaning(traced, output.value, output.target.indices)
