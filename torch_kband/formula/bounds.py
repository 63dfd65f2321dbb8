"""The range of values that an integer expression can take."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from torch_kband.formula.nodes import Affine, Const, Expr, Index, Load, Op

Range = tuple[int, int]
ANY_INTEGER = (-(2**63), 2**63 - 1)
_known: "WeakKeyDictionary[Expr, Range]" = WeakKeyDictionary()


def bounds(expr: Expr) -> Range:
    """The least and the greatest value, both included."""
    if expr not in _known:
        _known[expr] = _bounds(expr)
    return _known[expr]


def _pairwise(combine: Callable[[int, int], int], left: Expr, right: Expr) -> Range:
    corners = [combine(a, b) for a in bounds(left) for b in bounds(right)]
    return min(corners), max(corners)


def _bounds(expr: Expr) -> Range:
    match expr:
        case Const(value):
            return int(value), int(value)
        case Index(_, extent):
            return 0, extent - 1
        case Affine(terms, offset):
            ends = [sorted(coefficient * end for end in bounds(term)) for term, coefficient in terms]
            return offset + sum(low for low, _ in ends), offset + sum(high for _, high in ends)
        case Load(tensor):
            limits = torch.iinfo(tensor.spec.dtype)
            return limits.min, limits.max
        case Op("floordiv", (value, Const(divisor))):
            return bounds(value)[0] // divisor, bounds(value)[1] // divisor
        case Op("mod", (_, Const(divisor))):
            return 0, divisor - 1
        case Op("mul", (left, right)):
            return _pairwise(lambda a, b: a * b, left, right)
        case Op("maximum" | "minimum" as name, (left, right)):
            return _pairwise(max if name == "maximum" else min, left, right)
        case Op("bit_and", args) if any(bounds(arg)[0] >= 0 for arg in args):
            return 0, min(high for low, high in map(bounds, args) if low >= 0)
        case Op("bit_and" | "bit_or" | "bit_xor", args):
            extremes = [end for arg in args for end in bounds(arg)]
            power = 1 << max(max(end, ~end) for end in extremes).bit_length()
            return 0 if min(extremes) >= 0 else -power, power - 1
        case Op("shift_right", (value, count)):  # the lifter admits counts from 0 to 63
            return _pairwise(lambda a, b: a >> b, value, count)
        case Op("shift_left", (value, count)):
            return _pairwise(lambda a, b: a << b, value, count)
        case Op("abs", (value,)):
            return 0, max(abs(end) for end in bounds(value))
        case Op("where" | "join", (_, left, right)):
            return min(bounds(left)[0], bounds(right)[0]), max(bounds(left)[1], bounds(right)[1])
    return ANY_INTEGER
