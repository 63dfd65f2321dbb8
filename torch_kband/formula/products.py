"""Sums read as matrix products: which factors belong to the left operand, and which to the right."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from math import prod

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Fold, Index, Op, Reduce


@dataclass(frozen=True)
class Product:
    """The sum over `index` of left * right. In a product with a vector, `left` has no index of its own."""

    index: Index
    left: Expr
    right: Expr

    @property
    def rows(self) -> frozenset[Index]:
        return self.left.free - self.right.free - {self.index}

    @property
    def columns(self) -> frozenset[Index]:
        return self.right.free - self.left.free - {self.index}


def entries(indices: Iterable[Index]) -> int:
    return prod(index.extent for index in indices)


def by_name(indices: Iterable[Index]) -> list[Index]:
    return sorted(indices, key=lambda index: index.name)


def outer_folds(*exprs: Expr) -> list[Fold]:
    nodes = (node for expr in exprs for node in expr.walk(into_folds=False))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Fold)))


def parts_of(body: Expr) -> list[Expr]:
    """Its factors. A mask is one of them, as 1 or 0."""
    parts: list[Expr] = []
    for part in rewrite.factors(body):
        match part:
            case Op("where", (condition, then, build.ZERO)) if then is not build.ONE:
                tests = condition.args if isinstance(condition, Op) and condition.name == "and" else (condition,)
                parts += [*parts_of(then), *(build.cast(test, "float") for test in tests)]
            case _:
                parts.append(part)
    return parts


@lru_cache(1024)
def product_of(node: Expr) -> Product | None:
    """With the most rows and columns that it can be given."""
    if not (isinstance(node, Reduce) and node.op == "sum"):
        return None
    index, indices = rewrite.opened(node)[0], by_name(node.free)
    pairs = sorted(combinations(indices, 2), key=lambda pair: -entries(pair))
    vectors = [(None, column) for column in sorted(indices, key=lambda column: -column.extent)]
    return next((found for pair in (*pairs, *vectors) if (found := sides_of(node, index, *pair))), None)


def sides_of(fold: Fold, index: Index, row: Index | None, column: Index) -> Product | None:
    """Where it can, a mask stays with what it hides, which may be NaN."""
    if not isinstance(fold, Reduce) or fold.op != "sum":
        return None
    body = rewrite.opened(fold, index)[1]
    return _dealt(rewrite.factors(body), index, row, column) or _dealt(parts_of(body), index, row, column)


def _dealt(parts: list[Expr], index: Index, row: Index | None, column: Index) -> Product | None:
    """A factor of neither side, such as a gain for each term, goes where it costs the fewest multiplications."""
    left = [part for part in parts if (row in part.free if row else column not in part.free)]
    sides = [left, [part for part in parts if column in part.free]]
    if not all(sides) or set(left) & set(sides[1]):
        return None
    spans = [frozenset[Index]().union(*(part.free for part in side)) for side in sides]
    for part in [part for part in parts if part not in left and column not in part.free]:
        sides[min((0, 1), key=lambda n: (index in spans[n], not part.free <= spans[n], entries(spans[n])))].append(part)
    found = Product(index, *map(rewrite.product, sides))
    return found if index in found.left.free & found.right.free else None


def has_product(expr: Expr) -> bool:
    return any(product_of(fold) or has_product(rewrite.opened(fold)[1]) for fold in outer_folds(expr))
