"""A span as a program: a region whose loops are single steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torch_kband.backend import dynamo
from torch_kband.backend.loops import calls
from torch_kband.backend.loops.parts import RegionBuilder
from torch_kband.backend.loops.span import Span
from torch_kband.backend.operations import IN_PLACE
from torch_kband.backend.ops.bodies import Body
from torch_kband.region.graph import Ref, Region, TensorSpec
from torch_kband.region.rolling import roll
from torch_kband.region.trace import Untraceable, trace

Blocks = dict[Node, dynamo.Autocasts]


class Programs:
    """Equal spans are traced once. Everything raises `Untraceable`."""

    def __init__(self) -> None:
        self._known: dict[Any, Region | Untraceable] = {}

    def of_unrolled(self, span: Span, blocks: Blocks, gradients: bool = False) -> Region:
        """Its outputs are the span's, and then the new values of the inputs that it changes."""
        function = partial(_run, span.nodes, span.inputs, span.outputs, span.changed, blocks)
        return self._rolled(function, span.nodes, span.inputs, span.outputs, blocks, gradients)

    def of_body(self, node: Node, body: Body, blocks: Blocks, gradients: bool = False) -> Region:
        """Its inputs are the node's tensor arguments, and its outputs all the tensors of the result."""

        def function(*tensors: torch.Tensor) -> Any:
            args, kwargs = arguments_of(node, tensors)
            with dynamo.under(blocks[node]):
                return body.function(*args, **kwargs)

        known = None if gradients else body.program  # which says nothing of what stops gradients
        return known or self._rolled(function, [node], operands_of(node), [], blocks, gradients)

    def _rolled(
        self,
        function: Callable[..., Any],
        nodes: list[Node],
        inputs: list[Node],
        outputs: list[Node],
        blocks: Blocks,
        gradients: bool,
    ) -> Region:
        specs, devices = _layouts(inputs)
        numbers: dict[Node, Any] = {node: Ref(number) for number, node in enumerate([*inputs, *nodes])}
        arguments = (repr(map_arg((x.args, x.kwargs), lambda source: numbers.get(source, source))) for x in nodes)
        described = tuple(zip((x.target for x in nodes), arguments, (blocks[x] for x in nodes)))
        memories: dict[int, int] = {}
        sharing = tuple(memories.setdefault(dynamo.memory_of(x), len(memories)) for x in inputs)
        # A subgraph is known by its name, which holds within one module only.
        owner = nodes[0].graph if any(map(dynamo.bodies_of, nodes[:1])) else None
        key = (described, *specs, *devices, sharing, tuple(numbers[x] for x in outputs), owner, gradients)
        if (program := self._known.get(key)) is None:
            try:
                rolled = roll(function, specs, devices, mark=lambda: None, gradients=gradients)
                is_irregular = rolled.unrolled and not rolled.region.loops
                program = Untraceable(rolled.unrolled[0].reason) if is_irregular else rolled.region
            except Untraceable as error:
                program = error
            self._known[key] = program
        if isinstance(program, Untraceable):
            raise program
        return program


def operands_of(node: Node) -> list[Node]:
    return calls.tensors_in((node.args, node.kwargs))


def arguments_of(node: Node, tensors: Sequence[Any]) -> tuple[Any, Any]:
    """The node's arguments, with these in place of its operands."""
    remaining = iter(tensors)

    def argument(source: Node) -> Any:
        if dynamo.is_tensor(source):
            return next(remaining)
        if source.op == "get_attr":
            return attrgetter(str(source.target))(source.graph.owning_module)
        raise Untraceable("an argument is neither a tensor nor a constant")

    return map_arg((node.args, node.kwargs), argument)


def results_of(node: Node, value: Any = None, start: int = 0) -> Iterator[tuple[Node, int]]:
    """The nodes that take the tensors of its result, each with its number among these."""
    value = dynamo.example(node) if value is None else value
    if isinstance(value, torch.Tensor):
        yield node, start
        return
    for user in node.users:
        if not calls.is_one_of_several(user) or not isinstance(index := user.args[1], int):
            raise Untraceable("its result is not taken apart into tensors")
        if value[index] is not None:
            earlier = sum(isinstance(x, torch.Tensor) for x in tree_leaves(value[:index]))
            yield from results_of(user, value[index], start + earlier)


def with_neighbours(span: Span, node: Node, program: Region, blocks: Blocks) -> Region:
    """The program of a span around one node, from the program of that node's body."""
    builder = RegionBuilder(_layouts(span.inputs)[0])
    refs = {x: Ref(number) for number, x in enumerate(span.inputs)}

    def add(nodes: list[Node]) -> None:
        inputs = list(dict.fromkeys(x for user in nodes for x in user.all_input_nodes if x in refs))
        outputs = list(filter(dynamo.is_tensor, nodes))
        if outputs:
            traced = trace(partial(_run, nodes, inputs, outputs, [], blocks), *_layouts(inputs))
            if not traced.faithful or traced.random:
                raise Untraceable("a call next to the loop cannot be traced")
            refs.update(zip(outputs, builder.inline(traced.region, [refs[x] for x in inputs])))

    following = {node}
    for member in span.nodes:
        if not following.isdisjoint(member.all_input_nodes):
            following.add(member)
    add([x for x in span.nodes if x not in following])
    results = builder.inline(program, [refs[x] for x in operands_of(node)])
    refs.update((x, results[number]) for x, number in results_of(node))
    add([x for x in span.nodes if x in following and x not in refs and x is not node and not _unpacks(x, node)])
    return builder.region((refs[x] for x in span.outputs), program.allow_tf32)


def _unpacks(part: Node, call: Node) -> bool:
    return calls.is_one_of_several(part) and (part.args[0] is call or _unpacks(part.all_input_nodes[0], call))


def _layouts(nodes: list[Node]) -> tuple[list[TensorSpec], list[torch.device]]:
    return [cast(TensorSpec, dynamo.spec_of(x)) for x in nodes], [dynamo.example(x).device for x in nodes]


def _run(
    nodes: list[Node], inputs: list[Node], outputs: list[Node], changed: list[Node], blocks: Blocks, *tensors: Any
) -> list[torch.Tensor]:
    values = {x: _writable(tensor) if x in changed else tensor for x, tensor in zip(inputs, tensors)}
    versions = list(map(dynamo.version_of, tensors))
    opened: dynamo.Autocasts = ()
    with ExitStack() as stack:
        for node in nodes:
            if blocks[node] != opened:
                stack.close()
                stack.enter_context(dynamo.under(opened := blocks[node]))
            values[node] = dynamo.call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
    if versions != list(map(dynamo.version_of, tensors)):
        raise Untraceable(IN_PLACE)
    return [*(values[x] for x in outputs), *(values[x].clone() for x in changed)]


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with its strides, which decide whether `reshape` and `contiguous` give a view."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
