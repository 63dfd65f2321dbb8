"""What a product's operands are made of: exact small numbers, scales for groups of terms, and packed integers."""

from dataclasses import replace

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.bounds import bounds
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op
from torch_kband.formula.products import parts_of
from torch_kband.lower.precision import Arithmetic, Operands
from torch_kband.lower.tiled.stages import Dot
from torch_kband.region.graph import EIGHT_BIT_FLOATS

EIGHT_BITS = Operands("as stored")
_EXACT = 256  # bfloat16 holds every integer up to it
_PACKINGS = (2, 4, 8, 16)


def small_integer(side: Expr) -> Expr | None:
    """The integer that a float holds, if any 16-bit format holds it too."""

    def whole(expr: Expr) -> Expr | None:
        match expr:
            case Op("float", (value,)):
                return value
            case Op("add" | "sub" as name, (left, right)) if (a := whole(left)) and (b := whole(right)):
                return build.apply(name, a, b)
            case Op("where" | "join" as name, (test, left, right)) if (a := whole(left)) and (b := whole(right)):
                return build.apply(name, test, a, b)
        return build.as_integer(expr)

    value = whole(side)
    return value if value and max(map(abs, bounds(value))) <= _EXACT else None


def is_eight_bit_float(side: Expr) -> bool:
    return isinstance(side, Load) and side.precision in EIGHT_BIT_FLOATS


def operands_for(arithmetic: Arithmetic, *sides: Expr) -> Operands:
    rounded = [side for side in sides if not (is_eight_bit_float(side) or small_integer(side))]
    return arithmetic.operands(*rounded) if rounded else Operands("bfloat16")


def is_ready(side: Expr, operands: Operands) -> bool:
    """Whether it goes to the tensor cores as it lies in memory."""
    return isinstance(side, Load) and side.tensor.spec.dtype == getattr(torch, operands.dtype)


def by_steps(dot: Dot, arithmetic: Arithmetic) -> tuple[Dot, list[Expr]]:
    """With whatever is the same within a step read once for it, and each side's factors of that kind taken out."""
    step = dot.step

    def rule(node: Expr, _: rewrite.Visit) -> Expr | None:
        match node:
            case Op("floordiv", (dot.index, Const(size))) if size % dot.terms == 0:
                return integers.floordiv(step, size // dot.terms)
        return None

    def is_scale(part: Expr) -> bool:
        is_mask = isinstance(part, Op) and part.name == "where" and part.args[2] is build.ZERO  # which may hide NaN
        return step in part.free and dot.index not in part.free and not is_mask

    parts = [parts_of(rewrite.transform(side, rule)) for side in (dot.left, dot.right)]
    if not all(any(dot.index in part.free for part in own) for own in parts):
        return dot, []
    left, right = (rewrite.product(part for part in own if not is_scale(part)) for own in parts)
    scales = [rewrite.product(filter(is_scale, own)) for own in parts]
    if scales == [build.ONE] * 2:
        return replace(dot, left=left, right=right), []
    return replace(dot, left=left, right=right, operands=operands_for(arithmetic, left, right)), scales


def least_terms(dot: Dot) -> int:
    """Of a step. Triton 3.6 gives wrong results on a GPU for an operand unpacked from fewer than 16 bytes a row."""
    return min(16 * max(packing(side, dot.index) for side in (dot.left, dot.right)), 64)


def packing(side: Expr, index: Index) -> int:
    """How many of its terms share one stored integer."""
    addresses = {at for load in side.loads() if load.kind == "int" for at in load.indices}
    nodes = {node for address in addresses for node in address.walk()}
    return next((n for n in _PACKINGS if Op("floordiv", (index, Const(n))) in nodes and index.extent % n == 0), 1)
