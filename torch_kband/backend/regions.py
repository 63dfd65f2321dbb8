"""Growing regions from seeds by following axes.

Tensors that still hold both of a seed's axes are wide. A region is the wide tensors, the reductions that end them, and
the cheap work on either side.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch_kband.backend.operations import Operation
from torch_kband.backend.report import Kept
from torch_kband.backend.seeds import Axes, crossing, find_seeds, is_projection, is_square, varying
from torch_kband.formula.nodes import Scan

MAX_OPERATIONS = 300
MAX_REDUCTIONS = 8


@dataclass(eq=False)
class Candidate:
    seed: Operation
    members: set[Operation] = field(default_factory=set)
    wide: dict[Operation, Axes] = field(default_factory=dict)
    results: set[Operation] = field(default_factory=set)  # the members that follow from the seed and are not wide
    problem: str | None = None
    culprit: Operation | None = None
    unlifted: str | None = None  # why the compiler has no kernel for it, though another may stand in its place
    views: set[Operation] = field(default_factory=set)  # members that others need too, and that view its results
    is_layer: bool = False  # an ordinary one
    passed_over: Kept | None = None  # why such a layer is not searched
    saves_memory: bool = False  # its kernels are wanted even if they are slower

    @property
    def cost(self) -> int:
        """Elements of the score matrix, of a layer's largest tensor, or of all that unlifted operations read."""
        if self.unlifted:
            return sum(operand.elements for result in self.results for operand in result.operands)
        return max(operation.elements for operation in (self.members if self.is_layer else self.wide))

    def refuse(self, problem: str, culprit: Operation) -> None:
        if not self.problem:
            self.problem, self.culprit = problem, culprit


def find_candidates(operations: list[Operation]) -> list[Candidate]:
    """In the graph's order. One with a problem is there for the report."""
    claimed: set[Operation] = set()
    found = []
    for seed, axes in find_seeds(operations):
        candidate = Candidate(seed, {seed}, {seed: axes})
        if seed not in claimed and _grow(candidate, claimed) and _is_worth_naming(candidate):
            claimed |= candidate.members
            found.append(candidate)
    # Sources come last: they may be shared, but none may be part of another region's results.
    whole = [candidate for candidate in found if not candidate.problem]
    for candidate in whole:
        _add_epilogue(candidate, claimed)
        claimed |= candidate.results
    for candidate in whole:
        _add_sources(candidate, claimed)
        _trim_views(candidate)
    return sorted(found, key=lambda candidate: candidate.seed.position)


def _is_worth_naming(candidate: Candidate) -> bool:
    """Whether it can be replaced, or looks enough like attention that the user will ask why it was not."""
    seed, culprit = candidate.seed, candidate.culprit
    is_reduced = any(result.meaning.reduces for result in candidate.results)
    if culprit is None:
        return is_reduced
    if is_projection(seed) and not is_square(seed, candidate.wide[seed]):
        return False
    grows = seed.elements > max(operand.elements for operand in seed.operands)
    return is_reduced or (seed.meaning.reduces and (grows or culprit.meaning.trace is not None))


def in_order(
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
    users, add = in_order(candidate.seed.users, +1)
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
    if sum(result.meaning.reduces for result in candidate.results) > MAX_REDUCTIONS:
        candidate.problem, candidate.culprit = f"it has more than {MAX_REDUCTIONS} reductions", candidate.seed
    elif len(candidate.members) > MAX_OPERATIONS:
        candidate.problem, candidate.culprit = f"it has more than {MAX_OPERATIONS} operations", candidate.seed
    _add_between(candidate, claimed)
    return True


def _add_between(candidate: Candidate, claimed: set[Operation]) -> None:
    """What leads from a row's result back into the region, such as a normaliser."""
    end = max(member.position for member in candidate.members)
    later, add = in_order((user for result in candidate.results for user in result.users), +1)
    following = []
    for operation in later:
        if operation.position < end:
            following.append(operation)
            add(operation.users)
    for operation in reversed(following):
        if operation not in candidate.members and any(user in candidate.members for user in operation.users):
            if operation.problem:
                candidate.refuse(operation.problem, operation)
            if operation in claimed:
                candidate.refuse("another region lies between two of its parts", operation)
            candidate.members.add(operation)
            candidate.results.add(operation)


def _add_epilogue(candidate: Candidate, claimed: set[Operation]) -> None:
    """Pointwise work on the results alone, and their move into the layout that the next layer wants."""
    users, add = in_order((user for result in candidate.results for user in result.users), +1)
    for user in users:
        element, own = user.meaning.element, [operand for operand in user.operands if operand in candidate.results]
        if user in claimed or user.problem or user.stale or element is None or element.depth:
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
    end = max(member.position for member in members)
    row_sides = {_sides_kept(result, axes) for result in candidate.results if result.meaning.reduces} - {()}
    staying: set[Operation] = set()  # sources that the rest of the graph needs too
    sources, add = in_order(members, -1)
    for source in sources:
        if source not in members:
            if source.problem or source in claimed or len(members) >= MAX_OPERATIONS:
                continue
            if not can_wait(source, members, end):
                continue
            is_wide = source in axes and all(axes[source])
            # Such as the maximum of a decay. Left outside, it alone would take quadratic time.
            stays = any(user in staying or user not in members for user in source.users)
            ends_rows = source.meaning.reduces and not stays and {_sides_kept(source, axes)} == row_sides
            is_free = source.needs_no_data or source.meaning.remaps
            if not (is_wide or ends_rows or is_free or _is_cheap(source, members, vector_limit)):
                continue
            members.add(source)
            if stays:
                staying.add(source)
            if is_wide and crossing(source) and source.meaning.reduces:
                candidate.wide[source] = axes[source]
        for number, _ in source.meaning.loads:
            operand = source.operands[number]
            if source in axes and operand not in axes:
                axes[operand] = _axes_before(source, axes[source], number)
        add(source.operands)


def _sides_kept(operation: Operation, axes: dict[Operation, Axes]) -> tuple[int, ...]:
    """Which of the two axes of its wide operands are still in its result."""
    meaning, kept = operation.meaning, set()
    for number, load in meaning.loads:
        sides = axes.get(operation.operands[number], ())
        for side, dims in enumerate(sides if all(sides) else ()):
            if all(meaning.dims_of(load.indices[dim]) for dim in dims):
                kept.add(side)
    return tuple(sorted(kept))


def can_wait(source: Operation, members: set[Operation], end: int) -> bool:
    """Whether it has the same value if it is computed only when the region ends."""
    writers = (writer for x in (source, *source.operands) for writer in x.writers)
    return not any(source.position < writer.position < end and writer not in members for writer in writers)


def _is_cheap(operation: Operation, members: set[Operation], vector_limit: int) -> bool:
    """A function of one tensor that only the region uses: pointwise, or a running sum of a small tensor."""
    element = operation.meaning.element
    assert element is not None
    if operation.meaning.reduces or any(user not in members for user in operation.users):
        return False
    if any(isinstance(node, Scan) for node in element.walk()) and operation.elements > vector_limit:
        return False
    return len({operand for operand, _ in varying(operation)}) == 1 and not operation.written


def _trim_views(candidate: Candidate) -> None:
    """Views at the edges cost nothing outside, and leave the region the same wherever its inputs come from."""
    members = candidate.members
    for member in sorted(candidate.results, key=lambda member: -member.position):
        if member.is_view and not any(user in members for user in member.users):
            members.remove(member)
            candidate.results.remove(member)
    trim_input_views(candidate)


def trim_input_views(candidate: Candidate) -> None:
    members = candidate.members
    for member in sorted(members - candidate.results - set(candidate.wide), key=lambda member: member.position):
        if member.is_view and (source := member.operands[0]) not in members and member.spec:
            alone = sum(user in members for user in source.users) == 1
            keeps_rows = member.spec.strides[-1:] == (1,) and 0 not in member.spec.strides
            if keeps_rows and (alone or member.elements < source.elements):
                members.remove(member)
