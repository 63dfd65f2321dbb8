"""What a graph does to autograd besides computing: blocks without gradients, transforms and hooks."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.fx import Graph, Node

from torch_kband.backend import dynamo
from torch_kband.backend.report import Cause, Kept

UNEXPLAINED = "its gradients do not flow as its operations say"
_MEDDLES = re.compile(r"^(detach_|requires_grad_|retain_grad)$|register_\w*hook")
_ENTERS = re.compile(r"^_(enter_inference_mode|\w+_increment_nesting)$")
_LEAVES = re.compile(r"^_(exit_inference_mode|\w+_decrement_nesting)$")


class GradModes:
    """Of the graph being compiled, with those of its higher-order calls. Make it in the backend's own grad mode."""

    def __init__(self, graph: Graph) -> None:
        self.off: set[Node] = set()  # the nodes that run without gradients
        self._enclosed: set[Node] = set()  # by inference mode or a transform, where the grad mode is not all
        self._meddlers: dict[int, Node] = {}  # by memory
        self._read(graph, torch.is_grad_enabled(), ())

    def _read(self, graph: Graph, is_on: bool, blocks: tuple[bool, ...]) -> None:
        """Each open block says whether it is in inference mode."""
        for node in graph.nodes:
            if not is_on or any(blocks):
                self.off.add(node)
            if blocks:
                self._enclosed.add(node)
            name = dynamo.name_of(node) if node.op.startswith("call") else ""
            if node.target is dynamo.SET_GRAD_MODE:
                is_on = bool(node.args[0])
            elif _ENTERS.match(name):
                blocks = (*blocks, "inference" in name and all(node.args))
            elif _LEAVES.match(name):
                blocks = blocks[:-1]
            elif _MEDDLES.search(name):
                self._meddlers.update((dynamo.memory_of(x), node) for x in node.all_input_nodes if dynamo.is_tensor(x))
            elif node.kwargs.get("requires_grad") and dynamo.is_tensor(node):
                self._meddlers[dynamo.memory_of(node)] = node
            elif dynamo.is_higher_order(node):
                for body in dynamo.bodies_of(node):
                    self._read(body, is_on, blocks)

    def active(self, inputs: list[Node], members: Iterable[Node]) -> list[int]:
        """The inputs that need gradients from these calls. Raises `Kept` if one operator cannot give them."""
        members = list(members)
        if self.off.issuperset(members):
            return []
        # Dynamo's example of such a tensor only tells how it ends up.
        for node in filter(dynamo.is_tensor, (*inputs, *members) if self._meddlers else ()):
            if meddler := self._meddlers.get(dynamo.memory_of(node)):
                raise refusal(f"{dynamo.name_of(meddler)} changes what autograd does with one of its tensors", meddler)
        active = [number for number, node in enumerate(inputs) if dynamo.example(node).requires_grad]
        if active:
            self.check_open(members)
        return active

    def check_open(self, nodes: Iterable[Node]) -> None:
        if node := next((x for x in nodes if x in self._enclosed), None):
            raise refusal("a part of it runs in inference mode or under a torch.func transform", node)


def refusal(problem: str, node: Node) -> Kept:
    line = dynamo.line_of(node)
    return Kept(Cause.NEEDS_GRADIENTS, problem + (f" (line {line.number}: {line.code})" if line else ""))


def is_ever_written(node: Node) -> bool:
    """By this graph, before or after it is read. A tensor from inference mode does not tell."""
    example = dynamo.example(node)
    return example.is_inference() or dynamo.version_of(example) > 0


@contextmanager
def gradients_on(graph: Graph, are_off: bool) -> Iterator[None]:
    """For the nodes that are added inside, at a place where gradients may be off."""
    if are_off:
        graph.call_function(dynamo.SET_GRAD_MODE, (True,))
    yield
    if are_off:
        graph.call_function(dynamo.SET_GRAD_MODE, (False,))
