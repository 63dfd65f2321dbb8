"""Exact algebra on products: exchanging two sums, and merging products that share an operand.

One exchange reorders a chain of products, or pushes a sum through a product. Scales move out as sums are built.
"""

from collections.abc import Iterator
from itertools import combinations, islice, product

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Fold, Formula, Index, Load, Op, Output, Reduce
from torch_kband.formula.products import entries, outer_folds, parts_of, product_of

_MOST_TERMS = 16
_MOST_NODES = 600  # of all the orders that are tried for one output, which bounds the time
_WORTH = 0.998  # of the cost before a move
_MOVED_ENTRY = 128  # what it costs to read or write one, in multiplications


def reordered(formula: Formula) -> Formula:
    """With the moves made that lower its cost, the best one first."""
    return tuple(Output(output.target, _cheapest(output.value)) for output in formula)


def cost(*exprs: Expr) -> int:
    """In multiplications on tensor cores."""
    seen: set[Fold] = set()

    def of(fold: Fold) -> int:
        if fold in seen:
            return 0
        seen.add(fold)
        index, body = rewrite.opened(fold)
        moved = entries(fold.free) + sum(
            entries(load.free) for load in body.walk(False) if isinstance(load, Load | Fold)
        )
        return entries(body.free | {index}) + moved * _MOVED_ENTRY + sum(map(of, outer_folds(body)))

    return sum(map(of, outer_folds(*exprs)))


def monomials(expr: Expr, index: Index) -> list[list[Expr]]:
    """The factors of each term. Only those sums are multiplied out that hold a reduction along with the index."""
    choices = []
    for part in rewrite.factors_along(expr, index):
        opens = _is_addition(part) and any(index in fold.free for fold in outer_folds(part))
        choices.append([x for term in rewrite.terms(part) for x in monomials(term, index)] if opens else [[part]])
    if len(found := list(product(*choices))) > _MOST_TERMS:
        return [[expr]]
    return [[factor for group in groups for factor in group] for groups in found]


def merged(expr: Expr) -> Expr:
    """x @ a + c * (x @ b) as x @ (a + c * b), wherever that gives no larger operand."""

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        if not _is_addition(node) or len(terms := rewrite.terms(node)) > _MOST_TERMS:
            return None
        for first, second in combinations(range(len(terms)), 2):
            if joined := _joined(terms[first], terms[second]):
                terms[first] = joined
                del terms[second]
                return visit(rewrite.total(terms))
        return None

    return rewrite.transform_opened(expr, rule)


def _cheapest(expr: Expr) -> Expr:
    tries = _MOST_NODES // len([*expr.walk()])
    while tries > 0:
        exchanged = [*islice(_exchanges(expr), tries - 1)]
        moves, tries = [merged(expr), *(x for y in exchanged for x in (y, merged(y)))], tries - 1 - len(exchanged)
        if cost(best := min(moves, key=cost)) >= _WORTH * cost(expr):
            break
        expr = best
    return expr


def _is_addition(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in ("add", "sub") and expr.kind == "float"


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, Reduce) and expr.op == "sum"


def _exchanges(expr: Expr) -> Iterator[Expr]:
    """The expression with one sum moved inside the sums that it holds, for each way to do that."""
    for fold in outer_folds(expr):
        if isinstance(fold, Reduce):
            index, body = rewrite.opened(fold)
            options = [rewrite.reduce(fold.op, index, inner) for inner in _exchanges(body)]
            if _is_sum(fold):
                terms = monomials(body, index)
                counts = [len(_inner_sums(factors, index)) for factors in terms]
                options += [rewrite.total(_exchanged(x, index, n) for x in terms) for n in range(max(counts))]
            yield from (rewrite.replace_outer(expr, {fold: option}) for option in options)


def _inner_sums(factors: list[Expr], index: Index) -> list[Fold]:
    return [x for x in factors if isinstance(x, Fold) and _is_sum(x) and index in x.free]


def _exchanged(factors: list[Expr], index: Index, choice: int) -> Expr:
    if not (sums := _inner_sums(factors, index)):
        return rewrite.reduce("sum", index, rewrite.product(factors))
    chosen, others = sums[choice % len(sums)], list(factors)
    others.remove(chosen)
    inner, body = rewrite.opened(chosen, rewrite.fresh_index(chosen.index.extent, [index, *factors]))
    return rewrite.reduce("sum", inner, rewrite.reduce("sum", index, rewrite.product([body, *others])))


def _joined(*terms: Expr) -> Expr | None:
    groups = [rewrite.factors(term) for term in terms]
    sums = [[x for x in group if isinstance(x, Fold) and product_of(x)] for group in groups]
    if any(len(own) != 1 for own in sums) or sums[0][0].index.extent != sums[1][0].index.extent:
        return None
    index = rewrite.fresh_index(sums[0][0].index.extent, terms)
    opened = [rewrite.opened(fold, index)[1] for (fold,) in sums]
    bodies = [parts_of(body) for body in opened]
    # A mask on an operand's own entries may hide NaN, so it cannot move to the other operand.
    masks = (x for body in opened for x in body.walk(into_folds=False) if isinstance(x, Op) and x.name == "where")
    masked = {load for mask in masks for load in mask.loads() if mask.free <= load.free}
    for shared in (x for x in bodies[0] if isinstance(x, Load) and x in {*bodies[1]} - masked and x.free - {index}):
        rests = []
        for group, (fold,), body in zip(groups, sums, bodies):
            at = body.index(shared)
            rests.append(rewrite.product([*body[:at], *body[at + 1 :], *(x for x in group if x is not fold)]))
        operand = build.add(*rests)
        if not shared.free <= operand.free and operand.free in (rest.free for rest in rests):
            return rewrite.reduce("sum", index, build.mul(shared, operand))
    return None
