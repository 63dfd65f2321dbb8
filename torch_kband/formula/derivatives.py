"""The derivative of each pointwise operation, and the chain rule through pointwise expressions.

A cotangent keeps its mask apart until it is summed: what a mask hides may be infinite, and 0 times that is NaN.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache

from torch_kband.formula import build, rewrite
from torch_kband.formula.build import ONE, TRUE, ZERO, add, apply, div, mul, scale, sub, where
from torch_kband.formula.nodes import Const, Expr, Op


def _larger(g: Expr, a: Expr, b: Expr) -> Expr:
    """A tie gives each side half, as in torch."""
    return where(apply("eq", a, b), scale(0.5, g), where(apply("lt", a, b), ZERO, g))


def _power(g: Expr, y: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    lower = mul(g, exponent, apply("pow", base, sub(exponent, ONE)))
    is_flat = build.all_of([apply("eq", base, ZERO), apply("le", ZERO, exponent)])
    return where(apply("eq", exponent, ZERO), ZERO, lower), where(is_flat, ZERO, mul(g, y, apply("log", base)))


# From the result's cotangent g, the result y and the arguments: the cotangent of each argument.
_RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, scale(-1, g)),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: (div(g, b), scale(-1, mul(div(g, b), y))),
    "pow": _power,
    "maximum": lambda g, y, a, b: (_larger(g, a, b), _larger(g, b, a)),
    "minimum": lambda g, y, a, b: (_larger(g, b, a), _larger(g, a, b)),
    "abs": lambda g, y, x: (where(apply("eq", x, ZERO), ZERO, where(apply("lt", x, ZERO), scale(-1, g), g)),),
    "exp": lambda g, y, x: (mul(g, y),),
    "expm1": lambda g, y, x: (mul(g, build.exp(x)),),
    "log": lambda g, y, x: (div(g, x),),
    "log1p": lambda g, y, x: (div(g, add(ONE, x)),),
    "sqrt": lambda g, y, x: (scale(0.5, div(g, y)),),
    "rsqrt": lambda g, y, x: (scale(-0.5, mul(g, y, y, y)),),
    "tanh": lambda g, y, x: (mul(g, sub(ONE, mul(y, y))),),
    "sigmoid": lambda g, y, x: (mul(g, y, sub(ONE, y)),),
    "erf": lambda g, y, x: (scale(2 / math.sqrt(math.pi), mul(g, build.exp(scale(-1, mul(x, x))))),),
    "sin": lambda g, y, x: (mul(g, apply("cos", x)),),
    "cos": lambda g, y, x: (scale(-1, mul(g, apply("sin", x))),),
    "atan": lambda g, y, x: (div(g, add(ONE, mul(x, x))),),
    "sinh": lambda g, y, x: (mul(g, apply("cosh", x)),),
    "cosh": lambda g, y, x: (mul(g, apply("sinh", x)),),
}
_FLAT = frozenset({"floor", "ceil", "trunc", "round", "float", "stop"})


def partials(node: Op, cotangent: Expr) -> list[tuple[Expr, Expr, Expr]]:
    """Each argument that the cotangent reaches, the condition under which it does, and its cotangent there."""
    if node.kind != "float" or node.name in _FLAT:
        return []
    if node.name in ("where", "join"):
        condition, then, otherwise = node.args
        found = [(then, condition, cotangent), (otherwise, build.negate(condition), cotangent)]
    elif soft := _soft_slope(node):
        found = [(soft[0], TRUE, mul(cotangent, soft[1]))]
    else:
        found = [(arg, TRUE, part) for arg, part in zip(node.args, _RULES[node.name](cotangent, node, *node.args))]
    return [(arg, live, part) for arg, live, part in found if not isinstance(arg, Const) and part is not ZERO]


def _soft_slope(node: Op) -> tuple[Expr, Expr] | None:
    """x and the slope of softplus(x) or logsigmoid(x), whose parts would cost two kinks and a division."""
    match node.args:
        case Op("maximum" | "minimum" as side, (x, build.ZERO)), Op("log1p", (Op("exp", (exponent,)) as tail,)):
            size = apply("abs", x)
            if exponent is scale(-1, size) and node.name == ("add" if side == "maximum" else "sub"):
                steep = apply("sigmoid", size)
                left, right = (mul(tail, steep), steep) if side == "maximum" else (steep, mul(tail, steep))
                return x, where(apply("lt", x, ZERO), left, right)
    return None


def activity(is_source: Callable[[Expr], bool]) -> Callable[[Expr], bool]:
    """A test of whether a gradient can flow from an expression to a source in it."""

    @cache
    def is_active(expr: Expr) -> bool:
        if expr.kind != "float" or (isinstance(expr, Op) and expr.name in _FLAT):
            return False
        return is_source(expr) or any(map(is_active, expr.children))

    return is_active


def pulled(
    seeds: Iterable[tuple[Expr, Expr]],
    is_active: Callable[[Expr], bool],
    is_leaf: Callable[[Expr], bool] = lambda _: False,
) -> dict[Expr, Expr]:
    """From pairs of a value and its cotangent, the cotangents of the active loads, names, folds and leaves in them.

    A cotangent may vary with more indices than its leaf. The caller sums over those.
    """
    order: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in order and is_active(node):
            for child in node.args if isinstance(node, Op) and not is_leaf(node) else ():
                visit(child)
            order[node] = None

    arrived: dict[Expr, list[tuple[Expr, Expr]]] = {}
    for value, cotangent in seeds:
        visit(value)
        arrived.setdefault(value, []).append(unmasked(cotangent))
    leaves = {}
    for node in (node for node in reversed(order) if node in arrived):
        live, cotangent = _merged(arrived[node])
        if isinstance(node, Op) and not is_leaf(node):
            for arg, condition, part in partials(node, cotangent):
                arrived.setdefault(arg, []).append((build.all_of([live, condition]), part))
        else:
            leaves[node] = where(live, cotangent, ZERO)
    return leaves


def unmasked(expr: Expr) -> tuple[Expr, Expr]:
    """(condition, x) with expr = where(condition, x, 0)."""
    match expr:
        case Op("where", (condition, then, build.ZERO)):
            return condition, then
    return TRUE, expr


def _merged(parts: list[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
    """Their sum, with the conditions that they share left outside."""
    tests = [live.args if isinstance(live, Op) and live.name == "and" else (live,) for live, _ in parts]
    shared = [test for test in tests[0] if all(test in own for own in tests)]
    rests = (build.all_of(test for test in own if test not in shared) for own in tests)
    return build.all_of(shared), rewrite.total(where(rest, part, ZERO) for rest, (_, part) in zip(rests, parts))
