"""Expressions over named indices.

Nodes are interned, so equal expressions are one object. A reduction's own index is named after the reduction's depth,
which makes two sums that differ only in that name equal too. Build nodes through `build` and `rewrite`, which simplify.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal
from weakref import WeakValueDictionary

import torch

from torch_kband.region.graph import TensorSpec

Kind = Literal["bool", "int", "float"]
BOOLEAN_OPS = frozenset({"nonnegative", "lt", "le", "eq", "and", "or", "not"})


def kind_of(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


class _Interned(type):
    _known: ClassVar["WeakValueDictionary[Any, Any]"] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # repr tells 1 from 1.0 and True, and makes NaN equal to itself.
        key = (cls, *(repr(field) if isinstance(field, int | float) else field for field in fields))
        node = cls._known.get(key)
        if node is None:
            node = cls._known[key] = super().__call__(*fields)
        return node


class Expr(metaclass=_Interned):
    @property
    def children(self) -> tuple["Expr", ...]:
        return ()

    @cached_property
    def kind(self) -> Kind:
        return "float"

    @cached_property
    def free(self) -> frozenset["Index"]:
        """The indices that the value depends on."""
        return frozenset().union(*(child.free for child in self.children))

    @cached_property
    def depth(self) -> int:
        """How deeply reductions and scans nest in it."""
        return max((child.depth for child in self.children), default=0)

    @cached_property
    def reads_data(self) -> bool:
        return any(child.reads_data for child in self.children)

    def walk(self, into_folds: bool = True) -> Iterator["Expr"]:
        """Each distinct node once, parents first."""
        seen: set[Expr] = set()
        pending = [self]
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                if into_folds or not isinstance(node, Fold):
                    pending.extend(reversed(node.children))

    def loads(self) -> list["Load"]:
        return [node for node in self.walk() if isinstance(node, Load)]

    def names(self) -> list["Named"]:
        return [node for node in self.walk() if isinstance(node, Named)]


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Any

    @cached_property
    def kind(self) -> Kind:
        return "bool" if isinstance(self.value, bool) else "int" if isinstance(self.value, int) else "float"


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """Runs from 0 up to, but not including, its extent."""

    name: str
    extent: int
    kind = "int"

    @cached_property
    def free(self) -> frozenset["Index"]:
        return frozenset([self])


@dataclass(frozen=True, eq=False)
class Affine(Expr):
    """The normal form of integer sums: each term with its coefficient, plus an offset."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int
    kind = "int"

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(term for term, _ in self.terms)


@dataclass(frozen=True)
class Tensor:
    name: str
    spec: TensorSpec
    is_buffer: bool = False  # scratch memory of a kernel, not an input or output


@dataclass(frozen=True, eq=False)
class Load(Expr):
    tensor: Tensor
    indices: tuple[Expr, ...]
    precision: torch.dtype  # the stored dtype, or a narrower one that the graph casts the value to
    reads_data = True

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.tensor.spec.dtype)


@dataclass(frozen=True, eq=False)
class Named(Expr):
    """A value that a lowering computes apart and then supplies, such as a row's maximum."""

    name: str
    indices: tuple[Index, ...]
    reads_data = True

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices


@dataclass(frozen=True, eq=False)
class Op(Expr):
    name: str
    args: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    @cached_property
    def kind(self) -> Kind:
        if self.name in BOOLEAN_OPS:
            return "bool"
        return "int" if self.name == "int" else "float" if self.name == "float" else self.args[-1].kind


@dataclass(frozen=True, eq=False)
class Fold(Expr):
    op: str
    index: Index
    body: Expr

    @cached_property
    def free(self) -> frozenset[Index]:
        return (self.body.free - {self.index}).union(*(child.free for child in self.children[1:]))

    @cached_property
    def depth(self) -> int:
        return 1 + max(child.depth for child in self.children)


@dataclass(frozen=True, eq=False)
class Reduce(Fold):
    """The sum or max of the body over the whole index."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Scan(Fold):
    """The sum or product of the body over the index up to `position`, or from it on. Both ends are included."""

    position: Expr
    reverse: bool

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body, self.position)


IDENTITY = {"sum": 0.0, "prod": 1.0, "max": float("-inf")}


@dataclass(frozen=True)
class Output:
    """`target = value` for every value of the indices that they name."""

    target: Load
    value: Expr


Formula = tuple[Output, ...]
