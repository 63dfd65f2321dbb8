"""Completing the square: a quadratic takes three operations and its slope a fourth, but u * u + k takes two in all."""

import math
from functools import cache
from itertools import zip_longest

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Const, Expr, Op


def with_squares(expr: Expr) -> Expr:
    """Only where k is positive, so that nothing cancels."""

    @cache
    def polynomial(node: Expr) -> tuple[Expr | None, list[float]]:
        """x, and the coefficients of its powers from 0 up to at most 2."""
        match node:
            case Const(value):
                return None, [value]
            case Op("add" | "sub" | "mul" as name, (left, right)) if node.kind == "float":
                (x, first), (y, second) = polynomial(left), polynomial(right)
                if (x is y or not (x and y)) and len(both := _combined(name, first, second)) <= 3:
                    return x or y, both
        return node, [0.0, 1.0]

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        match polynomial(node):
            case x, [c, b, a] if x and a > 0 and all(map(build.fits_float32, (a, b, c))) and b * b < 4 * a * c:
                root = build.add(build.scale(math.sqrt(a), visit(x)), Const(b / (2 * math.sqrt(a))))
                return build.add(build.mul(root, root), Const(c - b * b / (4 * a)))
        return None

    return rewrite.transform(expr, rule)


def _combined(name: str, first: list[float], second: list[float]) -> list[float]:
    if name != "mul":
        return [x + y if name == "add" else x - y for x, y in zip_longest(first, second, fillvalue=0.0)]
    product = [0.0] * (len(first) + len(second) - 1)
    for m, x in enumerate(first):
        for n, y in enumerate(second):
            product[m + n] += x * y
    return product
