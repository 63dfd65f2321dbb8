"""An expression over two indices as a diagonal plus a few outer products."""

from collections import defaultdict
from dataclasses import dataclass

from torch_kband.formula import build, rewrite
from torch_kband.formula.build import ONE, ZERO
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Op, Reduce

MAX_RANK = 4
_MAX_PAIRS = 64  # before those with equal keys merge


@dataclass(frozen=True)
class Separated:
    diagonal: Expr  # over the first index
    pairs: tuple[tuple[Expr, Expr], ...]  # a side without the second index, and one without the first


def split(expr: Expr, index: Index | None) -> tuple[Expr, Expr]:
    """The factors that do not vary with the index, and those that do."""
    parts = rewrite.factors(expr, lambda part: index in part.free)
    fixed = rewrite.product(part for part in parts if index not in part.free)
    return fixed, rewrite.product(part for part in parts if index in part.free)


def unrolled(fold: Reduce, beside: Index) -> Expr | None:
    """A sum over the few columns of a low-rank product, term by term."""
    if fold.op != "sum" or fold.index.extent > MAX_RANK or fold.index.extent == beside.extent:
        return None
    index, body = rewrite.opened(fold)
    return rewrite.total(rewrite.moved(body, {index: Const(number)}) for number in range(index.extent))


def separate(expr: Expr, first: Index, second: Index | None) -> Separated:
    if expr is ZERO:
        return Separated(ZERO, ())
    if second is None or second not in expr.free:
        return Separated(ZERO, ((expr, ONE),))
    if first not in expr.free:
        return Separated(ZERO, ((ONE, expr),))
    found = _separate(expr, first, second)
    if len(found.pairs) > _MAX_PAIRS:
        raise Unsupported(f"the step's rank is above the limit of {MAX_RANK}")
    return found


def _separate(expr: Expr, first: Index, second: Index) -> Separated:
    def of(part: Expr) -> Separated:
        return separate(part, first, second)

    def is_mixed(part: Expr) -> bool:
        return {first, second} <= part.free

    match expr:
        case Op("add" | "sub" as name, (left, right)):
            one, other = of(left), of(right if name == "add" else build.scale(-1, right))
            return Separated(build.add(one.diagonal, other.diagonal), one.pairs + other.pairs)
        case Op("mul", (left, right)):
            return _entrywise(of(left), of(right), first, second)
        case Op("div", (left, right)) if not is_mixed(right):
            return _entrywise(of(left), of(build.div(ONE, right)), first, second)
        case Op("where", (condition, then, otherwise)) if not is_mixed(condition):
            one = _masked(of(then), condition, first, second)
            other = _masked(of(otherwise), build.negate(condition), first, second)
            diagonal = build.where(rewrite.moved(condition, {second: first}), one.diagonal, other.diagonal)
            return Separated(diagonal, one.pairs + other.pairs)
        case Op("where", (condition, then, otherwise)) if _is_diagonal(condition, first, second):
            rest, extra = of(otherwise), rewrite.moved(_difference(then, otherwise), {second: first})
            return Separated(build.add(rest.diagonal, extra), rest.pairs)
        case Reduce() if total := unrolled(expr, first):
            return of(total)
        case Reduce("sum"):
            middle, body = rewrite.opened(expr, rewrite.fresh_index(expr.index.extent, [expr], "m"))
            right, left = split(body, first)
            if second not in left.free:
                factors = separate(left, first, middle), separate(right, middle, second)
                return _composed(*factors, first, middle, second)
    raise Unsupported("the step mixes the state's two axes in more than outer products")


def _is_diagonal(condition: Expr, first: Index, second: Index) -> bool:
    spellings = (build.apply("eq", first, second), build.apply("eq", second, first))
    return first.extent == second.extent and condition in spellings


def _difference(left: Expr, right: Expr) -> Expr:
    """Equal terms cancel: the simplifier writes I - P as a choice between 1 - P and -P."""
    weights: dict[Expr, float] = defaultdict(float)
    for sign, side in ((1, left), (-1, right)):
        for factor, term in map(build.constant_factor, rewrite.terms(side)):
            weights[term] += sign * factor
    return rewrite.total(build.scale(weight, term) for term, weight in weights.items() if weight)


def _masked(matrix: Separated, condition: Expr, first: Index, second: Index) -> Separated:
    """On both sides where it can be: what a mask hides may be NaN."""

    def side(expr: Expr, without: Index) -> Expr:
        return expr if without in condition.free else build.where(condition, expr, ZERO)

    return Separated(matrix.diagonal, tuple((side(left, second), side(right, first)) for left, right in matrix.pairs))


def _entrywise(one: Separated, other: Separated, first: Index, second: Index) -> Separated:
    def on_diagonal(matrix: Separated) -> Expr:
        return rewrite.total(build.mul(left, rewrite.moved(right, {second: first})) for left, right in matrix.pairs)

    diagonal: Expr = ZERO
    if one.diagonal is not ZERO:
        diagonal = build.mul(one.diagonal, build.add(other.diagonal, on_diagonal(other)))
    if other.diagonal is not ZERO:
        diagonal = build.add(diagonal, build.mul(on_diagonal(one), other.diagonal))
    pairs = tuple((build.mul(a, c), build.mul(b, d)) for a, b in one.pairs for c, d in other.pairs)
    return Separated(diagonal, pairs)


def _composed(one: Separated, other: Separated, first: Index, middle: Index, second: Index) -> Separated:
    """The matrix product."""
    pairs = [(build.mul(one.diagonal, rewrite.moved(c, {middle: first})), d) for c, d in other.pairs]
    for a, b in one.pairs:
        pairs += [(a, build.mul(rewrite.reduce("sum", middle, build.mul(b, c)), d)) for c, d in other.pairs]
        pairs += [(a, rewrite.moved(build.mul(b, other.diagonal), {middle: second}))]
    diagonal = build.mul(one.diagonal, rewrite.moved(other.diagonal, {middle: first}))
    return Separated(diagonal, tuple(pair for pair in pairs if ZERO not in pair))
