"""Rewrites that bring running sums into the forms that the lowerings know."""

from collections.abc import Callable

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Expr, Fold, Index, Op, Reduce, Scan


def as_masked_sums(expr: Expr) -> Expr:
    """sum_d q[i,d] * prefix_j(x[j,d])[i] becomes the sum over j <= i of sum_d q[i,d] * x[j,d]."""

    def rule(node: Expr, _: Callable[[Expr], Expr]) -> Expr | None:
        if not isinstance(node, Reduce) or node.op != "sum":
            return node if isinstance(node, Fold) else None
        feature, body = rewrite.opened(node)
        parts = rewrite.factors(body)
        for number, part in enumerate(parts):
            if isinstance(part, Scan) and part.op == "sum" and feature not in part.position.free:
                column, term = rewrite.opened(part, rewrite.fresh_index(part.index.extent, [body]))
                dot = rewrite.reduce("sum", feature, rewrite.product([*parts[:number], *parts[number + 1 :], term]))
                reached = integers.at_least(*((column, part.position) if part.reverse else (part.position, column)))
                return rewrite.reduce("sum", column, build.where(reached, dot, build.ZERO))
        return node

    return rewrite.transform(expr, rule)


def as_running_sum(fold: Reduce, column: Index) -> Expr:
    """A sum over the positions before the column, or after it, as a product with a triangle of ones gives."""
    index, body = rewrite.opened(fold)
    match body:
        case Op("where", (condition, term, build.ZERO)) if fold.op == "sum" and column not in term.free:
            tests = condition.args if isinstance(condition, Op) and condition.name == "and" else (condition,)
            match [test for test in tests if column in test.free]:
                case [Op("nonnegative", (value,)) as test] if found := integers.distance(value, index, column):
                    slope, offset = found
                    position = integers.shifted(column, -slope * offset)
                    term = build.where(build.all_of(other for other in tests if other is not test), term, build.ZERO)
                    if offset <= 0 and index.extent == column.extent:
                        reached = build.all_of(integers.within(position, index.extent))
                        return build.where(reached, rewrite.scan("sum", index, term, position, slope > 0), build.ZERO)
    return fold


def along_columns(scan: Scan, row: Index, column: Index) -> Expr:
    """A sum down a column of x[t] for column < t <= row is also a sum along the row, from its far end."""
    index, body = rewrite.opened(scan)
    match body:
        case Op("where", (Op("nonnegative", (test,)), term, build.ZERO)) if column not in term.free:
            coefficients, offset = integers.linear_parts(test)
            if (scan.op, scan.position, scan.reverse) == ("sum", row, False) and coefficients == {index: 1, column: -1}:
                term = build.where(integers.at_least(row, index), term, build.ZERO)
                return rewrite.scan("sum", index, term, integers.shifted(column, -offset), reverse=True)
    return scan


def term_at_column(scan: Scan, column: Index) -> Expr | None:
    """x such that the scan is the running sum or product of x along the column index, own column included."""
    coefficients, shift = integers.linear_parts(scan.position)
    index, body = rewrite.opened(scan)
    covered = shift >= 0 and column.extent + shift >= index.extent if scan.reverse else shift <= 0
    if coefficients != {column: 1} or column in body.free or not covered:
        return None
    inside = build.all_of(integers.within(scan.position, index.extent))
    neutral = build.ZERO if scan.op == "sum" else build.ONE
    return build.where(inside, rewrite.substitute(body, {index: scan.position}), neutral)
