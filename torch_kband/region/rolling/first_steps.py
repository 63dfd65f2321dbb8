"""Takes into a loop the steps before it that are the same steps in disguise.

A state that starts as a Python 0, or smaller or narrower than it goes on, makes other calls in the first step. That
step joins the loop if the body gives exactly its values from an initial state that is only cast and expanded.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_kband.region.rolling.body import Body
from torch_kband.region.rolling.columns import PICKS, Column, even_part, even_rows
from torch_kband.region.rolling.values import NUMBERS, Tape, Value

_MOST_STEPS = 8
_MOST_TRIES = 20_000  # swapping operands can take exponential time
Leaves = dict[Value, Any]  # a value of the tape, or a Python number


def extend(body: Body, is_free: Callable[[int], bool]) -> None:
    """`is_free` says whether a place on the tape is in no loop."""
    while body.initial and len(body.earlier) < _MOST_STEPS:
        match, state = _Match(body, {}, is_free), body.earlier[-1] if body.earlier else body.initial
        if not all(match.gives(update, state[carry]) for carry, update in body.updates.items()):
            return
        leaves = match.leaves
        for sequence in body.sequences.keys() - leaves.keys():
            leaves[sequence] = _before(body.tape, *whole_column(body, sequence)[:2])
        if not match.calls or any(leaves.get(x) is None for x in (*body.initial, *body.sequences, *body.numbers)):
            return
        if not all(_stays_even(whole_column(body, x), leaves[x]) for x in body.sequences):
            return
        body.earlier.append(leaves)


def whole_column(body: Body, leaf: Value) -> tuple[Any, ...]:
    """A sequence or a changing number, with the steps that joined."""
    return (*(leaves[leaf] for leaves in reversed(body.earlier)), *(body.sequences.get(leaf) or body.numbers[leaf]))


def initial_value(body: Body, carry: Value) -> Value:
    given, tape = (body.earlier[-1] if body.earlier else body.initial)[carry], body.tape
    if isinstance(given, Value):
        return tape.expand(tape.cast(given, carry.dtype), carry.shape)
    return tape.full(carry.shape, given, carry.dtype)


def gives_earlier(body: Body, value: Value, back: int, actual: Value) -> bool:
    """Whether the body's `value` is `actual`, `back` steps before the first regular one."""
    return back <= len(body.earlier) and _Match(body, dict(body.earlier[back - 1]), lambda _: True).gives(value, actual)


def _stays_even(column: Column, new: Value) -> bool:
    return even_rows((new, *column)) > even_rows(column) or bool(even_part((new, *column)) and new.kind.name == "full")


def _before(tape: Tape, first: Value, second: Value) -> Value | None:
    if first.kind is not second.kind or first.kind.name not in PICKS or first.operands != second.operands:
        return None
    numbers = tuple(2 * a - b for a, b in zip(first.numbers, second.numbers))
    size = first.operands[0].shape[first.arguments()["dim"]]
    inside = numbers[0] >= 0 and numbers[-1] + (first.kind.name == "select") <= size
    return tape.make(first.kind, first.operands, numbers) if inside else None


def _holds(value: Value, actual: Any) -> bool:
    """Whether `actual` loses nothing by taking the shape and dtype of `value`."""
    dtype = value.dtype
    if not isinstance(actual, Value):
        return dtype.is_floating_point and (dtype.itemsize >= 4 or actual in (0, 1, -1, torch.inf, -torch.inf))
    sizes = zip(reversed(actual.shape), reversed(value.shape))
    if len(actual.shape) > len(value.shape) or any(size not in (1, wanted) for size, wanted in sizes):
        return False
    floats = dtype.is_floating_point and actual.dtype.is_floating_point
    wider = floats and dtype.itemsize > actual.dtype.itemsize > 1
    return dtype == actual.dtype or wider or (dtype.is_floating_point and _is_zero(actual))


def _is_zero(actual: Any) -> bool:
    return actual.kind.name == "full" and actual.numbers == (0,) if isinstance(actual, Value) else actual == 0


class _Match:
    def __init__(self, body: Body, leaves: Leaves, is_free: Callable[[int], bool]) -> None:
        self.body, self.leaves, self.is_free = body, leaves, is_free
        self.calls = self.tries = 0
        self.shown: dict[tuple[Value, Any], None] = {}

    def gives(self, value: Value, actual: Any) -> bool:
        """Whether the body's `value` is `actual`, cast and expanded, for some choice of the leaves still open."""
        if (value, actual) in self.shown:
            return True
        self.tries += 1
        if self.tries > _MOST_TRIES or not _holds(value, actual) or not self._attempt(self._gives, value, actual):
            return False
        self.shown[value, actual] = None
        return True

    def _attempt(self, test: Callable[..., bool], *arguments: Any) -> bool:
        leaves, shown, calls = len(self.leaves), len(self.shown), self.calls
        if test(*arguments):
            return True
        for table, size in ((self.leaves, leaves), (self.shown, shown)):
            while len(table) > size:
                table.popitem()
        self.calls = calls
        return False

    def _gives(self, value: Value, actual: Any) -> bool:
        body, name, is_tensor = self.body, value.kind.name, isinstance(actual, Value)
        if value in body.shared:
            return actual is body.shared[value]
        if name == "leaf":
            if value in body.numbers and is_tensor:
                return False
            if value in body.sequences and not (
                is_tensor and (actual.shape, actual.dtype) == (value.shape, value.dtype)
            ):
                return False
            return bool(self.leaves.setdefault(value, actual) == actual)
        if is_tensor and self._attempt(self._same_call, value, actual):
            return True
        if name in ("_to_copy", "expand") and not (name == "_to_copy" and not is_tensor and actual != 0):
            return self.gives(value.operands[0], actual)
        if is_tensor:
            return actual.kind.name == "expand" and self.gives(value, actual.operands[0])
        # Python has worked out `0.9 * 0 - 0` itself.
        if name in ("add", "sub", "neg") and not value.numbers:
            return bool(actual == 0) and all(self.gives(x, 0) for x in value.operands)
        scales = name in ("mul", "div") and len(value.operands) == 1 and value.kind.template[-1][0] == "other"
        finite = scales and type(value.numbers[0]) in NUMBERS and 0 < abs(value.numbers[0]) < 1e30
        return bool(actual == 0 and finite and self.gives(value.operands[0], 0))

    def _same_call(self, value: Value, actual: Value) -> bool:
        kind = value.kind
        if kind.name != actual.kind.name or not (kind.lazy or (actual.at >= 0 and self.is_free(actual.at))):
            return False
        if kind is not actual.kind:
            pointwise = kind.name == "_to_copy" or (kind.operator and torch.Tag.pointwise in kind.operator.tags)
            # A product with zero is the same in every precision.
            vanishes = kind.name == "mul" and any(map(_is_zero, (*actual.operands, *actual.numbers)))
            if not (pointwise and value.dtype.is_floating_point and (value.dtype == actual.dtype or vanishes)):
                return False
            if value.dtype == torch.float64 and actual.numbers and not vanishes:  # a float32 state would round them
                return False
        ours, theirs = value.arguments(), actual.arguments()
        self.calls += not kind.lazy
        if self._attempt(self._same_arguments, ours, theirs):
            return True
        commutes = kind.name in ("add", "mul", "maximum", "minimum") and list(theirs) == ["self", "other"]
        return commutes and self._same_arguments(ours, {"self": theirs["other"], "other": theirs["self"]})

    def _same_arguments(self, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
        return ours.keys() == theirs.keys() and all(self._same(ours[name], theirs[name]) for name in ours)

    def _same(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(self._same, ours, theirs))
        if isinstance(ours, Value):
            return isinstance(theirs, (Value, *NUMBERS)) and self.gives(ours, theirs)
        return bool(ours == theirs)
