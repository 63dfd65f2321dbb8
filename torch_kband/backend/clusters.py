"""Cutting a graph into connected, convex sets of the operations that a region may hold, in linear time.

Each operation gets a stage, which rises along every path through an operation that may not be held. So no path leaves
the connected operations of one stage and comes back to them.
"""

from collections.abc import Collection

from torch.fx import Node

from torch_kband.backend.operations import Operation


def find_clusters(
    operations: list[Operation], held: Collection[Operation], costly: Collection[Operation]
) -> list[list[Operation]]:
    """Every held operation is in one. Each is in the graph's order, and so are their first operations."""
    first: dict[Node, Operation] = {}
    links: dict[Operation, list[Operation]] = {}  # the earlier operations that it can share a kernel with
    for operation in operations:
        if operation in held:
            links[operation] = [x for x in operation.operands if x in held and x not in operation.stale]
            if (sibling := first.setdefault(operation.call, operation)) is not operation:
                links[operation].append(sibling)
    stages = _stages(operations, links, {})
    stages = _stages(operations, links, _late_starts(links, stages, costly))

    leaders = {operation: operation for operation in links}

    def leader(operation: Operation) -> Operation:
        while leaders[operation] is not operation:
            leaders[operation] = leaders[leaders[operation]]
            operation = leaders[operation]
        return operation

    for operation, earlier in links.items():
        for other in earlier:
            if stages[other] == stages[operation]:
                leaders[leader(operation)] = leader(other)
    clusters: dict[Operation, list[Operation]] = {}
    for operation in links:
        clusters.setdefault(leader(operation), []).append(operation)
    return list(clusters.values())


def _stages(
    operations: list[Operation], links: dict[Operation, list[Operation]], starts: dict[Operation, int]
) -> dict[Operation, int]:
    """The earliest possible, where those in `starts` begin no earlier than it says."""
    stages: dict[Operation, int] = {}
    for operation in operations:
        linked = links.get(operation, ())
        after = (stages[x] + (x in links and x not in linked) for x in (*operation.operands, *linked))
        stages[operation] = max((starts.get(operation, 0), *after))
    return stages


def _late_starts(
    links: dict[Operation, list[Operation]], earliest: dict[Operation, int], costly: Collection[Operation]
) -> dict[Operation, int]:
    """Work that only a later stage needs belongs to that stage, unless it finishes costly work that cannot wait."""
    latest: dict[Operation, int] = {}
    wanted: dict[Operation, list[int]] = {operation: [] for operation in links}
    for operation in reversed(links):
        users = [user for user in operation.users if user.node.op != "output"]
        can_move = all(operation in links.get(user, ()) for user in users)
        latest[operation] = min(wanted[operation]) if can_move and wanted[operation] else earliest[operation]
        for other in links[operation]:
            wanted[other].append(latest[operation])
    starts: dict[Operation, int] = {}
    fed: dict[Operation, int] = {}  # the stage of the costly work that it is, or follows
    for operation, earlier in links.items():
        feeding = [fed[x] for x in earlier if x in fed and earliest[x] == earliest[operation]]
        grows = not operation.base and all(x.elements < operation.elements for x in operation.operands)
        is_later_result = any(x.call is operation.call for x in earlier)  # it goes with the first
        if not is_later_result and (grows or max(feeding, default=latest[operation]) >= latest[operation]):
            starts[operation] = latest[operation]
        if feeding or operation in costly:
            fed[operation] = starts.get(operation, max(feeding, default=0))
    return starts
