"""A column is one operand as each step of a loop sees it. Those that come from outside become one tensor."""

from collections.abc import Iterable, Sequence
from itertools import count, repeat
from typing import Any

from torch_kband.region.rolling.values import Tape, Value, aten, with_size

Column = tuple[Value, ...]
PICKS = ("select", "slice")
_MOVES = ("_to_copy", "view", "expand", "permute", "detach", *PICKS)
_ODD_ROWS = 4  # at either end, such as the padding of x[t - 1]


def agreeing(items: Sequence[Any], expected: Iterable[Any]) -> int:
    """How many items come before the first that is not as expected."""
    return next((n for n, (item, other) in enumerate(zip(items, expected)) if item != other), len(items))


def alike(column: Column) -> int:
    """How many values at the front differ in nothing but their operands."""
    return agreeing([(x.kind, x.numbers) for x in column], repeat((column[0].kind, column[0].numbers)))


def operands(column: Column, slot: int = 0) -> Column:
    return tuple([x.operands[slot] for x in column])


def _in_step(places: Sequence[int]) -> int:
    return agreeing(places, count(places[0], places[1] - places[0])) if places[1] != places[0] else 1


def even_rows(column: Column) -> int:
    """How many values at the front are evenly spaced: parts of one tensor, or calls on the tape."""
    first = column[0]
    column = column[: agreeing([x.kind for x in column], repeat(first.kind))]
    if len(column) < 2:
        return 1
    if not first.kind.lazy:
        return _in_step([x.at for x in column]) if first.at >= 0 else 1
    if not first.operands:
        return 1
    if first.kind.name in PICKS and first.numbers != column[1].numbers:
        return min(agreeing(operands(column), repeat(first.operands[0])), _in_step([x.numbers[0] for x in column]))
    return even_rows(operands(column[: alike(column)]))


def even_part(column: Column) -> slice | None:
    """The evenly spaced values, if they are all but a few at the ends."""
    for start in range(min(_ODD_ROWS + 1, len(column) - 3)):
        rows = even_rows(column[start:])
        if len(column) - start - rows <= _ODD_ROWS and rows >= max(4, len(column) / 2 + 1):
            return slice(start, start + rows)
    return None


def strided(tape: Tape, x: Value, dim: int, first: int, length: int, step: int) -> Value:
    """Entries `first`, `first + step` and so on along `dim`, where the step may be negative."""
    x = tape.slice(x, dim, min(first, first + (length - 1) * step), length, abs(step))
    return tape.flip(x, dim) if step < 0 else x


def as_view(tape: Tape, column: Column) -> Value | None:
    """Evenly spaced values, stacked along a new first dimension. None unless they are parts of one tensor."""
    first, length = column[0], len(column)
    name, named = first.kind.name, first.arguments()
    if name not in _MOVES or first.kind.operator is aten.view.dtype:
        return None
    if first.numbers != column[1].numbers:
        return _parts(tape, first, length, column[1].numbers[0] - first.numbers[0])
    if (x := as_view(tape, operands(column))) is None:
        return None
    match name:
        case "_to_copy":
            return tape.cast(x, first.dtype)
        case "detach":
            return tape.detach(x)
        case "view":
            return tape.view(x, (length, *first.shape))
        case "expand":
            x = tape.view(x, (length, *[1] * (len(first.shape) + 1 - len(x.shape)), *x.shape[1:]))
            return tape.expand(x, (length, *first.shape))
        case "permute":
            return tape.permute(x, (0, *(dim + 1 for dim in named["dims"])))
        case "select":
            return tape.select(x, named["dim"] + 1, named["index"])
    return tape.slice(x, named["dim"] + 1, named["start"], first.shape[named["dim"]], named["step"])


def _parts(tape: Tape, first: Value, length: int, step: int) -> Value | None:
    named, [x], start = first.arguments(), first.operands, first.numbers[0]
    dim = named["dim"]
    if first.kind.name == "select" or first.shape[dim] == 1:
        return tape.view(tape.move(strided(tape, x, dim, start, length, step), dim, 0), (length, *first.shape))
    width = named["end"] - start
    if not width:
        return None
    x = tape.slice(x, dim, min(start, start + (length - 1) * step), (length - 1) * abs(step) + width)
    if width == abs(step):
        x = tape.view(x, with_size(x.shape, dim, length, width))
    else:
        shape = (*with_size(x.shape, dim, length), width)
        x = tape.call(aten.unfold.default, shape, x.dtype, self=x, dimension=dim, size=width, step=abs(step))
        x = tape.move(x, len(shape) - 1, dim + 1)
    x = tape.move(tape.slice(x, dim + 1, 0, first.shape[dim], named["step"]), dim, 0)
    return tape.flip(x, 0) if step < 0 else x
