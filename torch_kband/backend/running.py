"""Regions around running operations (cumsum and its like), which are recurrences written without a loop.

Such a region is running operations along one axis, and the pointwise work between, after and before them. Whether a set
of operations is one is decided by lifting it.
"""

from bisect import bisect_left
from collections import Counter
from math import prod

from torch_kband.backend import dynamo
from torch_kband.backend.clusters import find_clusters
from torch_kband.backend.extraction import region_of
from torch_kband.backend.meaning import Meaning
from torch_kband.backend.operations import Operation
from torch_kband.backend.regions import Candidate, can_wait, in_order, trim_input_views
from torch_kband.backend.unlifted import MAX_COPIES, is_on_one_device, sort_out_views
from torch_kband.backend.work import WORTHWHILE, work_of
from torch_kband.formula.errors import Unsupported
from torch_kband.lift.running import has_running, lift_running
from torch_kband.lift.totals import RUNNING
from torch_kband.region.graph import Region

MAX_FOLLOWING = 64  # operations from the first running one on
MAX_SOURCES = 64


def with_running(
    operations: list[Operation], candidates: list[Candidate], min_elements: int, interpret: bool
) -> list[Candidate]:
    """In the graph's order. A region that would get no derived kernel gives way to one that does its costly work.

    Smaller ones than `min_elements` are passed over in silence. The interpreter takes all but bare running operations.
    """
    finder, kept = _Finder(operations, candidates, min_elements, interpret), list(candidates)
    for region in finder.regions():
        own = {x for x in region.members if not x.needs_no_data}
        if region.cost < min_elements and _is_bare(region):
            continue
        rivals = [x for x in kept if not x.members.isdisjoint(own)]
        if all(_gives_way(rival, region) for rival in rivals):
            kept = [x for x in kept if x not in rivals] + [region]
    return sorted(kept, key=lambda candidate: candidate.seed.position)


def _is_bare(region: Candidate) -> bool:
    """One running operation alone, or with work that only joins its result to tensors from elsewhere."""
    arithmetic = {x for x in region.members if not (x.needs_no_data or x.meaning.remaps)}
    before, add = in_order([region.seed], -1)
    read = set[Operation]()
    for operation in before:
        read.add(operation)
        add(operation.operands if operation in region.members else ())
    joining = {x for x in arithmetic - read if any(y not in region.members and y not in read for y in x.operands)}
    return len(arithmetic - joining) == 1


def _gives_way(rival: Candidate, region: Candidate) -> bool:
    """Reductions across the channels, such as a norm, may be left to Inductor, unless they end a large temporary."""
    left = [work_of(x.meaning) for x in rival.members - region.members if not x.needs_no_data]
    costly = [work for work in left if work is None or work.passes]
    along = _along(region.seed)
    inputs = {x for member in region.members for x in member.operands} - region.members
    if costly and region.cost > 2 * max(x.elements for x in inputs):
        return False
    return len(costly) < WORTHWHILE and all(work and work.is_fusable and work.along != along for work in costly)


def running_dim(running: Operation) -> int:
    assert running.meaning.trace is not None
    step = next(step for step in running.meaning.trace.region.steps if step.name in RUNNING)
    return int(dict(step.arguments)["dim"]) % len(step.results[0].shape)


def _along(running: Operation) -> tuple[int, int]:
    """As `Work.along`."""
    assert running.spec is not None
    shape, dim = running.spec.shape, running_dim(running)
    return shape[dim], prod(shape[dim + 1 :])


def runs(meaning: Meaning) -> bool:
    return meaning.is_exact and meaning.trace is not None and has_running(meaning.trace.region)


def _is_pointwise(meaning: Meaning) -> bool:
    """Or a move of elements that does not depend on data."""
    return meaning.element is not None and not meaning.element.depth and not meaning.gathers


class _Finder:
    def __init__(
        self, operations: list[Operation], candidates: list[Candidate], min_elements: int, interpret: bool
    ) -> None:
        self.operations, self.min_elements, self.interpret = operations, min_elements, interpret
        self.claimed = {x for c in candidates if not (c.problem or c.unlifted) for x in c.members}
        self.scores = {x for candidate in candidates for x in candidate.wide}
        self.verdicts: dict[str, bool] = {}
        running = [x for x in operations if runs(x.meaning) and self._is_free(x) and self._can_carry(x)]
        lines = Counter(x.node.meta.get("stack_trace") for x in running)  # too many are the steps of a loop
        self.running = {x for x in running if lines[x.node.meta.get("stack_trace")] <= MAX_COPIES}

    def _is_free(self, operation: Operation) -> bool:
        if operation in self.claimed or operation.problem != operation.meaning.problem or operation.stale:
            return False
        return operation.spec is not None and is_on_one_device(operation)

    def _can_carry(self, operation: Operation) -> bool:
        """Not the values of a cummax whose positions are used too, which has to run anyway."""
        assert operation.meaning.trace is not None
        is_alone = operation.call is operation.node or len(operation.call.users) == 1
        return is_alone and self._lifts(operation.meaning.trace.region)

    def _is_cheap(self, operation: Operation) -> bool:
        return operation in self.running or (_is_pointwise(operation.meaning) and self._is_free(operation))

    def _is_seed(self, operation: Operation) -> bool:
        """Counts of integers, such as position ids, only ever go with other running operations."""
        if operation not in self.running or operation.needs_no_data or operation in self.claimed:
            return False
        example = dynamo.example(operation.node)
        is_large = operation.elements >= self.min_elements or dynamo.is_symbolic(operation.node)  # or may become so
        is_worthwhile = is_large or (self.interpret and example.device.type == "cpu")
        return is_worthwhile and bool(example.is_floating_point())

    def regions(self) -> list[Candidate]:
        found, tried = [], set[Operation]()
        while seeds := {x for x in self.running - tried if self._is_seed(x)}:
            for cluster in find_clusters(self.operations, self._following(seeds), seeds):
                if cluster[0] not in seeds:
                    continue  # it waits for something outside, which follows from the running operation too
                tried.add(cluster[0])
                if (region := self._longest(cluster[:MAX_FOLLOWING])) and not self._feeds_scores(region):
                    self.claimed.update(x for x in region.members if not x.needs_no_data)
                    found.append(region)
            if tried.isdisjoint(seeds):
                break
        return found

    def _following(self, seeds: set[Operation]) -> set[Operation]:
        """Without what spreads a result over a much larger tensor, such as a gate over a score matrix."""
        leading: set[Operation] = set()  # to another running operation, as an outer product may
        sources, add = in_order(seeds, -1)
        for source in sources:
            if self._is_cheap(source):
                leading.add(source)
                add(source.operands)
        sizes = {seed: seed.elements for seed in seeds}  # of the largest tensor in memory that each is made from
        users, add = in_order((user for seed in seeds for user in seed.users), +1)
        for user in users:
            if user not in seeds and self._is_cheap(user):
                largest = max(sizes.get(x, x.elements) for x in user.operands)
                if user.elements <= 2 * largest or user in leading:
                    sizes[user] = largest
                    add(user.users)
        return set(sizes)

    def _feeds_scores(self, region: Candidate) -> bool:
        """A gate of a pairwise formula is that formula's business."""
        users, add = in_order((user for result in region.results for user in result.users), +1)
        for user in users:
            if user not in region.members and user in self.scores and user.elements > region.cost:
                return True
            if user.meaning.remaps:
                add(user.users)
        return False

    def _longest(self, cluster: list[Operation]) -> Candidate | None:
        """Of the cluster's first operations. No path leaves those and comes back."""
        if whole := self._region(cluster):
            return whole
        count = bisect_left(range(1, len(cluster)), True, key=lambda count: self._region(cluster[:count]) is None)
        return self._region(cluster[:count]) if count else None

    def _region(self, following: list[Operation]) -> Candidate | None:
        seed = max((x for x in following if x in self.running), key=lambda x: x.elements)
        results = {x for x in following if not x.base}
        region = Candidate(seed, set(following), {seed: (frozenset(), frozenset())}, results)
        sort_out_views(region, following)
        self._add_sources(region)
        inner = region.members - region.views
        inputs = [x.position for member in region.members for x in member.operands if x not in region.members]
        readers = [x.position for result in results for x in result.users if x not in inner]
        if not (inputs and readers) or min(readers) <= max(inputs):
            return None
        return region if self._lifts(region_of(region)) else None

    def _lifts(self, region: Region) -> bool:
        if region.key not in self.verdicts:
            try:
                self.verdicts[region.key] = bool(lift_running(region).carries)
            except Unsupported:
                self.verdicts[region.key] = False
        return self.verdicts[region.key]

    def _add_sources(self, region: Candidate) -> None:
        """What only the region uses, and what costs nothing to redo."""
        members, end = region.members, max(member.position for member in region.members)
        most, staying = len(members) + MAX_SOURCES, set[Operation]()
        sources, add = in_order(members, -1)
        for source in sources:
            if source not in members:
                if len(members) >= most or not (self._is_cheap(source) and can_wait(source, members, end)):
                    continue
                if source in self.running and self._is_seed(source):
                    continue  # it starts a region of its own
                if any(user in staying or user not in members for user in source.users):
                    if not (source.needs_no_data or source.base):
                        continue
                    staying.add(source)
                members.add(source)
            add(source.operands)
        trim_input_views(region)
