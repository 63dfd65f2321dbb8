"""Regions around the matrix products of ordinary layers: the unpacking before them, and the work after them.

Inductor fuses such work with its neighbours for free. So it joins a region only if Inductor would give it a kernel of
its own, and a race for the region then tells how the whole graph fares.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from torch_kband.backend import dynamo
from torch_kband.backend.extraction import is_symbolic, region_of
from torch_kband.backend.operations import Operation
from torch_kband.backend.regions import Candidate, can_wait, in_order, trim_input_views
from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.room import Room, room_in
from torch_kband.backend.unlifted import MAX_COPIES, is_on_one_device, sort_out_views
from torch_kband.backend.work import work_of
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.products import outer_folds
from torch_kband.lower.frame import MAX_FEATURES
from torch_kband.region.graph import PRODUCTS
from torch_kband.settings import Settings

# The least ratio and the least seconds saved, by the roofline, for which a layer is searched.
ROOM, THOROUGH_ROOM = (1.75, 10e-6), (1.03, 3e-6)
WIDE_ENOUGH_TO_SAVE = 2**24  # entries of a product that `save_memory` keeps out of memory
_MAX_OPERATIONS, _REACH = 64, 256  # of a region, and how far past its product it may end
_BATCHED = frozenset({"bmm", "baddbmm"})
_SCALINGS = frozenset({"mul", "div", "neg"})


def with_layers(
    operations: list[Operation], candidates: list[Candidate], settings: Settings, min_elements: int, takes_all: bool
) -> list[Candidate]:
    """In the graph's order. `takes_all` is for the interpreter, which has no roofline."""
    finder = _Finder(operations, {x for candidate in candidates if is_mixer(candidate) for x in candidate.members})
    found, copies = [], Counter(map(_line, finder.products))
    for seed in reversed(finder.products):  # the last of a chain finds the others
        is_large = max(x.elements for x in (seed, *seed.operands)) >= min_elements
        if seed in finder.claimed or not (is_large or takes_all) or copies[_line(seed)] > MAX_COPIES:
            continue
        if (layer := finder.layer(seed)) and _is_wanted(*layer, settings, takes_all):
            finder.claimed.update(x for x in layer[0].members if not (x.needs_no_data or x.base))
            found.append(layer[0])
    taken = {x for layer in found for x in layer.members if not (x.needs_no_data or x.base)}
    left = [x for x in candidates if is_mixer(x) or taken.isdisjoint(x.members)]
    for candidate in left:
        if not (candidate.problem or candidate.unlifted or is_mixer(candidate)):  # or it would be searched as a layer
            candidate.unlifted = (
                f"a dot product of {_terms(candidate.seed)} terms is longer than the limit of {MAX_FEATURES}"
            )
    # Of equal layers that are passed over, the report shows the first.
    shown = {(_line(x.seed), str(x.passed_over)) if x.passed_over else id(x): x for x in found}
    return sorted([*left, *shown.values()], key=lambda candidate: candidate.seed.position)


def is_mixer(candidate: Candidate) -> bool:
    """Whether no layer may take it apart: it is attention, a recurrence, or unlifted and more than plain products."""
    if candidate.problem:
        return False
    if candidate.unlifted:
        only_multiplies = {_is_product(x) for x in candidate.members if x.meaning.reduces} == {True}
        return not only_multiplies or any(x.problem or not _BATCHED.isdisjoint(_steps(x)) for x in candidate.members)
    return _terms(candidate.seed) <= MAX_FEATURES


def looks_like_a_mixer(candidate: Candidate) -> bool:
    """Also attention that is kept: its scores are normalised, or meet a call that does not lift, before a product."""
    if not candidate.problem:
        return is_mixer(candidate)
    has_scores = any(x.meaning.reduces or x.problem for x in candidate.wide if not _is_product(x))
    return has_scores and any(map(_is_product, candidate.results))


def _line(operation: Operation) -> str | None:
    return operation.node.meta.get("stack_trace")


def _terms(seed: Operation) -> int:
    element = seed.meaning.element
    return max(fold.index.extent for fold in outer_folds(element)) if element and _is_product(seed) else 0


def _is_wanted(layer: Candidate, room: Room, settings: Settings, takes_all: bool) -> bool:
    """For a kernel, or for the report."""

    def has(least: tuple[float, float]) -> bool:
        return room.ratio >= least[0] and room.saved >= least[1]

    ends = [x for x in layer.results if not layer.members.issuperset(x.users)]
    is_reduced = all(x.elements < layer.seed.elements for x in ends) and layer.seed.elements >= WIDE_ENOUGH_TO_SAVE
    layer.saves_memory = settings.save_memory and is_reduced
    if takes_all:
        return not is_symbolic(layer) and sum(not x.base for x in layer.members) > 1
    if not (layer.saves_memory or settings.thorough or has(ROOM)):
        needs = 'mode="max-autotune"' + " with dynamic=False" * is_symbolic(layer)
        detail = f"by the roofline it can gain {room.ratio:.2f}x, which only {needs} searches for"
        layer.passed_over = Kept(Cause.LITTLE_ROOM, detail)
    elif is_symbolic(layer):
        detail = "a layer's lead holds for one shape only; dynamic=False gets a kernel for each"
        layer.passed_over = Kept(Cause.DYNAMIC_SHAPES, detail)
    return layer.saves_memory or has(THOROUGH_ROOM)


def _steps(operation: Operation) -> set[str]:
    return {step.name for step in operation.meaning.trace.region.steps} if operation.meaning.trace else set()


def _is_product(operation: Operation) -> bool:
    return operation.meaning.reduces and not PRODUCTS.isdisjoint(_steps(operation))


def _is_pointwise(operation: Operation) -> bool:
    return operation.meaning.element is not None and not operation.meaning.element.depth


class _Finder:
    def __init__(self, operations: list[Operation], claimed: set[Operation]) -> None:
        self.operations, self.claimed, self._room_in = operations, claimed, cache(room_in)
        self.products = [x for x in operations if _is_product(x) and self._is_free(x)]

    def _is_free(self, operation: Operation) -> bool:
        return not (operation in self.claimed or operation.problem or operation.stale) and is_on_one_device(operation)

    def layer(self, seed: Operation) -> tuple[Candidate, Room] | None:
        """With as much after the product as ends well, and with the products before it if algebra then saves work."""
        options = (self._following(seed, reduces) for reduces in (True, False))
        after = next((members for members in options if self._ends_well(members, seed)), {seed})
        for chains in (True, False):
            members = self._with_sources(after, seed, chains)
            is_chain = any(_is_product(x) and self._follows(x, members) for x in members)
            if len(members) > _MAX_OPERATIONS or (chains and not is_chain):
                continue
            layer = self._candidate(seed, members)
            needs = [sum(dynamo.example(y.node).requires_grad for y in x.operands) for x in members if _is_product(x)]
            try:
                room = self._room_in(region_of(layer), min(max(needs), 2) * dynamo.example(seed.node).requires_grad)
            except Unsupported:
                continue
            if room.is_reordered or not is_chain:
                return layer, room
        return None

    def _following(self, seed: Operation, reduces: bool) -> set[Operation]:
        members, behind, waiting = {seed}, set[Operation](), set(seed.users)
        for operation in self.operations[seed.position + 1 : seed.position + _REACH]:
            if not waiting:
                break
            waiting.discard(operation)
            if not behind.isdisjoint(operation.operands):
                behind.add(operation)
            elif not members.isdisjoint(operation.operands):
                is_cheap = _is_pointwise(operation) or (reduces and operation.meaning.reduces)
                fits = is_cheap and not _is_product(operation) and operation.elements <= seed.elements
                if fits and self._is_free(operation) and len(members) < _MAX_OPERATIONS:
                    members.add(operation)
                    waiting.update(operation.users)
                else:
                    behind.add(operation)
        return members

    def _ends_well(self, members: set[Operation], seed: Operation) -> bool:
        """Whether each result is far smaller than the product, or is stored anyway and waits for no reduction."""
        late: set[Operation] = set()
        for member in sorted(members - {seed}, key=lambda member: member.position):
            if member.meaning.reduces or not late.isdisjoint(member.operands):
                late.add(member)
            users = [user for user in member.users if user not in members]
            is_wide = 4 * member.elements > seed.elements
            if users and is_wide and (member in late or not all(map(self._reads_memory, users))):
                return False
        return all(self._reads_memory(user) for user in seed.users if user not in members)

    def _reads_memory(self, user: Operation) -> bool:
        """Whether Inductor has to store what it reads."""
        if user in self.claimed or user.meaning.trace is None or _is_product(user):
            return True
        if user.base:
            return all(map(self._reads_memory, user.users))
        work = work_of(user.meaning)
        return not user.meaning.trace.random and (work is None or not work.is_fusable)

    def _with_sources(self, after: set[Operation], seed: Operation, chains: bool) -> set[Operation]:
        def joins_the_tile(source: Operation) -> bool:
            return _is_pointwise(source) or (_is_product(source) and source.elements == seed.elements)

        members = after | self._sources(
            after, (x for member in after - {seed} for x in member.operands), joins_the_tile
        )
        pending = [x for x in members if _is_product(x)]
        for product in pending:
            for operand in product.operands:
                own = self._sources(members, [operand], _is_pointwise)
                edge = {x for y in own for x in y.operands if x not in own} if own else {operand}
                earlier = [x for x in edge - members if _is_product(x) and self._is_free(x)]
                is_linear = all(x.meaning.remaps or _steps(x) <= _SCALINGS for x in own)
                if chains and is_linear and len(earlier) == 1 and (members | own).issuperset(earlier[0].users):
                    members |= {*own, *earlier}
                    pending += earlier
                elif all(x.base for x in own) or not any(self._is_computed(x, operand) for x in edge):
                    members |= own
        return members

    def _sources(
        self, members: set[Operation], start: Iterable[Operation], admits: Callable[[Operation], bool]
    ) -> set[Operation]:
        """What only the region uses, and what costs nothing to redo. It stops at products."""
        end, found, staying = max(x.position for x in members), set[Operation](), set[Operation]()
        sources, add = in_order(start, -1)
        for source in sources:
            if len(inside := members | found) > _MAX_OPERATIONS:
                break
            if source in inside or not (admits(source) and self._is_free(source) and can_wait(source, inside, end)):
                continue
            if any(user in staying or user not in inside for user in source.users):
                if not (source.needs_no_data or source.base):
                    continue
                staying.add(source)
            found.add(source)
            add(() if _is_product(source) else source.operands)
        return found

    def _is_computed(self, source: Operation, operand: Operation) -> bool:
        """Whether Inductor would do the operand's work in the kernel that makes this source, or after its product."""
        if source.needs_no_data or source in self.claimed or source.meaning.element is None:
            return False
        return source.meaning.reduces or 4 * source.elements >= operand.elements

    @staticmethod
    def _follows(product: Operation, members: set[Operation]) -> bool:
        """Whether another product of the region leads to it."""
        sources, add = in_order((x for x in product.operands if x in members), -1)
        for source in sources:
            if _is_product(source):
                return True
            add(x for x in source.operands if x in members)
        return False

    @staticmethod
    def _candidate(seed: Operation, members: set[Operation]) -> Candidate:
        ordered, results = sorted(members, key=lambda member: member.position), set[Operation]()
        for member in ordered:
            if _is_product(member) or not results.isdisjoint(member.operands):
                results.add(member)
        layer = Candidate(seed, set(members), {seed: (frozenset(), frozenset())}, {x for x in results if not x.base})
        layer.is_layer = True
        sort_out_views(layer, ordered)
        trim_input_views(layer)
        return layer
