"""What a lifting rule sees of one ATen call, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_kband.formula import build
from torch_kband.formula.nodes import Const, Expr, Kind, kind_of
from torch_kband.region.graph import Ref, Region, Step, TensorSpec

Indices = tuple[Expr, ...]
DIFFERENTIABLE = "is differentiable"  # an argument that `faithful` adds to each step


@dataclass(frozen=True)
class Call:
    """The question put to a rule: what is result number `part` of this step at these indices?"""

    region: Region
    step: Step
    part: int
    indices: Indices
    lookup: Callable[[Ref, Indices], Expr]

    def __getitem__(self, name: str) -> Any:
        return dict(self.step.arguments)[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = dict(self.step.arguments).get(name)
        return default if value is None else value

    @property
    def result(self) -> TensorSpec:
        return self.step.results[self.part]

    @property
    def kind(self) -> Kind:
        return kind_of(self.result.dtype)

    @property
    def is_differentiable(self) -> bool:
        return bool(self.get(DIFFERENTIABLE)) and self.kind == "float"

    def fixed(self, value: Expr) -> Expr:
        """The same value, through which no gradient flows."""
        return build.apply("stop", value) if self.is_differentiable else value

    def spec(self, source: str | Ref = "self") -> TensorSpec:
        return self.region.specs[(self[source] if isinstance(source, str) else source).number]

    def shape(self, source: str | Ref = "self") -> tuple[int, ...]:
        return self.spec(source).shape

    def dim(self, name: str = "dim") -> int:
        """An argument that names a dimension of `self`, counted from the front."""
        return int(self[name]) % max(len(self.shape()), 1)

    def read(self, indices: Sequence[Expr], source: str | Ref = "self") -> Expr:
        """An argument's element. The indices are aligned at the right and broadcast."""
        ref = self[source] if isinstance(source, str) else source
        shape = self.shape(ref)
        own = indices[len(indices) - len(shape) :]
        return self.lookup(ref, tuple(Const(0) if size == 1 else index for index, size in zip(own, shape)))

    def read_along(self, dim: int, position: Expr, source: str | Ref = "self") -> Expr:
        """The element at the result's own indices, but for one dimension."""
        return self.read((*self.indices[:dim], position, *self.indices[dim + 1 :]), source)

    def raw(self, name: str, default: Any = None) -> Expr:
        """A tensor or scalar argument, broadcast to the result."""
        value = self.get(name, default)
        return self.read(self.indices, value) if isinstance(value, Ref) else Const(value)

    def operand(self, name: str = "self", default: Any = None) -> Expr:
        """`raw`, promoted to the result's kind."""
        return build.cast(self.raw(name, default), self.kind)


Rule = Callable[[Call], Expr]
RULES: dict[str, Rule] = {}
REMAPS: set[str] = set()  # operations that only move or repeat elements
KINKS: set[str] = set()  # those whose slope jumps
JUMPS: set[str] = set()  # those whose value does. Near either, the gate allows for a rounding to the other side


def rule(*names: str, remaps: bool = False, kinks: bool = False, jumps: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        for kind, applies in ((REMAPS, remaps), (KINKS, kinks), (JUMPS, jumps)):
            kind.update(names if applies else ())
        return function

    return register
