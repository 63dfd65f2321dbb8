"""Finding regions by following axes.

A seed pairs an axis of one operand with an axis of another, as q @ k.T does. Tensors that still hold both axes are
wide. A region is the wide tensors, the reductions that end them, and the cheap work on either side.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod

import torch

from torch_kband.backend import dynamo
from torch_kband.backend.operations import Dims, Operation
from torch_kband.formula.nodes import Reduce, Scan
from torch_kband.lower.frame import MAX_FEATURES

Axes = tuple[Dims, Dims]  # the dimensions that hold the rows, and those that hold the columns
MAX_OPERATIONS = 300


@dataclass
class Candidate:
    seed: Operation
    members: set[Operation] = field(default_factory=set)
    wide: dict[Operation, Axes] = field(default_factory=dict)
    results: set[Operation] = field(default_factory=set)  # the members that follow from the seed and are not wide
    problem: str | None = None
    culprit: Operation | None = None

    @property
    def cost(self) -> int:
        """Elements of the largest temporary."""
        return max(operation.elements for operation in self.wide)

    def refuse(self, problem: str, culprit: Operation) -> None:
        if not self.problem:
            self.problem, self.culprit = problem, culprit


def find_candidates(operations: list[Operation]) -> list[Candidate]:
    """In the graph's order. One with a problem is there for the report."""
    seeds = {operation: axes for operation in operations if (axes := _crossing(operation))}
    claimed: set[Operation] = set()
    found = []
    for seed in sorted(seeds, key=lambda seed: _priority(seed, seeds[seed])):
        candidate = Candidate(seed, {seed}, {seed: seeds[seed]})
        if seed in claimed or not _grow(candidate, claimed):
            continue
        is_blocked = candidate.culprit is not None and candidate.culprit.meaning.trace is not None
        if candidate.results or (is_blocked and seed.meaning.reduces and not _is_projection(seed)):
            if not candidate.problem:
                _add_epilogue(candidate)
                _add_sources(candidate, claimed)
                _trim_views(candidate)
            claimed |= {*candidate.wide, *candidate.results}
            found.append(candidate)
    return sorted(found, key=lambda candidate: candidate.seed.position)


def _size(operation: Operation, dims: Dims) -> int:
    assert operation.spec is not None
    return prod(operation.spec.shape[dim] for dim in dims)


def _origin(operation: Operation) -> Operation:
    while operation.meaning.remaps and operation.operands:
        operation = operation.operands[0]
    return operation


def _varying(operation: Operation) -> list[tuple[Operation, Dims]]:
    """The operands that hold data, each with the result's dimensions that it varies along."""
    reads = ((operation.operands[number], operation.meaning.dims_of(load)) for number, load in operation.meaning.loads)
    return [(operand, dims) for operand, dims in reads if not operand.needs_no_data]


def _crossing(operation: Operation) -> Axes | None:
    element = operation.meaning.element
    if element is None or element.kind != "float":
        return None
    pairs = [(a, b) for a in _varying(operation) for b in _varying(operation) if a[1] - b[1] and b[1] - a[1]]
    if not pairs:
        return None
    (left, rows), (right, columns) = pairs[0]
    axes = rows - columns, columns - rows
    if operation.meaning.reduces:
        terms = max(node.index.extent for node in element.walk() if isinstance(node, Reduce))
        weights = any(isinstance(dynamo.example(_origin(x).node), torch.nn.Parameter) for x in (left, right))
        if (weights and not rows & columns) or terms > max(MAX_FEATURES, min(_size(operation, dims) for dims in axes)):
            return None  # an ordinary layer, or a product that shrinks its operands
    return axes


def _is_projection(seed: Operation) -> bool:
    origins = [_origin(operand) for operand in seed.operands]
    is_matrix_input = [not x.operands and x.spec is not None and len(x.spec.shape) <= 2 for x in origins]
    return seed.meaning.reduces and any(is_matrix_input) and not all(is_matrix_input)


def _priority(seed: Operation, axes: Axes) -> tuple[int, ...]:
    """Scores come before the projections that feed them, and before the product that consumes them."""
    return _is_projection(seed), -min(_size(seed, dims) for dims in axes), not seed.meaning.reduces, seed.position


def _in_order(
    start: Iterable[Operation], sign: int
) -> tuple[Iterator[Operation], Callable[[Iterable[Operation]], None]]:
    """Operations one by one, first to last or last to first, and a way to add more on the way."""
    seen: set[Operation] = set()
    heap: list[tuple[int, Operation]] = []

    def add(operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation not in seen:
                seen.add(operation)
                heapq.heappush(heap, (sign * operation.position, operation))

    def each() -> Iterator[Operation]:
        while heap:
            yield heapq.heappop(heap)[1]

    add(start)
    return each(), add


def _axes_after(operation: Operation, wide: dict[Operation, Axes]) -> Axes | None:
    """Where the wide operands' axes are in the result. None if it has lost one."""
    meaning, found = operation.meaning, (set[int](), set[int]())
    for number, operand in enumerate(operation.operands):
        loads = [load for read, load in meaning.loads if read == number]
        for dims, targets in zip(wide.get(operand, ()) if loads else (), found):
            for dim in dims:
                reached = {target for load in loads for target in meaning.dims_of(load.indices[dim])}
                if not reached:
                    return None
                targets |= reached
    is_diagonal = found[0] == found[1] and operation.elements < max(x.elements for x in operation.operands)
    return None if is_diagonal or not found[0] else (frozenset(found[0]), frozenset(found[1]))


def _axes_before(operation: Operation, axes: Axes, number: int) -> Axes:
    meaning = operation.meaning
    reads = [
        (dim, meaning.dims_of(at))
        for read, load in meaning.loads
        if read == number
        for dim, at in enumerate(load.indices)
    ]
    rows, columns = (frozenset(dim for dim, targets in reads if targets & dims) for dims in axes)
    return rows, columns


def _grow(candidate: Candidate, claimed: set[Operation]) -> bool:
    """Follow the wide tensors forward. False if they run into another region."""
    if candidate.seed.problem:
        candidate.refuse(candidate.seed.problem, candidate.seed)
    users, add = _in_order(candidate.seed.users, +1)
    for user in users:
        if user in claimed:
            return False
        wide = [operand for operand in user.operands if operand in candidate.wide]
        if user.meaning.element and not any(user.operands[number] in wide for number, _ in user.meaning.loads):
            continue  # it only takes their shape
        if user.problem:
            candidate.refuse("the score matrix itself is a result" if user.node.op == "output" else user.problem, user)
        if user.meaning.element:
            axes = _axes_after(user, candidate.wide)
        else:  # go on past it, so that the rest of this attention is not taken for another one
            axes = next(
                (candidate.wide[x] for x in wide if user.spec and x.spec and x.spec.shape == user.spec.shape), None
            )
        if axes:
            candidate.wide[user] = axes
            add(user.users)
        elif user.meaning.element:
            candidate.results.add(user)
    candidate.members = {*candidate.wide, *candidate.results}
    if len(candidate.members) > MAX_OPERATIONS:
        candidate.problem, candidate.culprit = f"it has more than {MAX_OPERATIONS} operations", candidate.seed
    else:
        _add_between(candidate)
    return True


def _add_between(candidate: Candidate) -> None:
    """What leads from a row's result back into the region, such as a normaliser."""
    end = max(member.position for member in candidate.members)
    later, add = _in_order((user for result in candidate.results for user in result.users), +1)
    following = []
    for operation in later:
        if operation.position < end:
            following.append(operation)
            add(operation.users)
    for operation in reversed(following):
        if operation not in candidate.members and any(user in candidate.members for user in operation.users):
            if operation.problem:
                candidate.refuse(operation.problem, operation)
            candidate.members.add(operation)
            candidate.results.add(operation)


def _add_epilogue(candidate: Candidate) -> None:
    """Pointwise work on the results alone, and their move into the layout that the next layer wants."""
    users, add = _in_order((user for result in candidate.results for user in result.users), +1)
    for user in users:
        element, own = user.meaning.element, [operand for operand in user.operands if operand in candidate.results]
        if user in candidate.members or user.problem or element is None or element.depth:
            continue
        if not all(operand in own or operand.needs_no_data for operand in user.operands):
            continue
        takes_over = any(all(x is user or x in candidate.members for x in operand.users) for operand in own)
        if takes_over and user.elements == max(operand.elements for operand in own):
            candidate.members.add(user)
            candidate.results.add(user)
            add(user.users)


def _add_sources(candidate: Candidate, claimed: set[Operation]) -> None:
    """Masks, biases and decays, which are wide too, and what is cheaper to redo in the kernel than to store."""
    members, axes = candidate.members, dict(candidate.wide)
    vector_limit = max(operand.elements for operand in candidate.seed.operands) // 2
    sources, add = _in_order(members, -1)
    for source in sources:
        if source not in members:
            if source.problem or source in claimed or len(members) >= MAX_OPERATIONS:
                continue
            is_wide = source in axes and all(axes[source])
            if not (
                is_wide or source.needs_no_data or source.meaning.remaps or _is_cheap(source, members, vector_limit)
            ):
                continue
            members.add(source)
            if is_wide and _crossing(source) and source.meaning.reduces:
                candidate.wide[source] = axes[source]
        for number, _ in source.meaning.loads:
            operand = source.operands[number]
            if source in axes and operand not in axes:
                axes[operand] = _axes_before(source, axes[source], number)
        add(source.operands)


def _is_cheap(operation: Operation, members: set[Operation], vector_limit: int) -> bool:
    """A function of one tensor that only the region uses: pointwise, or a running sum of a small tensor."""
    element = operation.meaning.element
    assert element is not None
    if operation.meaning.reduces or any(user not in members for user in operation.users):
        return False
    if any(isinstance(node, Scan) for node in element.walk()) and operation.elements > vector_limit:
        return False
    return len({operand for operand, _ in _varying(operation)}) == 1 and not operation.written


def _trim_views(candidate: Candidate) -> None:
    """Views at the edges cost nothing outside, and leave the region the same wherever its inputs come from."""
    members = candidate.members
    for member in sorted(candidate.results, key=lambda member: -member.position):
        if member.is_view and not any(user in members for user in member.users):
            members.remove(member)
            candidate.results.remove(member)
    for member in sorted(members - candidate.results - set(candidate.wide), key=lambda member: member.position):
        if member.is_view and (source := member.operands[0]) not in members and member.spec:
            alone = sum(user in members for user in source.users) == 1
            keeps_rows = member.spec.strides[-1:] == (1,) and 0 not in member.spec.strides
            if keeps_rows and (alone or member.elements < source.elements):
                members.remove(member)
