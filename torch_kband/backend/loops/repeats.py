"""Where Dynamo unrolled a loop over time: the same lines again and again, each time on what the last time left."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from torch_kband.backend import dynamo
from torch_kband.backend.loops import calls
from torch_kband.backend.regions import MAX_OPERATIONS

MIN_STEPS = 8
MIN_ITERATIONS = 64  # of a loop that neither reads nor leaves a row at each step, such as a fixed-point iteration
_REPEATS = MIN_STEPS - 1  # the first step may stand apart


@dataclass(frozen=True)
class Repeat:
    nodes: list[Node]  # all from the first step to the last
    steps: int  # roughly
    end: int  # among the graph's calls


def find_repeats(graph: Graph) -> list[Repeat]:
    """In the graph's order."""
    nodes = [node for node in graph.nodes if node.op.startswith("call") and not calls.is_autocast(node)]
    origins = [(node.meta.get("stack_trace"), node.target) for node in nodes]
    counts = Counter(origins)
    if max(counts.values(), default=0) < MIN_STEPS:
        return []
    found, done = [], 0
    stretches = _stretches(nodes, {node: counts[origin] for node, origin in zip(nodes, origins)})
    for first, last in _joined(nodes, (part for bounds in stretches for part in _repeating(nodes, origins, *bounds))):
        if _is_over_time(repeat := _whole(nodes, origins, done, first, last)):
            found.append(repeat)
            done = repeat.end
    return found


def _stretches(nodes: list[Node], counts: dict[Node, int]) -> Iterator[tuple[int, int]]:
    """A layer differs from a step in that it reads something new: its weights, or a sequence for its own loop."""
    seen: set[Node] = set()
    start = 0
    for position, node in enumerate(nodes):
        new = [x for x in node.all_input_nodes if x not in seen]
        seen.update(new)
        # A step's own values may have many users too, but there are even more of them.
        begins = any(x.op == "placeholder" or (x in counts and len(x.users) > max(counts[x], _REPEATS)) for x in new)
        is_rare = counts[node] < MIN_STEPS
        if begins or dynamo.is_fused_attention(node) or (is_rare and not calls.is_plain(node)):
            if position - start >= _REPEATS:
                yield start, position
            start = position
    yield start, len(nodes)


def _repeating(nodes: list[Node], origins: list[Any], start: int, end: int) -> list[tuple[int, int]]:
    """The bounds of the parts of a stretch whose lines repeat."""
    places: dict[Any, list[int]] = defaultdict(list)
    for position in range(start, end):
        if not calls.is_one_of_several(nodes[position]):  # the rows of an `unbind` all come before the first step
            places[origins[position]].append(position)
    overlapping: list[tuple[int, int]] = []
    for first, last in ((x[0], x[-1] + 1) for x in places.values() if len(x) >= _REPEATS):
        if overlapping and first < overlapping[-1][1]:
            first, other = overlapping.pop()
            last = max(last, other)
        overlapping.append((first, last))
    return overlapping


def _joined(nodes: list[Node], parts: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Parts that hand over a row for each step are one, as a list of inputs is with the loop that reads it."""
    runs: list[tuple[int, int]] = []
    for first, last in parts:
        read = {x for node in nodes[first:last] for x in node.all_input_nodes} if runs else set()
        while runs and len(read.intersection(nodes[slice(*runs[-1])])) >= _REPEATS:
            if not all(map(calls.is_plain, nodes[runs[-1][1] : first])):
                break
            first = runs.pop()[0]
        runs.append((first, last))
    return runs


def _whole(nodes: list[Node], origins: list[Any], done: int, first: int, last: int) -> Repeat:
    """The first step read the sequences for the first time, so most of it lies before the stretch."""
    counts = Counter(origins[first:last])
    steps = sorted(counts[origin] for origin in origins[first:last])[(last - first) // 4]
    for position in range(first - 1, max(first - min(2 * (last - first) // steps, last - first), done) - 1, -1):
        if counts[origins[position]] >= _REPEATS and not calls.is_one_of_several(nodes[position]):
            first = position
        elif not calls.is_plain(nodes[position]):
            break
    while last < len(nodes) and calls.is_one_of_several(nodes[last]):
        last += 1
    return Repeat(nodes[first:last], steps, last)


def _is_over_time(repeat: Repeat) -> bool:
    is_long = repeat.steps >= MIN_ITERATIONS and len(repeat.nodes) > MAX_OPERATIONS
    return repeat.steps >= _REPEATS and (is_long or _has_rows(repeat.nodes)) and _carries(repeat)


def _has_rows(nodes: list[Node]) -> bool:
    """Whether the steps read or write different parts of a tensor, or their results are joined."""
    parts: dict[Any, set[Any]] = {}
    for node in nodes:
        if any(len(user.all_input_nodes) >= _REPEATS and user.op != "output" for user in node.users):
            return True
        for x in (node, *filter(calls.is_one_of_several, node.all_input_nodes)):
            if dynamo.name_of(x) in ("getitem", "setitem", "select", "narrow"):
                own = parts.setdefault((x.meta.get("stack_trace"), x.target), set())
                own.add(repr(x.args[1:2] if x.target is operator.setitem else (x.args[1:], x.kwargs)))
                if len(own) >= _REPEATS:
                    return True
    return False


def _carries(repeat: Repeat) -> bool:
    """Whether the longest chain of calls grows from step to step. A loop over heads or blocks is not over time."""

    def holder(node: Node) -> Any:
        return dynamo.memory_of(node) if dynamo.is_tensor(node) else node

    depths: dict[Any, int] = {}
    reached = [0]
    for node in repeat.nodes:
        is_store = node.target is operator.setitem or node.target == "copy_"
        target, *values = node.all_input_nodes if is_store else [node, *node.all_input_nodes]
        depth = max((depths.get(holder(x), 0) for x in values), default=0)
        depth += holder(node) not in depths or bool(calls.written(node))  # a view is no step further
        key = holder(target)
        depths[key] = max(depths.get(key, 0), depth)
        reached.append(max(reached[-1], depths[key]))
    # Unlike those of a map, which reaches its depth in its first step, the rises lie apart.
    stride = max(len(repeat.nodes) // repeat.steps, 1)
    return len(set(reached[::stride])) > max(repeat.steps // 8, 4)
