"""A candidate as a region, with the places where it meets the rest of the graph."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.grad_modes import UNEXPLAINED, GradModes, is_ever_written, refusal
from torch_kband.backend.meaning import narrowed
from torch_kband.backend.operations import IN_PLACE, Operation, located
from torch_kband.backend.regions import Candidate
from torch_kband.backend.report import Cause, Kept
from torch_kband.region.activity import gradient_of, without_gradients
from torch_kband.region.graph import Gradient, Region, chained


@dataclass(frozen=True)
class Cut:
    region: Region
    device: torch.device
    members: list[Operation]
    inputs: list[Operation]  # a scalar among them may have to move to the region's device and dtype
    outputs: list[Operation]
    views: list[Operation]  # of outputs, to be taken again after the kernel's call
    before: Node  # the kernel's call goes just before this
    gradient: Gradient | None = None  # of the region, if any is needed
    gradients_are_off: bool = False  # at the call, which needs them
    stopped: frozenset[Operation] = frozenset()  # the members that no gradients pass


def extract(candidate: Candidate, operations: list[Operation]) -> Cut:
    """Raises `Kept` if one call cannot stand for the candidate in the graph as it now is."""
    members, inputs, outputs = _parts(candidate)
    _check_kind(candidate, outputs)
    device = dynamo.example(candidate.seed.node).device
    moved = [x for x in inputs if x.spec and not x.spec.shape]
    if any(dynamo.example(x.node).device != device for x in (*inputs, *outputs) if x not in moved):
        raise Kept(Cause.NOT_LIFTED, "its tensors are on more than one device")
    views = [member for member in members if member in candidate.views]
    shapes = [x for view in views for x in view.operands if x not in (*outputs, *views)]  # as `view_as` reads one
    before = _place(members, inputs + shapes, outputs + views)
    _check_memory(candidate, outputs, before, [x for x in operations if x.written and x.node.graph is before.graph])
    modes = GradModes(operations[0].node.graph)
    if not (gradient := _gradient(candidate, modes)):
        return Cut(region_of(candidate), device, members, inputs, outputs, views, before)
    modes.check_open([before])
    stopped = frozenset(x for x in members if x.node in modes.off)
    return Cut(
        gradient.forward, device, members, inputs, outputs, views, before, gradient, before in modes.off, stopped
    )


def _gradient(candidate: Candidate, modes: GradModes) -> Gradient | None:
    members, inputs, outputs = _parts(candidate)
    active = modes.active([x.node for x in inputs], (x.node for x in members))
    stopped = {x for x in members if x.node in modes.off} if active else set()
    for member in stopped:
        if member in candidate.views or (member.written and dynamo.example(member.node).requires_grad):
            raise refusal("a tensor that has gradients is changed or viewed under torch.no_grad()", member.node)
    gradient = gradient_of(region_of(candidate, stopped), active) if active else None
    for number, output in enumerate(outputs):
        has_gradient, example = bool(gradient and number in gradient.given), dynamo.example(output.node)
        may_gain_one = is_ever_written(output.node) or output.base  # later, or by viewing a tensor that has one
        if has_gradient != example.requires_grad and (has_gradient or not may_gain_one):
            raise refusal(UNEXPLAINED, output.node)
    return gradient


def region_of(candidate: Candidate, stopped: Collection[Operation] = ()) -> Region:
    """Of a candidate without a problem. It is the same before and after any splice.

    No gradients pass the `stopped` members.
    """
    members, inputs, outputs = _parts(candidate)
    numbers = {operation: number for number, operation in enumerate([*inputs, *members])}
    regions = {x: x.meaning.trace.region for x in members if x.meaning.trace}
    regions |= {x: without_gradients(regions[x]) for x in stopped}
    parts = [(region, [numbers[operand] for operand in x.operands]) for x, region in regions.items()]
    calls = [member.call for member in members] if candidate.unlifted else []
    return chained([narrowed(x.spec) for x in inputs if x.spec], parts, [numbers[x] for x in outputs], calls)


def is_symbolic(candidate: Candidate) -> bool:
    return any(dynamo.is_symbolic(node) for x in candidate.members for node in (x.node, *x.reader.all_input_nodes))


def _parts(candidate: Candidate) -> tuple[list[Operation], list[Operation], list[Operation]]:
    """Its members, inputs and outputs, in the graph's order."""
    members = sorted(candidate.members, key=lambda member: member.position)
    inputs = list(dict.fromkeys(x for member in members for x in member.operands if x not in candidate.members))
    inner = candidate.members - candidate.views
    return members, inputs, [x for x in members if x in candidate.results and not inner.issuperset(x.users)]


def _at(problem: str, operation: Operation | None) -> Kept:
    return Kept(Cause.NOT_LIFTED, located(problem, operation))


def _check_kind(candidate: Candidate, outputs: list[Operation]) -> None:
    if candidate.problem:
        raise _at(candidate.problem, candidate.culprit)
    if candidate.seed.obstacle:
        raise Kept(Cause.NOT_LIFTED, candidate.seed.obstacle)
    if not outputs:
        raise Kept(Cause.NOT_LIFTED, "its results are not used")


def _place(members: list[Operation], inputs: list[Operation], outputs: list[Operation]) -> Node:
    """Nodes compare by their order in the graph, which unlike `position` follows earlier splices."""
    inside = {member.node for member in members}
    inside |= {member.reader for member in members if inside.issuperset(member.reader.users)}
    readers = [user for output in outputs for user in output.node.users if user not in inside]
    before = min([members[-1].node.next, *readers])
    if any(x.node >= before for x in inputs):
        raise Kept(Cause.NOT_LIFTED, "one of its results is needed before all its inputs exist")
    return before


def _check_memory(candidate: Candidate, outputs: list[Operation], before: Node, writers: list[Operation]) -> None:
    """The kernel reads all inputs at one moment, sees no write to a member, and gives each output its own memory."""
    staying: set[Operation] = set()  # members that others need too
    for member in sorted(candidate.members - candidate.results, key=lambda member: -member.position):
        if any(user in staying or user not in candidate.members for user in member.users):
            staying.add(member)
    read = {operand.memory for member in candidate.members for operand in member.operands}
    writers = [
        x
        for x in writers
        if (x in staying or x not in candidate.members)
        and not dynamo.is_erased(x.node)
        and any(target.memory in read for target in x.written)
    ]
    for member in sorted(candidate.members, key=lambda member: member.position):
        if not candidate.members.isdisjoint(member.stale):
            raise _at(IN_PLACE, member)
        memories = {operand.memory for operand in member.operands if operand not in candidate.members}
        first, last = sorted((member.reader, before))
        for writer in writers:
            if first <= writer.node < last and any(target.memory in memories for target in writer.written):
                raise _at("an input may be changed in place while the region runs", writer)
    if len({x.memory for x in outputs}) < len(outputs) or any(x.spec and x.spec.span != x.elements for x in outputs):
        raise Kept(Cause.NOT_LIFTED, "its results share memory")
