"""A decay between a position and itself is 1 whatever the gates are, so it gives them no gradient.

Left to the chain rule it gives two that cancel. Under strong decay their rounding is far larger than all the rest.
"""

from collections.abc import Collection

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Fold, Index, Op


def flat_on_diagonal(weight: Expr, row: Index, column: Index) -> Expr:
    """The same weight, in which f(row) - f(column) and f(row) / f(column) have no gradient where the two meet."""
    meet = build.apply("eq", row, column)

    def at_column(expr: Expr) -> Expr | None:
        """Only of what varies with the row alone."""
        is_end = row in expr.free and column not in expr.free and not expr.names()
        return rewrite.substitute(expr, {row: column}) if is_end else None

    def flat(expr: Expr) -> Expr:
        return build.where(meet, build.apply("stop", expr), expr)

    def in_sum(expr: Expr, ends: Collection[Expr], visit: rewrite.Visit) -> Expr:
        if rewrite.terms(expr) != [expr]:
            return rewrite.rebuilt(expr, lambda part: in_sum(part, ends, visit))
        return flat(expr) if build.constant_factor(expr)[1] in ends else visit(expr)

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        if isinstance(node, Fold) or node.kind != "float" or not {row, column} <= node.free:
            return node
        match node:
            case Op("div", (a, b)) if at_column(a) is b or at_column(b) is a:
                return flat(node)
            case Op("add" | "sub"):
                slopes: dict[Expr, float] = {}
                for factor, rest in map(build.constant_factor, rewrite.terms(node)):
                    slopes[rest] = slopes.get(rest, 0.0) + factor
                pairs = ((end, other) for end in slopes if (other := at_column(end)) in slopes and other)
                return in_sum(node, {x for a, b in pairs if slopes[a] == -slopes[b] for x in (a, b)}, visit)
        return None

    return rewrite.transform(weight, rule)
