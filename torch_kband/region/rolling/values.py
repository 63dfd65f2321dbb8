"""The tape: what a function computes, as pure values that have a shape and a dtype and no strides.

Calls that compute stand in the order in which they ran. Views, casts and constants are lazy: they have no place in that
order and equal ones are one object, so a step that needs one more or one fewer of them still looks like the others.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from torch_kband.region.graph import Here

aten = torch.ops.aten
Shape = tuple[int, ...]
NUMBERS = (bool, int, float)
LONG_JOIN = 6  # operands from which a cat or stack may be a loop's result


class Hole(Enum):
    TENSOR = 0
    NUMBER = 1


@dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """All that two calls share if they are the same line of a loop. Equal kinds are one object."""

    name: str
    operator: Any
    template: tuple[tuple[str, Any], ...]
    shape: Shape
    dtype: torch.dtype
    lazy: bool = False


class Value:
    """`at` is the place on the tape of its call, or of the call under its lazy steps. It is -1 if there is none."""

    __slots__ = ("at", "kind", "numbers", "operands")

    def __init__(
        self, kind: Kind, operands: tuple["Value", ...] = (), numbers: tuple[Any, ...] = (), at: int = -1
    ) -> None:
        self.kind, self.operands, self.numbers, self.at = kind, operands, numbers, at

    @property
    def shape(self) -> Shape:
        return self.kind.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.kind.dtype

    @property
    def sources(self) -> tuple["Value", ...]:
        """In a loop's body, a number that changes with the step is a value too."""
        return self.operands + tuple(number for number in self.numbers if isinstance(number, Value))

    def arguments(self) -> dict[str, Any]:
        holes: dict[Hole, Iterator[Any]] = {Hole.TENSOR: iter(self.operands), Hole.NUMBER: iter(self.numbers)}

        def fill(item: Any) -> Any:
            return next(holes[item]) if isinstance(item, Hole) else item

        return {name: tuple(map(fill, x)) if isinstance(x, tuple) else fill(x) for name, x in self.kind.template}


def leaf(shape: Shape, dtype: torch.dtype) -> Value:
    return Value(Kind("leaf", None, (), shape, dtype))


def number_mark(number: Any) -> Any:
    """Tells apart the numbers that Python calls equal."""
    return "-0.0" if number == 0 and math.copysign(1, number) < 0 else type(number)


def with_size(shape: Shape, dim: int, *sizes: int) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False if each element surely has a place of its own."""
    span = 1
    for stride, size in sorted(x for x in zip(strides, shape) if x[1] > 1):
        if stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False


def _newest(x: Value, dim: int, start: int, count: int) -> Value | None:
    """The part that a growing tensor has just gained, if exactly that is read."""
    if x.kind.name != "cat" or len(x.operands) != 2 or x.kind.template[1][1] != dim:
        return None
    last = x.operands[1]
    return last if (start, count) == (x.operands[0].shape[dim], last.shape[dim]) else None


class Tape:
    def __init__(self) -> None:
        self.calls: list[Value] = []
        self.recording = True
        self._kinds: dict[Hashable, Kind] = {}
        self._lazy: dict[Hashable, Value] = {}

    def close(self, outputs: Sequence[Value]) -> list[int]:
        """Ends the recording. Returns the place that each call had before.

        `out = cat([out, y])` has another shape at each step, so such a chain becomes one cat at its end.
        """
        self.recording, merged = False, set[Value]()
        cats = [x for x in self.calls if x.kind.name == "cat"]
        users = (*self.calls, *self._lazy.values()) if len(cats) >= LONG_JOIN else ()
        uses = Counter(operand for x in users for operand in x.operands if operand.kind.name == "cat")
        uses.update(outputs)
        for cat in (x for x in reversed(cats) if x not in merged):
            dim, pending = cat.kind.template[1][1], [*reversed(cat.operands)]
            parts, inner = list[Value](), list[Value]()
            while pending:
                x = pending.pop()
                is_inner = x.kind.name == "cat" and uses[x] == 1 and x.kind.template[1][1] == dim
                (inner if is_inner else parts).append(x)
                pending += reversed(x.operands) if is_inner else ()
            if len(inner) >= LONG_JOIN - 1:
                flat = self.cat(parts, dim)
                cat.kind, cat.operands = flat.kind, flat.operands
                merged.update(inner)
        self.calls = [x for x in self.calls if x not in merged]
        places = [x.at for x in self.calls]
        if merged:
            for place, x in enumerate(self.calls):
                x.at = place
            for x in self._lazy.values():
                x.at = x.operands[0].at if x.operands else -1
        return places

    def kind(self, operator: Any, template: Iterable[tuple[str, Any]], result: Any, detail: Hashable) -> Kind:
        """`detail` holds the shapes and dtypes of the operands, and the marks of the numbers."""
        template = tuple(template)
        key = (operator, repr(template), detail)
        if key not in self._kinds:
            name = operator.__name__.split(".")[0]
            self._kinds[key] = Kind(name, operator, template, result.shape, result.dtype, operator.is_view)
        return self._kinds[key]

    def make(self, kind: Kind, operands: tuple[Value, ...], numbers: tuple[Any, ...] = ()) -> Value:
        if kind.lazy:
            key = (kind, operands, numbers)
            value = self._lazy.get(key)
            if value is None:
                value = self._lazy[key] = Value(kind, operands, numbers, operands[0].at if operands else -1)
            return value
        if not self.recording:
            return Value(kind, operands, numbers)
        self.calls.append(value := Value(kind, operands, numbers, len(self.calls)))
        return value

    def call(self, operator: Any, shape: Shape, dtype: torch.dtype, /, **named: Any) -> Value:
        """Any call whose result the caller knows. Its numbers are fixed."""
        defaults = {x.name: x.default_value for x in operator._schema.arguments if not x.kwarg_only}
        operands = []

        def hole(item: Any) -> Any:
            if isinstance(item, Value):
                operands.append(item)
                return Hole.TENSOR
            return item

        template = [
            (k, tuple(map(hole, x)) if isinstance(x, tuple) else hole(x)) for k, x in (defaults | named).items()
        ]
        detail = tuple((x.shape, x.dtype) for x in operands)
        return self.make(self.kind(operator, template, leaf(shape, dtype), detail), tuple(operands))

    def _unary(
        self, name: str, x: Value, shape: Shape, dtype: torch.dtype, rest: tuple[Any, ...], numbers: Shape = ()
    ) -> Value:
        key = (name, x.kind.shape, x.kind.dtype, shape, rest)
        kind = self._kinds.get(key)
        if kind is None:
            operator = getattr(getattr(aten, name), {"select": "int", "slice": "Tensor"}.get(name, "default"))
            template = tuple(zip((argument.name for argument in operator._schema.arguments), (Hole.TENSOR, *rest)))
            kind = self._kinds[key] = Kind(name, operator, template, shape, dtype, True)
        return self.make(kind, (x,), numbers)

    def part(self, x: Value, number: int, shape: Shape, dtype: torch.dtype) -> Value:
        """One result of a call that has several."""
        kind = Kind("part", None, (("self", Hole.TENSOR), ("number", number)), shape, dtype, True)
        return self.make(self._kinds.setdefault((x.kind, number), kind), (x,))

    def full(self, shape: Shape, number: Any, dtype: torch.dtype) -> Value:
        key = ("full", shape, dtype, number_mark(number))
        if key not in self._kinds:
            template = (("size", shape), ("fill_value", Hole.NUMBER), ("dtype", dtype), ("device", Here()))
            self._kinds[key] = Kind("full", aten.full.default, template, shape, dtype, True)
        return self.make(self._kinds[key], (), (number if number == number else math.nan,))

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.kind.dtype == dtype else self._unary("_to_copy", x, x.kind.shape, dtype, (dtype,))

    def detach(self, x: Value) -> Value:
        return x if x.kind.name in ("detach", "full") else self._unary("detach", x, x.kind.shape, x.kind.dtype, ())

    def view(self, x: Value, shape: Shape) -> Value:
        return x if x.kind.shape == shape else self._unary("view", x, shape, x.kind.dtype, (shape,))

    def expand(self, x: Value, shape: Shape) -> Value:
        return x if x.kind.shape == shape else self._unary("expand", x, shape, x.kind.dtype, (shape,))

    def permute(self, x: Value, dims: Shape) -> Value:
        if list(dims) == sorted(dims):
            return x
        return self._unary("permute", x, tuple([x.kind.shape[dim] for dim in dims]), x.kind.dtype, (dims,))

    def move(self, x: Value, source: int, target: int) -> Value:
        dims = [dim for dim in range(len(x.shape)) if dim != source]
        return self.permute(x, (*dims[:target], source, *dims[target:]))

    def flip(self, x: Value, dim: int) -> Value:
        return self.call(aten.flip.default, x.shape, x.dtype, self=x, dims=(dim,))

    def select(self, x: Value, dim: int, index: int) -> Value:
        shape = with_size(x.kind.shape, dim)
        if x.kind.name == "full":
            return self.full(shape, x.numbers[0], x.dtype)
        if last := _newest(x, dim, index, 1):
            return self.view(last, shape)
        return self._unary("select", x, shape, x.kind.dtype, (dim, Hole.NUMBER), (index,))

    def slice(self, x: Value, dim: int, start: int, count: int, step: int = 1) -> Value:
        if count == x.kind.shape[dim]:
            return x
        shape = with_size(x.kind.shape, dim, count)
        if x.kind.name == "full":
            return self.full(shape, x.numbers[0], x.dtype)
        if step == 1 and (last := _newest(x, dim, start, count)):
            return last
        bounds = (start, start + max((count - 1) * step + 1, 0))
        return self._unary("slice", x, shape, x.kind.dtype, (dim, Hole.NUMBER, Hole.NUMBER, step), bounds)

    def stack(self, values: Sequence[Value], dim: int) -> Value:
        shape = (*values[0].shape[:dim], len(values), *values[0].shape[dim:])
        if len(values) == 1:
            return self.view(values[0], shape)
        return self.call(aten.stack.default, shape, values[0].dtype, tensors=tuple(values), dim=dim)

    def cat(self, values: Sequence[Value], dim: int) -> Value:
        values = [x for x in values if x.shape[dim]] or values[:1]
        if len(values) == 1:
            return values[0]
        shape = with_size(values[0].shape, dim, sum(x.shape[dim] for x in values))
        return self.call(aten.cat.default, shape, values[0].dtype, tensors=tuple(values), dim=dim)
