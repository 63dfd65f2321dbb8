"""Regions that the compiler has no kernel for, but that one kernel could do in far fewer trips through memory.

Such a region is the costly operations of a cluster, all that lies between them, and the work on either side whose
temporaries would then not be stored. Only sizes and the graph decide, so it is the same in every process.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from torch_kband.backend import dynamo
from torch_kband.backend.clusters import find_clusters
from torch_kband.backend.operations import Operation, located
from torch_kband.backend.regions import MAX_OPERATIONS, Candidate, can_wait, in_order, trim_input_views
from torch_kband.backend.seeds import is_weight
from torch_kband.backend.work import WORTHWHILE, Work, work_of

MAX_COPIES = 128  # of one line's region. More are the steps of a loop, not layers
MAX_SLICES = 8
_SAME_ROWS = 0.25  # of a pass, for a reduction along the same rows as the one before it, which Inductor fuses


def with_unlifted(operations: list[Operation], candidates: list[Candidate]) -> list[Candidate]:
    """The candidates and the unlifted regions, in the graph's order. An attention with a problem may become one."""
    finder = _Finder(operations)
    failed = [x for x in candidates if x.problem and finder.can_take_over(x)]
    links = finder.chained_products(candidates, failed)
    fixed = [x for x in candidates if x not in failed and x not in links]
    grown = finder.regions(fixed, failed)
    taken = {member for region in grown for member in region.members}
    left = [x for x in failed if x.seed not in taken] + [x for x in links if taken.isdisjoint(x.members)]
    return sorted(fixed + left + _without_loops(grown), key=lambda candidate: candidate.seed.position)


class _Finder:
    def __init__(self, operations: list[Operation]) -> None:
        self.operations = operations
        self.works: dict[Operation, Work] = {}  # of all that a region may hold
        self.constants: set[Operation] = set()  # a region makes its own
        work_once = cache(work_of)
        for operation in operations:
            work = work_once(operation.meaning)
            if work and operation.problem == operation.meaning.problem and is_on_one_device(operation):
                if operation.needs_no_data and not operation.writers and self.constants.issuperset(operation.operands):
                    self.constants.add(operation)
                elif not (work.is_product and any(map(is_weight, operation.operands))):
                    self.works[operation] = work

    def can_take_over(self, candidate: Candidate) -> bool:
        culprit = candidate.culprit
        assert culprit is not None
        return self.works.keys() >= candidate.members and (culprit in self.works or culprit.node.op == "output")

    def chained_products(self, candidates: list[Candidate], failed: list[Candidate]) -> list[Candidate]:
        """Products of small matrices that feed each other only look like attention: no score matrix is saved."""
        flat = [x for x in candidates if not x.problem and self._saves_nothing(x)]
        if len(flat) < 2:
            return []
        chained, by_seed = [], {x.seed: x for x in flat}
        for cluster in self._clusters([x for x in candidates if x not in flat and x not in failed], failed):
            inside = [by_seed[x] for x in cluster if x in by_seed]
            chained += inside if len(inside) > 1 and len(cluster) <= MAX_OPERATIONS else []
        return chained

    def _saves_nothing(self, candidate: Candidate) -> bool:
        work = self.works.get(candidate.seed)
        is_small_product = work is not None and work.is_product and not work.is_large_product
        return is_small_product and candidate.cost <= max(x.elements for x in candidate.seed.operands)

    def _clusters(self, fixed: list[Candidate], failed: list[Candidate]) -> list[list[Operation]]:
        claimed = {member for candidate in fixed for member in candidate.members}
        scores = {member for candidate in failed for member in candidate.members}
        held: set[Operation] = set()
        for operation, work in self.works.items():
            base = operation.base
            if operation in claimed or (work.is_large_product and operation not in scores):
                continue
            # Neither a view of an input nor a number ties its users together.
            if base in held if base else any(x.spec and x.spec.shape for x in (operation, *operation.operands)):
                held.add(operation)
        return find_clusters(self.operations, held, {x for x in held if self.works[x].passes})

    def regions(self, fixed: list[Candidate], failed: list[Candidate]) -> list[Candidate]:
        found, by_seed = [], {x.seed: x for x in failed}
        for cluster in self._clusters(fixed, failed):
            attentions = [by_seed[x] for x in cluster if x in by_seed]
            if self._passes(cluster, attentions) >= WORTHWHILE:
                members = self._grown(cluster)
                attentions = [x for x in attentions if x.seed in members]
                if self._passes(members, attentions) >= WORTHWHILE:
                    found.append(self._candidate(members, attentions))
        claimed = {x for candidate in fixed for x in (*candidate.wide, *candidate.results)}
        claimed.update(*(candidate.members for candidate in found))
        for candidate in found:
            if not candidate.problem:
                self._add_sources(candidate, claimed)
        return [x for x in found if any(not x.members.issuperset(member.operands) for member in x.members)]

    def _passes(self, members: Iterable[Operation], attentions: list[Candidate]) -> float:
        """Along the costliest path."""
        reached: dict[Operation, tuple[float, tuple[int, int] | None]] = {}
        for member in members:
            work = self.works[member]
            before = (reached[x] for x in member.operands if x in reached)
            passes, along = max(before, key=lambda pair: pair[0], default=(0.0, None))
            if work.passes:
                passes, along = passes + (_SAME_ROWS if along and along == work.along else work.passes), work.along
            reached[member] = passes, along
        stores_scores = any(x.culprit in reached for x in attentions)
        return max((passes for passes, _ in reached.values()), default=0) + stores_scores

    def _grown(self, cluster: list[Operation]) -> list[Operation]:
        costly = {x for x in cluster if self.works[x].passes}
        # A norm at either end may be the next layer's, so it has to earn its place like any other neighbour.
        anchors = {x for x in costly if not self.works[x].is_fusable} | (costly & _between(cluster, costly))
        members = anchors | _between(cluster, anchors)
        self._add_producers(cluster, members)
        read = {operand.memory for member in members for operand in member.operands}
        behind: set[Operation] = set()  # what follows from the region and stays outside it
        for operation in cluster:
            if operation not in members and any(x in members or x in behind for x in operation.operands):
                others = [x for x in operation.operands if x not in members and x not in self.constants]
                # Anything else is a stream that passes the region by, as a residual does.
                is_own = (x.memory in read or x.elements < operation.elements or len(x.users) == 1 for x in others)
                (members if behind.isdisjoint(others) and all(is_own) else behind).add(operation)
        self._add_producers(cluster, members)
        calls = {member.call for member in members}
        return [x for x in cluster if x.call in calls]

    def _add_producers(self, cluster: list[Operation], members: set[Operation]) -> None:
        for operation in reversed(cluster):
            if operation.users and members.issuperset(operation.users):
                members.add(operation)

    def _candidate(self, members: list[Operation], attentions: list[Candidate]) -> Candidate:
        seed = attentions[0].seed if attentions else max(members, key=lambda member: self.works[member].passes)
        candidate = Candidate(seed, set(members), results={x for x in members if not x.base})
        if attentions:
            candidate.unlifted = located(str(attentions[0].problem), attentions[0].culprit)
        elif culprit := next((x for x in (seed, *members) if x.problem), None):
            candidate.unlifted = located(str(culprit.problem), culprit)
        else:
            candidate.unlifted = "it does not build one score matrix and reduce it"
        inputs = {x for member in members for x in member.operands} - candidate.members - self.constants
        slices = {(x.memory, dynamo.concrete(dynamo.example(x.node).storage_offset())) for x in inputs}
        if len(members) > MAX_OPERATIONS:
            candidate.refuse(f"it has more than {MAX_OPERATIONS} operations", seed)
        elif max(Counter(memory for memory, _ in slices).values(), default=0) > MAX_SLICES:
            candidate.refuse(f"it reads more than {MAX_SLICES} slices of one tensor", seed)
        else:
            sort_out_views(candidate, members)
        return candidate

    def _add_sources(self, candidate: Candidate, claimed: set[Operation]) -> None:
        """Constants, and the views through which it reads its inputs. Others may go on using them."""
        members, end = candidate.members, max(member.position for member in candidate.members)
        sources, add = in_order(members, -1)
        for source in sources:
            if source not in members:
                is_alone = len(source.operands) == 1 and source.call is source.node
                is_view = source in self.works and source.base and is_alone
                if not (is_view or source in self.constants) or source in claimed or len(members) >= MAX_OPERATIONS:
                    continue
                if not can_wait(source, members, end):
                    continue
                members.add(source)
            add(source.operands)
        trim_input_views(candidate)


def is_on_one_device(operation: Operation) -> bool:
    device = dynamo.example(operation.node).device
    return all(dynamo.example(x.node).device == device for x in operation.operands if x.spec and x.spec.shape)


def _between(cluster: list[Operation], ends: set[Operation]) -> set[Operation]:
    """What both follows from one of the ends and leads to one."""
    after: set[Operation] = set()
    before: set[Operation] = set()
    for operation in cluster:
        if any(x in ends or x in after for x in operation.operands):
            after.add(operation)
    for operation in reversed(cluster):
        if any(x in ends or x in before for x in operation.users):
            before.add(operation)
    return after & before


def sort_out_views(candidate: Candidate, ordered: list[Operation]) -> None:
    """A kernel returns no views: those at the end are left out, and those that others need are taken again."""
    members, following = candidate.members, set(candidate.results)
    for member in ordered:
        if not following.isdisjoint(member.operands):
            following.add(member)
    for view in (member for member in reversed(ordered) if member.base):
        if members.isdisjoint(view.users):
            members.remove(view)
        elif view in following and any(user not in members or user in candidate.views for user in view.users):
            candidate.views.add(view)


def _without_loops(regions: list[Candidate]) -> list[Candidate]:
    """Of the regions of a line that is repeated too often, the first stays, for the report."""
    lines = [region.seed.node.meta.get("stack_trace") for region in regions]
    counts, kept = Counter(lines), []
    for region, line in zip(regions, lines):
        if counts[line] > MAX_COPIES:
            region.refuse(f"a loop repeats it {counts.pop(line)} times", region.seed)
        elif line not in counts:
            continue
        kept.append(region)
    return kept
