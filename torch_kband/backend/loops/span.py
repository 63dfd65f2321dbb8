"""The nodes that one program stands for: a loop, and the cheap calls that make its inputs and finish its results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count, islice

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.loops import calls
from torch_kband.backend.loops.repeats import MIN_STEPS
from torch_kband.backend.operations import IN_PLACE
from torch_kband.backend.report import Cause, Kept

MAX_NEIGHBOURS = 64  # on each side, without the rows of an `unbind`
_MAX_DISTANCE = 1000


@dataclass(frozen=True)
class Span:
    nodes: list[Node]  # in the graph's order
    copied: frozenset[Node]  # those that also stay where they are, as others need them
    inputs: list[Node]
    outputs: list[Node]  # no two share memory
    changed: list[Node]  # the inputs that it writes to
    aliases: list[Node]  # views and other names of inputs and outputs that later nodes need, in order


def span_of(loop: list[Node], device: torch.device, stops: set[Node], neighbours: bool = True) -> Span:
    """`loop` holds consecutive calls, and no node of `stops` joins them. Raises `Kept`."""
    members = set(loop)
    written = {memory for node in loop if calls.is_plain(node) for memory in calls.written(node)}
    _draw_joins_near(loop[-1], members)
    after = list(_followers(loop[-1], members, written, device, stops, MAX_NEIGHBOURS if neighbours else -1))
    copied = frozenset(_sources(members, written, (after or loop)[-1], device, stops) if neighbours else ())
    nodes = sorted(members)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members))
    inputs = [x for x in inputs if dynamo.is_tensor(x)]
    changed = [x for x in inputs if dynamo.memory_of(x) in written]
    if len({dynamo.memory_of(x) for x in changed}) < len(changed):
        raise Kept(Cause.NOT_LIFTED, IN_PLACE)
    outputs, aliases = _needed_later(nodes, members - copied)
    return Span(nodes, copied, inputs, outputs, changed, aliases)


def _memories(node: Node) -> set[int]:
    """That it holds or writes to. A call with several results may return views of its operand."""
    return {dynamo.memory_of(node)} if dynamo.is_tensor(node) else calls.read(node)


def _can_join(node: Node, device: torch.device) -> bool:
    tensors = (dynamo.example(x) for x in (node, *node.all_input_nodes) if dynamo.is_tensor(x))
    has_sources = all(dynamo.is_tensor(x) or dynamo.is_unpacked(x) for x in node.all_input_nodes)
    return has_sources and calls.is_cheap(node) and all(x.device == device for x in tensors)


def _draw_joins_near(last: Node, members: set[Node]) -> None:
    """Moves the `stack` of the rows up to the loop, past other work on the last state, which would end the span."""
    node, changed = last.next, set[int]()
    for _ in range(MAX_NEIGHBOURS):
        if not calls.is_plain(node):
            return
        following, rows = node.next, node.all_input_nodes
        is_join = len(members.intersection(rows)) >= MIN_STEPS - 1 and all(x <= last for x in rows)
        if is_join and changed.isdisjoint(calls.read(node)) and not calls.written(node) and node is not last.next:
            last.append(node)
        changed |= calls.written(node)
        node = following


def _followers(
    node: Node, members: set[Node], written: set[int], device: torch.device, stops: set[Node], limit: int
) -> Iterator[Node]:
    """Adds them to the members. It ends where anything else needs a result, so none is needed before the last."""
    for distance in count():
        node = node.next
        if calls.is_one_of_several(node) and node.args[0] in members:
            members.add(node)
            yield node
            continue
        if calls.is_autocast(node):
            continue
        if distance > limit or node in stops or not calls.is_plain(node) or calls.written(node):
            break
        if not (members.isdisjoint(node.all_input_nodes) and written.isdisjoint(calls.read(node))):
            if not _can_join(node, device) or (dynamo.is_unpacked(node) and len(node.users) > MAX_NEIGHBOURS):
                break
            members.add(node)
            yield node


def _sources(members: set[Node], written: set[int], end: Node, device: torch.device, stops: set[Node]) -> set[Node]:
    """Adds the earlier calls that give the same value if they run at the end. Returns those that must also stay."""

    @cache  # all rows of an `unbind` ask
    def is_pure(call: Node) -> bool:
        return _can_join(call, device) and written.issuperset(calls.written(call))

    wanted = {x for node in members for x in node.all_input_nodes if x not in members and x.op.startswith("call")}
    changed_later: set[int] = set()  # by the nodes that stay
    read_later: set[int] = set()
    taken, copied, room = [], set[Node](), MAX_NEIGHBOURS
    distance = 0
    for node in (node for node in _backwards(end) if node not in members):
        is_row = calls.is_one_of_several(node)
        distance += not is_row
        if not wanted or distance > _MAX_DISTANCE:
            break
        touches = not written.isdisjoint(_memories(node))
        fills = touches and calls.is_plain(node) and bool(calls.written(node))
        call = node.all_input_nodes[0] if is_row else node
        if node in wanted or fills:
            wanted.discard(node)
            stays = not touches and any(user not in members or user in copied for user in node.users)
            can_wait = changed_later.isdisjoint(calls.read(node) | _memories(node))
            # What stays must see the writes before it, so these may not move.
            is_alone = not touches or read_later.isdisjoint(_memories(node))
            is_alone &= not stays or written.isdisjoint(calls.read(call))
            is_near = (room or is_row) and node not in stops and len(node.all_input_nodes) < MIN_STEPS
            if is_near and can_wait and is_alone and is_pure(call):
                members.add(node)
                taken.append(node)
                copied.update([node] if stays else [])
                room -= not is_row
                wanted.update(x for x in node.all_input_nodes if x.op.startswith("call"))
                continue
        changed_later |= calls.may_write(node)
        read_later |= calls.read(call) | _memories(node)
    # Rows whose call could not join are inputs themselves.
    loose = {x for x in taken if calls.is_one_of_several(x) and x.args[0] not in members}
    members -= loose
    return copied - loose


def _backwards(node: Node) -> Iterator[Node]:
    while node.op != "root":
        yield node
        node = node.prev


def _needed_later(nodes: list[Node], moved: set[Node]) -> tuple[list[Node], list[Node]]:
    """The tensors that own their memory, and the way from these to all that the rest of the graph reads."""
    members, outputs, aliases = set(nodes), [], []
    needed = {node for node in moved if not members.issuperset(node.users)}
    for node in reversed(nodes):
        if node in needed and node in moved:
            if dynamo.is_tensor(node) and not calls.is_alias(node):
                outputs.append(node)
            else:
                aliases.append(node)
                needed.update(same_tensor(node) or node.all_input_nodes)
    return outputs[::-1], aliases[::-1]


def same_tensor(node: Node) -> list[Node]:
    """The operand that it returns, as an in-place call does, if there is one."""
    if not dynamo.is_tensor(node):
        return []
    is_written = calls.is_plain(node) and bool(calls.written(node))
    operands: Iterable[Node] = calls.tensors_in(node.kwargs.get("out", (node.args, node.kwargs)))
    if is_written:
        operands = (x for x in operands if dynamo.memory_of(x) == dynamo.memory_of(node))
    else:
        operands = (x for x in operands if dynamo.example(x) is dynamo.example(node))
    return list(islice(operands, 1))
