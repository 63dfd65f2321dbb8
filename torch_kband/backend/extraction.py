"""A candidate as a region, with the places where it meets the rest of the graph."""

from dataclasses import dataclass

import torch

from torch_kband.backend import dynamo
from torch_kband.backend.operations import Operation
from torch_kband.backend.regions import Candidate
from torch_kband.backend.report import Cause, Kept
from torch_kband.region.graph import Region, chained


@dataclass(frozen=True)
class Cut:
    region: Region
    device: torch.device
    members: list[Operation]
    inputs: list[Operation]
    outputs: list[Operation]
    before: Operation  # the kernel's call goes just before this


def extract(candidate: Candidate, operations: list[Operation]) -> Cut:
    """Raises `Kept` if one call cannot stand for the candidate."""
    if candidate.problem:
        line = candidate.culprit and dynamo.line_of(candidate.culprit.node)
        raise Kept(Cause.NOT_LIFTED, candidate.problem + (f" (line {line.number}: {line.code})" if line else ""))
    members = sorted(candidate.members, key=lambda member: member.position)
    inputs = list(dict.fromkeys(x for member in members for x in member.operands if x not in candidate.members))
    outputs = [x for x in members if x in candidate.results and not candidate.members.issuperset(x.users)]
    if not outputs:
        raise Kept(Cause.NOT_LIFTED, "its results are not used")
    if any(dynamo.example(output.node).requires_grad for output in outputs):
        raise Kept(
            Cause.NEEDS_GRADIENTS, "kernels have no backward pass yet; for inference, call it under torch.no_grad()"
        )
    if any(dynamo.is_symbolic(node) for x in members for node in (x.node, *x.node.all_input_nodes)):
        raise Kept(
            Cause.DYNAMIC_SHAPES, "a size or number is symbolic; compile with dynamic=False for one kernel a shape"
        )
    device = dynamo.example(candidate.seed.node).device
    if any(dynamo.example(x.node).device != device for x in (*inputs, *outputs)):
        raise Kept(Cause.NOT_LIFTED, "its tensors are on more than one device")

    readers = (user.first_read for output in outputs for user in output.users if user not in candidate.members)
    before = operations[min(members[-1].position + 1, *readers)]
    if any(x.position >= before.position for x in inputs):
        raise Kept(Cause.NOT_LIFTED, "one of its results is needed before all its inputs exist")
    _check_memory(
        candidate, inputs, outputs, operations[members[0].position : max(before.position, members[-1].position)]
    )

    numbers = {operation: number for number, operation in enumerate([*inputs, *members])}
    parts = [(x.meaning.trace.region, [numbers[operand] for operand in x.operands]) for x in members if x.meaning.trace]
    region = chained([x.spec for x in inputs if x.spec], parts, [numbers[output] for output in outputs])
    return Cut(region, device, members, inputs, outputs, before)


def _check_memory(
    candidate: Candidate, inputs: list[Operation], outputs: list[Operation], span: list[Operation]
) -> None:
    """The kernel reads its inputs later than the graph did, and gives each output memory of its own."""
    staying: set[Operation] = set()  # members that others need too
    for member in sorted(candidate.members - candidate.results, key=lambda member: -member.position):
        if any(user in staying or user not in candidate.members for user in member.users):
            staying.add(member)
    read = {x.memory for x in inputs}
    for operation in span:
        remains = operation in staying or operation not in candidate.members
        if remains and any(target.memory in read for target in operation.written):
            raise Kept(Cause.NOT_LIFTED, "an input may be changed in place while the region runs")
    if any(user.reshapes for x in inputs for user in x.users):
        raise Kept(Cause.NOT_LIFTED, "an input is reshaped in place")
    if len({x.memory for x in outputs}) < len(outputs) or any(x.spec and x.spec.span != x.elements for x in outputs):
        raise Kept(Cause.NOT_LIFTED, "its results share memory")
