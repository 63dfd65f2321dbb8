"""Pointwise expressions, simplified as they are built.

Sums keep the order they were written in: with terms such as -1e30, the order decides the result. Two rules assume
finite data, as every fused attention kernel does: 0 * x is 0, and x - inf is -inf.
"""

import math
from collections.abc import Iterable
from functools import reduce

import torch

from torch_kband.formula import integers
from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.functions import DTYPES, MEANING
from torch_kband.formula.nodes import Const, Expr, Kind, Op

TRUE, FALSE = Const(True), Const(False)
ZERO, ONE, MINUS_INFINITY = Const(0.0), Const(1.0), Const(-math.inf)
FLOAT32_MAX = torch.finfo(torch.float32).max


def apply(name: str, *args: Expr) -> Expr:
    """The operation `name` of `functions.MEANING`. Arguments of arithmetic must be of one kind."""
    if name in ("where", "join"):
        return _choose(name, *args)
    if name in ("and", "or"):
        return _connect(name, args)
    if name == "not":
        return negate(args[0])
    if name in ("floordiv", "mod") and not (isinstance(args[1], Const) and args[1].value > 0):
        raise Unsupported("an integer division by anything but a positive constant")
    constants = [arg for arg in args if isinstance(arg, Const)]
    if len(constants) == len(args):
        values = (torch.tensor(arg.value, dtype=DTYPES[arg.kind], device="cpu") for arg in constants)
        value = MEANING[name](*values).item()
        return Const(value + 0.0 if isinstance(value, float) else value)  # -0.0 becomes the one zero
    simpler = _through_choice(name, args) or (_integer if args[0].kind == "int" else _floating)(name, args)
    return simpler or Op(name, args)


def add(left: Expr, right: Expr) -> Expr:
    return apply("add", left, right)


def sub(left: Expr, right: Expr) -> Expr:
    return apply("sub", left, right)


def mul(*factors: Expr) -> Expr:
    return reduce(lambda left, right: apply("mul", left, right), factors) if factors else ONE


def div(left: Expr, right: Expr) -> Expr:
    return apply("div", left, right)


def scale(factor: float, expr: Expr) -> Expr:
    return mul(Const(float(factor)), expr)


def exp(expr: Expr) -> Expr:
    return apply("exp", expr)


def where(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return _choose("where", condition, then, otherwise)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _connect("and", tuple(conditions))


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _connect("or", tuple(conditions))


def negate(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return Const(not value)
        case Op("not", (inner,)):
            return inner
        case Op("nonnegative", (value,)):
            return integers.nonnegative(integers.affine([(value, -1)], -1))
        case Op("and" | "or" as name, parts):
            return _connect("or" if name == "and" else "and", tuple(map(negate, parts)))
    return Op("not", (condition,))


def cast(expr: Expr, kind: Kind) -> Expr:
    if expr.kind == kind:
        return expr
    if kind == "bool":
        return negate(apply("eq", expr, cast(FALSE, expr.kind)))
    if expr.kind == "bool":
        return where(expr, *((Const(1), Const(0)) if kind == "int" else (ONE, ZERO)))
    return apply(kind, expr)


def rounded_quotient(rounding: str, value: Expr, divisor: Expr) -> Expr:
    """The "floor", "ceil" or "trunc" of a quotient of integers."""
    if rounding == "trunc":
        sides = (rounded_quotient(side, value, divisor) for side in ("floor", "ceil"))
        return where(apply("nonnegative", value), *sides)
    return apply("floordiv", value if rounding == "floor" else add(value, sub(divisor, Const(1))), divisor)


def constant_factor(expr: Expr) -> tuple[float, Expr]:
    """(c, x) with expr = c * x."""
    match expr:
        case Const(value):
            return value, ONE
        case Op("mul", (Const(value), rest)):
            return value, rest
    return 1.0, expr


def fits_float32(value: float) -> bool:
    return 1e-37 < abs(value) <= FLOAT32_MAX


def _connect(name: str, conditions: tuple[Expr, ...]) -> Expr:
    neutral = Const(name == "and")
    nested = (part.args if isinstance(part, Op) and part.name == name else (part,) for part in conditions)
    parts = list(dict.fromkeys(part for group in nested for part in group if part is not neutral))
    if any(isinstance(part, Const) or negate(part) in parts for part in parts):
        return negate(neutral)
    return Op(name, tuple(parts)) if len(parts) > 1 else parts[0] if parts else neutral


def _choose(name: str, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const) or then is otherwise:
        return otherwise if condition is FALSE else then
    if then.kind == "bool":
        return any_of([all_of([condition, then]), all_of([negate(condition), otherwise])])
    if name == "where" and isinstance(then, Const) and not isinstance(otherwise, Const):
        return _choose(name, negate(condition), otherwise, then)
    match then:
        case Op("where", (inner, value, fill)) if name == "where" and fill is otherwise:
            return _choose(name, all_of([condition, inner]), value, fill)
    return Op(name, (condition, then, otherwise))


def _through_choice(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """Arithmetic on a choice between constants is how masks are spelled: turn it back into a choice."""
    for position, arg in enumerate(args):
        match arg:
            case Op("where", (condition, Const() as then, Const() as otherwise)):
                others = (*args[:position], *args[position + 1 :])
                is_mask = name in ("add", "sub", "mul") and 0 in (then.value, otherwise.value)
                if is_mask or all(isinstance(other, Const) for other in others):
                    branches = (apply(name, *args[:position], k, *args[position + 1 :]) for k in (then, otherwise))
                    return where(condition, *branches)
    return None


def _integer(name: str, args: tuple[Expr, ...]) -> Expr | None:
    match name, args:
        case "add" | "sub", (left, right):
            return integers.affine([(left, 1), (right, 1 if name == "add" else -1)])
        case ("mul", (Const(factor), value)) | ("mul", (value, Const(factor))):
            return integers.affine([(value, factor)])
        case "floordiv" | "mod", (value, Const(divisor)):
            return (integers.floordiv if name == "floordiv" else integers.mod)(value, divisor)
        case "nonnegative", (value,):
            return _nonnegative(value)
        case "lt" | "le", (left, right) if not (left.reads_data or right.reads_data):
            return _nonnegative(integers.affine([(right, 1), (left, -1)], -int(name == "lt")))
        case "eq", (left, right) if not (left.reads_data or right.reads_data):
            return all_of([integers.at_least(left, right), integers.at_least(right, left)])
        case "maximum" | "minimum", (left, right):
            for larger, smaller in (args, args[::-1]):
                if bounds(larger)[0] >= bounds(smaller)[1]:
                    return larger if name == "maximum" else smaller
        case "abs", (value,) if bounds(value)[0] >= 0:
            return value
    return None


def _nonnegative(value: Expr) -> Expr:
    """A bound on an absolute value becomes two bounds, which is how a two-sided window shows its band."""
    terms, offset = integers.linear_parts(value)
    match list(terms.items()):
        case [(Op("abs", (inner,)), factor)]:
            sides = (integers.nonnegative(integers.affine([(inner, sign * factor)], offset)) for sign in (1, -1))
            return any_of(sides) if factor > 0 else all_of(sides)
    return integers.nonnegative(value)


def as_integer(expr: Expr) -> Expr | None:
    """The integer that a float holds, where that is known and float32 holds it exactly."""
    match expr:
        case Const(value) if abs(value) < 2**24 and value == int(value):
            return Const(int(value))
        case Op("float", (value,)) if not value.reads_data and max(map(abs, bounds(value))) < 2**24:
            return value
    return None


def _floating(name: str, args: tuple[Expr, ...]) -> Expr | None:
    whole = [value for value in map(as_integer, args) if value]
    if len(whole) == len(args) and name in ("add", "sub", "maximum", "minimum", "abs", "lt", "le", "eq", "int"):
        result = whole[0] if name == "int" else apply(name, *whole)
        return result if name in ("lt", "le", "eq", "int") else cast(result, "float")
    match name, args:
        case ("add", (Const(0.0), value)) | ("add" | "sub", (value, Const(0.0))):
            return value
        case ("add", (Op("where" | "join" as choice, (condition, then, Op("expm1", (x,)))), Const(1.0))) | (
            "add",
            (Const(1.0), Op("where" | "join" as choice, (condition, then, Op("expm1", (x,))))),
        ):
            return _choose(choice, condition, add(then, ONE), exp(x))
        case "sub", (Const(0.0), value):
            return scale(-1, value)
        case "sub", (value, Const(constant)):
            return add(value, Const(-constant))
        case "add" | "sub", _ if args[0] is MINUS_INFINITY or (name == "add" and args[1] is MINUS_INFINITY):
            return MINUS_INFINITY
        case "mul", (left, right):
            return _product(left, right)
        case "div", (value, Const(divisor)) if fits_float32(divisor):
            return scale(1 / divisor, value)
        case "div", (Op("mul", (Const(factor), value)), divisor):
            return scale(factor, div(value, divisor))
        case "stop", (Op("mul", (Const(factor), value)),):
            return scale(factor, apply("stop", value))
        case "stop", (value,) if not value.reads_data or (isinstance(value, Op) and value.name == "stop"):
            return value
        case "abs", (Op("mul", (Const(factor), value)),):
            return scale(abs(factor), apply("abs", value))
        case "floor" | "ceil" | "trunc" | "int", (Op("mul", (Const(factor), Op("float", (value,)))),):
            return _whole_quotient(name, value, 1 / factor) if fits_float32(factor) else None
        case "pow", (base, Const(exponent)):
            return _power(base, exponent)
        case "pow", (Const(base), exponent) if 0 < base < math.inf and base != 1:
            return None if _is_whole_power(base, exponent) else exp(scale(math.log(base), exponent))
    return None


def _is_whole_power(base: float, exponent: Expr) -> bool:
    """Such as 10 ** n, which may be compared or rounded. Through `exp`, only powers of 2 would come out whole."""
    match exponent:
        case Op("float", (steps,)) if steps.kind == "int" and base % 1 == 0 and math.log2(base) % 1:
            return steps.reads_data or bounds(steps)[0] >= 0
    return False


def _whole_quotient(name: str, value: Expr, divisor: float) -> Expr | None:
    """Rounding n / d is done in integers: as n * (1 / d), a whole quotient may come out just too small."""
    if abs(divisor) > 2**24 or not math.isclose(divisor, round(divisor), rel_tol=1e-12):
        return None
    signed = value if divisor > 0 else mul(Const(-1), value)
    quotient = rounded_quotient("trunc" if name == "int" else name, signed, Const(abs(round(divisor))))
    return quotient if name == "int" else cast(quotient, "float")


def _product(left: Expr, right: Expr) -> Expr | None:
    """Constants move to the front and merge, unless float32 could not hold the result."""
    (a, x), (b, y) = constant_factor(left), constant_factor(right)
    if a == 0 or b == 0:
        return ZERO
    if not fits_float32(a * b):
        return None
    rest = y if x is ONE else x if y is ONE else Op("mul", (x, y))
    return rest if a * b == 1 else Op("mul", (Const(a * b), rest))


def _power(base: Expr, exponent: float) -> Expr | None:
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", base)
    if exponent not in range(-8, 9):
        return None
    if exponent < 0:
        return div(ONE, apply("pow", base, Const(-exponent)))
    if exponent <= 1:
        return base if exponent else ONE
    half = apply("pow", base, Const(float(exponent // 2)))
    return mul(half, half, base) if exponent % 2 else mul(half, half)
