"""Passes over tile programs. They know nothing of the lowering that made the program."""

from dataclasses import dataclass

import torch

from torch_kband.tile.program import Block, Exit, Loop, Statement, Store, Value, statements

_FREE = frozenset({"constant", "parameter", "expand", "broadcast", "transpose", "relabel"})
_FREE |= {"permute", "reshape", "split", "join", "part", "stop"}


def _has_effect(statement: Statement) -> bool:
    return isinstance(statement, Store | Exit) or (isinstance(statement, Value) and statement.op == "debug_barrier")


def remove_dead_code(body: Block) -> None:
    """Keep what a store needs, and the loops and carried values on the way to it."""
    loops = [statement for statement in statements(body) if isinstance(statement, Loop)]
    needs: dict[Statement, list[Statement]] = {}
    for loop in loops:
        needs[loop] = [loop.start, loop.stop]
        needs |= {inner: [loop, *inner.args] for inner in loop.body.statements if _has_effect(inner)}
        for carry in loop.carries:
            needs[carry.current] = [loop, carry.initial, carry.following]
            needs[carry.final] = [carry.current]
    for loop in loops:
        for inner in loop.body.statements:
            if isinstance(inner, Loop):
                needs[inner].append(loop)

    live: set[Statement] = set()
    pending: list[Statement] = [x for x in statements(body) if _has_effect(x)]
    while pending:
        statement = pending.pop()
        if statement not in live:
            live.add(statement)
            pending.extend(needs.get(statement, statement.args))

    for block in (body, *(loop.body for loop in loops)):
        block.statements = [statement for statement in block.statements if statement in live]
    for loop in loops:
        loop.carries = [carry for carry in loop.carries if carry.current in live]


@dataclass
class Cost:
    moved_bytes: float = 0
    product_flops: float = 0
    pointwise_flops: float = 0

    def count(self, block: Block, times: float) -> None:
        """Add the work of running the block that many times."""
        for statement in block.statements:
            if isinstance(statement, Loop):
                self.count(statement.body, times * statement.trips)
            elif isinstance(statement, Store):
                self.moved_bytes += times * max(x.elements for x in statement.args[:2]) * _width(statement.args[1])
            elif isinstance(statement, Exit):
                return  # what follows is for rare inputs
            elif statement.op in ("load", "load_block"):
                self.moved_bytes += times * statement.elements * _width(statement)
            elif statement.op == "dot":
                self.product_flops += times * 2 * statement.elements * statement.args[0].axes[-1].size
            elif statement.op not in _FREE:
                self.pointwise_flops += times * max(value.elements for value in (statement, *statement.args))


def _width(value: Value) -> int:
    return 1 if value.dtype == "int1" else int(getattr(torch, value.dtype).itemsize)
