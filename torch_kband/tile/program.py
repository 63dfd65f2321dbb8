"""The tile program: loops with carried values over operations on tiles with named axes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

AT_RUN_TIME = "at run time"  # the label of a size that differs between launches of one binary


@dataclass(frozen=True, order=True)
class Axis:
    """A dimension of a tile. Every tile holds its axes in sorted order, so they line up by themselves."""

    rank: int
    name: str
    size: int


@dataclass(eq=False)
class Block:
    depth: int = 0
    statements: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Value:
    op: str
    args: tuple["Value", ...]
    axes: tuple[Axis, ...]
    dtype: str
    detail: Any
    block: Block
    hint: str | None = None  # gives the value a line of its own, under this name
    label: str | None = None  # its name, should it need a line anyway

    @property
    def elements(self) -> int:
        return prod(axis.size for axis in self.axes)


@dataclass(eq=False)
class Store:
    args: tuple[Value, ...]  # pointer, value and perhaps a mask; or descriptor, value and the block's coordinates


@dataclass(eq=False)
class Exit:
    args: tuple[Value]  # the program ends here if this scalar holds


@dataclass(eq=False)
class Carry:
    initial: Value
    current: Value  # as an iteration finds it
    following: Value  # as an iteration leaves it
    final: Value


@dataclass(eq=False)
class Loop:
    counter: Value
    start: Value
    stop: Value
    step: int
    body: Block
    carries: list[Carry]
    trips: float  # an estimate, for the roofline
    prefetch: bool = False  # pipeline loads even though no product reads them
    stages: int = 3  # of that pipeline
    flatten: bool = False  # one pipeline runs through it and the loop inside it

    @property
    def args(self) -> tuple[Value, ...]:
        return (self.start, self.stop, *(carry.initial for carry in self.carries))


Statement = Value | Store | Exit | Loop


@dataclass(frozen=True)
class Function:
    name: str
    comment: str
    parameters: tuple[Value, ...]  # pointers, then sizes, which are constants when Triton compiles, unless AT_RUN_TIME
    body: Block


@dataclass(frozen=True, repr=False)
class Combiner:
    """An associative function of two elements, each a tuple of scalars."""

    function: Function
    results: tuple[Value, ...]

    def __repr__(self) -> str:
        return self.function.name


def statements(block: Block) -> Iterator[Statement]:
    for statement in block.statements:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)
