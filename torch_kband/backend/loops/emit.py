"""A program as nodes of Dynamo's graph, in the place of its span."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo
from torch_kband.backend.grad_modes import UNEXPLAINED, refusal
from torch_kband.backend.loops.carve import Core
from torch_kband.backend.loops.parts import Dataflow
from torch_kband.backend.loops.span import Span, same_tensor
from torch_kband.backend.snapshots import snapshot_for
from torch_kband.region.graph import Ref, Step, TensorSpec
from torch_kband.region.run import call_arguments, step_operator, unrolled

aten = torch.ops.aten


class Emitter:
    """Adds nodes after the span. The graph computes what it did until `take_over`, and `undo` removes them."""

    def __init__(self, span: Span, device: torch.device, is_cast: bool, trace: str | None, trains: bool) -> None:
        self.span, self.device, self.is_cast, self.trace, self.trains = span, device, is_cast, trace, trains
        self.graph, self.before = span.nodes[-1].graph, span.nodes[-1].next
        self.added: list[Node] = []
        self.new: dict[Node, Node] = {}  # for each node of the span that is needed later

    def emit(self, flow: Dataflow, calling: Sequence[tuple[Core, Any]]) -> None:
        """Each core comes with the operator that stands for it. Any other loop is written out step by step."""
        span, examples = self.span, dynamo.on_examples(self.span.inputs[0], self.trains)
        try:
            with self.graph.inserting_before(self.before), examples, self._uncast():
                values = {Ref(number): self._input(x) for number, x in enumerate(span.inputs)}
                for core, operator in calling:
                    call = self._call(operator, *self._values(flow, core.inputs, values))
                    values.update((ref, self._call(getitem, call, n)) for n, ref in enumerate(core.outputs))
                results = self._values(flow, flow.region.outputs, values)
                self._finish(results, {dynamo.memory_of(x) for x in span.inputs})
        except BaseException:
            self.undo()
            raise

    def take_over(self) -> None:
        own = {*self.span.nodes, *self.added}
        for old in self.span.outputs:
            dynamo.inherit_memory(self.new[old], old)
        for old, new in self.new.items():
            old.replace_all_uses_with(new, lambda user: user not in own)

    def erase_span(self) -> None:
        for node in reversed(self.span.nodes):
            if not node.users and not dynamo.is_erased(node):
                self.graph.erase_node(node)

    def undo(self) -> None:
        for node in reversed(self.added):
            self.graph.erase_node(node)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        values, named = map_arg((args, kwargs), dynamo.example)
        example = target(*values, **named)
        node = self._add(self.graph.call_function(target, args, kwargs))
        node.meta["example_value"] = example
        return node

    def _add(self, node: Node) -> Node:
        node.meta["stack_trace"] = self.trace
        self.added.append(node)
        return node

    @contextmanager
    def _uncast(self) -> Iterator[None]:
        """The program holds autocast's casts already."""
        arguments = (self.device.type, None, False, None)
        block = self._add(self.graph.call_function(dynamo.ENTER_AUTOCAST, arguments)) if self.is_cast else None
        yield
        if block:
            self._add(self.graph.call_function(dynamo.EXIT_AUTOCAST, (block,)))

    def _input(self, node: Node) -> Node:
        example = dynamo.example(node)
        if self.trains and (copy := snapshot_for(node)):
            node = self._call(copy, node)
        if example.requires_grad and not self.trains:  # gradients may be on again where the span ends
            node = self._call(aten.detach.default, node)
        if example.device != self.device:
            node = self._call(aten._to_copy.default, node, device=self.device, non_blocking=self.device.type == "cuda")
        return node

    def _values(self, flow: Dataflow, refs: Sequence[Ref], values: dict[Ref, Node]) -> list[Node]:
        for position in sorted(flow.leading_to(refs, values)):
            step, results = flow.region.steps[position], flow.results[position]
            if loop := step.loop:
                operands, body = [values[ref] for ref in step.refs()], partial(self._inlined, Dataflow(loop.body))
                values.update(zip(results, unrolled(loop, operands, body, self._call)))
            else:
                used = [part for part, ref in enumerate(results) if flow.readers[ref]]
                values.update(zip((results[part] for part in used), self._step(step, used, values)))
        return [values[ref] for ref in refs]

    def _step(self, step: Step, parts: list[int], values: Mapping[Ref, Node]) -> list[Node]:
        args, kwargs = call_arguments(step, values.__getitem__, self.device)
        if step.name == "copy" and self.trains:  # it has no derivative
            return [self._call(aten.copy_.default, self._call(aten.clone.default, args[0]), args[1])]
        node = self._call(step_operator(step), *args, **kwargs)
        return [node] if dynamo.is_tensor(node) else [self._call(getitem, node, part) for part in parts]

    def _inlined(self, body: Dataflow, inputs: list[Node]) -> list[Node]:
        return self._values(body, body.region.outputs, dict(zip(body.inputs, inputs)))

    def _finish(self, results: list[Node], memories: set[int]) -> None:
        """Each output gets its old layout and a memory of its own, and the changed inputs their new values."""
        span = self.span
        for old, node in zip((*span.outputs, *span.changed), results, strict=True):
            wanted, found = TensorSpec.of(dynamo.example(old)), TensorSpec.of(dynamo.example(node))
            if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
                raise ValueError(f"the traced loop gives {found} where the graph has {wanted}")
            if dynamo.example(node).requires_grad and not dynamo.example(old).requires_grad:
                raise refusal(UNEXPLAINED, old)
            if dynamo.memory_of(node) in memories or (old not in span.changed and _layout(old) != _layout(node)):
                node = self._copy(node, wanted)
            memories.add(dynamo.memory_of(node))
            self.new[old] = node
        for old in span.changed:
            self._call(aten.copy_.default, old, self.new.pop(old))
        for old in span.aliases:
            if same := same_tensor(old):
                self.new[old] = self.new.get(same[0], same[0])
            else:
                self.new[old] = self._again(old)

    def _copy(self, node: Node, like: TensorSpec) -> Node:
        """A permuted clone, since Inductor and the region finders see through both."""
        order = sorted(range(len(like.shape)), key=lambda dim: -like.strides[dim])
        node = self._call(aten.permute.default, node, order)
        node = self._call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self._call(aten.permute.default, node, [order.index(dim) for dim in range(len(order))])

    def _again(self, view: Node) -> Node:
        node = self._add(self.graph.node_copy(view, lambda source: self.new.get(source, source)))
        node.meta["example_value"] = dynamo.call(node, *map_arg((node.args, node.kwargs), dynamo.example))
        return node


def _layout(node: Node) -> list[int]:
    tensor = dynamo.example(node)
    return [tensor.storage_offset(), *(stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)]
