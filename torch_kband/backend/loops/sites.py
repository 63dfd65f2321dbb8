"""The places in a graph where a loop may be: a node that hides a function, or a long repetition."""

from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torch_kband.backend import dynamo
from torch_kband.backend.loops import calls
from torch_kband.backend.loops.repeats import find_repeats
from torch_kband.backend.ops.bodies import Body, body_of
from torch_kband.backend.report import Cause, Kept


@dataclass(frozen=True, eq=False)
class Site:
    nodes: list[Node]
    line: str
    around: dynamo.Autocasts  # the blocks around the call of its graph
    body: Body | None = None  # None for a loop that Dynamo unrolled
    obstacle: Kept | None = None

    @property
    def device(self) -> torch.device:
        examples = (x for node in self.nodes for x in tree_leaves(dynamo.example(node)) if isinstance(x, torch.Tensor))
        return next((x.device for x in examples if x.dim() or x.is_cuda), torch.device("cpu"))

    @property
    def has_gradients(self) -> bool:
        results = (x for node in self.nodes if not calls.is_alias(node) for x in tree_leaves(dynamo.example(node)))
        return any(isinstance(x, torch.Tensor) and x.requires_grad for x in results)

    def check(self) -> None:
        """Raises `Kept` if no kernel can stand here, whatever the loop computes."""
        if self.obstacle:
            raise self.obstacle
        nodes = dict.fromkeys(x for node in self.nodes for x in (node, *node.all_input_nodes))
        if not (self.body and self.body.recordings) and any(map(dynamo.is_symbolic, nodes)):
            raise Kept(Cause.DYNAMIC_SHAPES, dynamo.SYMBOLIC)
        graph = self.nodes[0].graph
        if dynamo.may_have_tangents(graph):
            raise Kept(Cause.NOT_LIFTED, "it needs forward-mode derivatives")
        if not self.body and (odd := next((x for x in self.nodes if not calls.is_plain(x)), None)):
            raise Kept(Cause.NOT_LIFTED, f"a step calls {dynamo.name_of(odd)}, which no kernel can do")
        tensors = [dynamo.example(node) for node in nodes if dynamo.is_tensor(node)]
        if (device := self.device) and any(x.device != device and x.dim() for x in tensors):
            raise Kept(Cause.NOT_LIFTED, "its tensors are on more than one device")


def find_sites(graph: Graph, around: dynamo.Autocasts = (), obstacle: Kept | None = None) -> list[Site]:
    """In the order they run, with those in the graphs of higher-order calls."""
    starts = {x.nodes[0]: Site(x.nodes, _line_of(x.nodes), around, None, obstacle) for x in find_repeats(graph)}
    inside = {node for site in starts.values() for node in site.nodes}
    sites: list[Site] = []
    seen: set[Graph] = set()
    for node, blocks in dynamo.autocasts_of(graph, around).items():
        if node in starts:
            sites.append(starts[node])
        if node.op != "call_function" or (node in inside and calls.is_plain(node)):
            continue
        try:
            if body := body_of(node):
                sites.append(Site([node], body.line, around, body, obstacle))
                continue
        except Kept as kept:
            sites.append(Site([node], _line_of([node]), around, None, kept))
            continue
        for inner in dynamo.bodies_of(node):
            if inner not in seen:
                seen.add(inner)
                own = Kept(Cause.NOT_LIFTED, f"it is inside {dynamo.name_of(node)}")
                sites += find_sites(inner, blocks, obstacle or (None if dynamo.is_checkpoint(node) else own))
    # Calls that merely repeat around functions with loops of their own are no loop to replace.
    hidden = {site.nodes[0] for site in sites if site.body}
    return [site for site in sites if site.body or hidden.isdisjoint(site.nodes)]


def _line_of(nodes: list[Node]) -> str:
    """Of the first call that computes something from what an earlier one computed."""
    computed: set[int] = set()
    for node in nodes:
        if dynamo.is_tensor(node) and not calls.is_alias(node):
            if len(node.all_input_nodes) > 1 and not computed.isdisjoint(calls.read(node)):
                break
            computed.add(dynamo.memory_of(node))
    return dynamo.line_text(node)
