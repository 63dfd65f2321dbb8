"""One call of Dynamo's graph, read through ATen: what it computes, and which axes it takes from where."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from torch_kband.backend import dynamo
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Reduce
from torch_kband.lift.call import REMAPS
from torch_kband.lift.lifter import lift
from torch_kband.region.graph import TensorSpec
from torch_kband.region.trace import Trace, Untraceable, trace

Dims = frozenset[int]


@dataclass(frozen=True, eq=False)
class Meaning:
    """What a call does. Equal calls share one."""

    trace: Trace | None
    element: Expr | None = None  # of the result; None if it does not lift
    indices: tuple[Expr, ...] = ()
    problem: str | None = None
    is_exact: bool = False  # running the trace gives the call's one tensor, whether or not it lifts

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
    def gathers(self) -> bool:
        return any(position.reads_data for _, load in self.loads for position in load.indices)

    @cached_property
    def reduces(self) -> bool:
        return self.element is not None and any(isinstance(node, Reduce) for node in self.element.walk())


def tensor_sources(node: Node) -> list[Node]:
    """A call's tensor operands, in order and with repeats."""
    sources: list[Node] = []

    def note(source: Node) -> None:
        if dynamo.is_tensor(source):
            sources.append(source)
        elif dynamo.is_unpacked(source):
            sources.extend(tensor_sources(source))

    map_arg((node.args, node.kwargs), note)
    return sources


def narrowed(spec: TensorSpec) -> TensorSpec:
    """A float64 scalar, such as NumPy makes, as the float32 that it is rounded to when it meets a narrower tensor."""
    return replace(spec, dtype=torch.float32, aligned=True) if not spec.shape and spec.dtype == torch.float64 else spec


def narrowed_operands(specs: list[TensorSpec]) -> list[TensorSpec]:
    return list(map(narrowed, specs)) if any(spec.shape and spec.dtype.is_floating_point for spec in specs) else specs


@dataclass(frozen=True)
class _Number:
    value: Any


@dataclass(frozen=True)
class Detached:
    """A call without its graph. `Node` stands for each tensor operand."""

    target: Any
    arguments: Any

    @staticmethod
    def of(node: Node, number: Callable[[Any], Any] = dynamo.concrete) -> "Detached":
        """`number` says what to keep of a symbolic one."""

        def argument(source: Node) -> Any:
            if dynamo.is_tensor(source):
                return Node
            if dynamo.is_unpacked(source):
                return Detached.of(source, number)
            value = dynamo.example(source)
            return _Number(number(value) if isinstance(value, dynamo.SYMBOLS) else value)

        return Detached(node.target, map_arg((node.args, node.kwargs), argument))

    def function(self, autocasts: dynamo.Autocasts, number: Callable[[Any], Any] = lambda x: x) -> Callable[..., Any]:
        def run(*tensors: torch.Tensor) -> Any:
            with dynamo.under(autocasts):
                return self._run(list(tensors), number)

        return run

    def _run(self, tensors: list[torch.Tensor], number: Callable[[Any], Any]) -> Any:
        def argument(item: Any) -> Any:
            if isinstance(item, _Number) and not isinstance(item := number(item.value), int | float):
                raise Untraceable("an argument is neither a tensor nor a number")
            if isinstance(item, Detached):
                return item._run(tensors, number)
            return tensors.pop(0) if item is Node else item

        return dynamo.call(self, *map_aggregate(self.arguments, argument))


def meaning_of(
    node: Node,
    operands: Sequence[TensorSpec | None],
    result: TensorSpec | None,
    autocasts: dynamo.Autocasts,
    known: dict[Any, Meaning],
) -> Meaning:
    specs = [spec for spec in operands if spec]
    if node.op not in ("call_function", "call_method") or not (operands or result):
        return Meaning(None, problem="it is not a tensor operation")
    if dynamo.is_fused_attention(node):
        return Meaning(None, problem="it is a fused kernel already")
    if len(specs) < len(operands):
        return Meaning(None, problem="a size depends on data")
    if any(map(dynamo.bodies_of, (node, *filter(dynamo.is_unpacked, node.all_input_nodes)))):
        return Meaning(None, problem="it passes through a higher-order call")
    specs, sources, call = narrowed_operands(specs), tensor_sources(node), Detached.of(node)
    devices = [dynamo.example(source).device for source in sources]
    key = (call.target, repr(call.arguments), *specs, *devices, result, autocasts)
    if key not in known:
        read = partial(_lifted, call.function(autocasts), specs, result, dynamo.name_of(node))
        # Views are the same on every device, and meta tensors are far quicker. Each step of a loop has new ones.
        aliases = result and len(sources) == 1 and dynamo.memory_of(node) == dynamo.memory_of(sources[0])
        quick = read([torch.device("meta")]) if aliases else None
        known[key] = quick if quick and quick.element and quick.remaps else read(devices)
    return known[key]


def _lifted(
    run: Callable[..., Any], specs: list[TensorSpec], result: TensorSpec | None, name: str, devices: list[torch.device]
) -> Meaning:
    try:
        traced = trace(run, specs, devices)
    except Untraceable:
        return Meaning(None, problem=f"{name} cannot be traced")
    if traced.random:
        return Meaning(traced, problem=f"{name} draws random numbers")
    outputs = [(spec.shape, spec.dtype) for spec in traced.region.output_specs] if traced.faithful else None
    if result is None or outputs != [(result.shape, result.dtype)]:
        return Meaning(traced, problem=f"there is no rule for {name}")
    try:
        (output,) = lift(traced.region)
    except Unsupported as error:
        return Meaning(traced, problem=str(error), is_exact=True)
    return Meaning(traced, output.value, output.target.indices, is_exact=True)
