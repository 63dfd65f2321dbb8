"""Index arithmetic in a normal form, so that a reshape and its inverse cancel."""

from collections.abc import Iterable
from math import gcd

from torch_kband.formula.bounds import bounds
from torch_kband.formula.nodes import Affine, Const, Expr, Index, Op


def linear_parts(expr: Expr) -> tuple[dict[Expr, int], int]:
    """The coefficient of each term, and the offset."""
    match expr:
        case Const(value):
            return {}, value
        case Affine(terms, offset):
            return dict(terms), offset
    return {expr: 1}, 0


def _order(term: Expr) -> tuple[str, ...]:
    return tuple(str(getattr(node, "name", getattr(node, "value", ""))) for node in term.walk())


def affine(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    terms: dict[Expr, int] = {}
    for part, factor in parts:
        inner, constant = linear_parts(part)
        offset += factor * constant
        for term, coefficient in inner.items():
            terms[term] = terms.get(term, 0) + factor * coefficient
    terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    for term, coefficient in terms.items():
        match term:
            case Op("mod", (value, Const(divisor))):
                quotient = floordiv(value, divisor)
                if terms.get(quotient) == coefficient * divisor:
                    rest = [(other, factor) for other, factor in terms.items() if other not in (term, quotient)]
                    return affine([*rest, (value, coefficient)], offset)
    if not terms:
        return Const(offset)
    if offset == 0 and list(terms.values()) == [1]:
        return next(iter(terms))
    return Affine(tuple(sorted(terms.items(), key=lambda item: _order(item[0]))), offset)


def shifted(expr: Expr, offset: int) -> Expr:
    return affine([(expr, 1)], offset)


def mirrored(expr: Expr, extent: int) -> Expr:
    return affine([(expr, -1)], extent - 1)


def _divide(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(whole, rest) with expr = whole * divisor + rest."""
    terms, offset = linear_parts(expr)
    whole = [(term, factor // divisor) for term, factor in terms.items() if factor % divisor == 0]
    rest = [(term, factor) for term, factor in terms.items() if factor % divisor]
    return affine(whole, offset // divisor), affine(rest, offset % divisor)


def floordiv(expr: Expr, divisor: int) -> Expr:
    """Division by a positive constant, rounding down."""
    whole, rest = _divide(expr, divisor)
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return shifted(whole, low // divisor)
    for common in sorted({gcd(factor, divisor) for factor in linear_parts(rest)[0].values()} - {1}, reverse=True):
        coarse, fine = _divide(rest, common)
        if bounds(fine)[0] >= 0 and bounds(fine)[1] < common:
            return affine([(whole, 1), (floordiv(coarse, divisor // common), 1)])
    return affine([(whole, 1), (Op("floordiv", (rest, Const(divisor))), 1)])


def mod(expr: Expr, divisor: int) -> Expr:
    """The remainder that goes with `floordiv`."""
    _, rest = _divide(expr, divisor)
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return shifted(rest, -(low // divisor) * divisor)
    return Op("mod", (rest, Const(divisor)))


def nonnegative(expr: Expr) -> Expr:
    """The one form of an integer inequality."""
    low, high = bounds(expr)
    if low >= 0 or high < 0:
        return Const(low >= 0)
    terms, offset = linear_parts(expr)
    common = gcd(*terms.values())
    return Op("nonnegative", (affine([(term, factor // common) for term, factor in terms.items()], offset // common),))


def at_least(left: Expr, right: Expr, margin: int = 0) -> Expr:
    """left >= right + margin"""
    return nonnegative(affine([(left, 1), (right, -1)], -margin))


def within(position: Expr, extent: int) -> list[Expr]:
    """The conditions under which the position lies in 0..extent-1, leaving out those that always hold."""
    conditions = (nonnegative(position), nonnegative(mirrored(position, extent)))
    return [condition for condition in conditions if condition is not Const(True)]


def distance(expr: Expr, first: Index, second: Index) -> tuple[int, int] | None:
    """(a, b) with expr = a * (first - second) + b."""
    coefficients, offset = linear_parts(expr)
    slope = coefficients.get(first, 0)
    return (slope, offset) if coefficients == {first: slope, second: -slope} else None


def index_over(name: str, extent: int) -> Expr:
    return Const(0) if extent == 1 else Index(name, extent)
