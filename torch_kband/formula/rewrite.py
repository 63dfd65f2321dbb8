"""Substitution, and the building and opening of reductions."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import count

from torch_kband.formula import build, integers
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Affine, Const, Expr, Fold, Index, Load, Op, Reduce, Scan

Visit = Callable[[Expr], Expr]
MAX_PARTS = 1024


def rebuilt(expr: Expr, visit: Callable[[Expr], Expr]) -> Expr:
    """The same node over visited children, simplified."""
    children = tuple(map(visit, expr.children))
    if children == expr.children:
        return expr
    match expr:
        case Affine(terms, offset):
            return integers.affine(zip(children, (coefficient for _, coefficient in terms)), offset)
        case Load(tensor, _, precision):
            return Load(tensor, children, precision)
        case Op(name):
            return build.apply(name, *children)
        case Reduce(op, index):
            return Reduce(op, index, children[0])
        case Scan(op, index, _, _, reverse):
            return Scan(op, index, children[0], children[1], reverse)
    return expr  # the indices of a Named only say what it varies with


def transform(expr: Expr, rule: Callable[[Expr, Callable[[Expr], Expr]], Expr | None]) -> Expr:
    """Rewrite from the top. `rule(node, visit)` gives a node's replacement, or None to go on to its children."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rule(node, visit) or rebuilt(node, visit)
        return done[node]

    return visit(expr)


def replace(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return transform(expr, lambda node, _: replacements.get(node))


def replace_outer(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`replace`, outside all reductions."""
    return transform(expr, lambda node, _: replacements.get(node) or (node if isinstance(node, Fold) else None))


def assuming(expr: Expr, condition: Expr) -> Expr:
    """The expression as it simplifies where the condition holds."""
    facts = condition.args if isinstance(condition, Op) and condition.name == "and" else (condition,)
    return replace(expr, {f: build.TRUE for f in facts} | {build.negate(f): build.FALSE for f in facts})


def substitute(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    def rule(node: Expr, _: object) -> Expr | None:
        if node.free.isdisjoint(values):
            return node
        return values[node] if isinstance(node, Index) else None

    return transform(expr, rule)


def fresh_index(extent: int, beside: Iterable[Expr], prefix: str = "r") -> Index:
    taken = {index.name for expr in beside for index in expr.free}
    return Index(next(name for number in count() if (name := f"{prefix}{number}") not in taken), extent)


def opened(fold: Fold, index: Index | None = None) -> tuple[Index, Expr]:
    """The body over a named index. Look inside a reduction only through this."""
    index = index or fresh_index(fold.index.extent, [fold])
    return index, substitute(fold.body, {fold.index: index})


def _closed(index: Index, body: Expr) -> tuple[Index, Expr]:
    inner = (int(node.index.name[1:]) for node in body.walk() if isinstance(node, Fold))
    own = Index(f"_{max(inner, default=0) + 1}", index.extent)
    return own, substitute(body, {index: own})


def _limited(parts: list[Expr]) -> list[Expr]:
    """A value that is squared or doubled again and again has exponentially many."""
    if len(parts) > MAX_PARTS:
        raise Unsupported(f"a product or sum has more than {MAX_PARTS:,} parts")
    return parts


def factors(expr: Expr, descend: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Expressions whose product is `expr`. One that `descend` refuses stays whole."""
    match expr:
        case Op("mul", (left, right)) if descend(expr):
            return _limited(factors(left, descend) + factors(right, descend))
        case Op("div", (left, right)) if descend(expr) and left is not build.ONE:
            return [*factors(left, descend), build.div(build.ONE, right)]
    return [expr]


def factors_along(expr: Expr, index: Index) -> list[Expr]:
    """`factors` of what varies with the index. p[i] / p[index] stays whole, since 1 / p[index] alone may overflow."""

    def descend(part: Expr) -> bool:
        match part:
            case Op("div", (left, right)) if index in right.free and index not in left.free:
                return False
        return index in part.free

    return factors(expr, descend)


def product(parts: Iterable[Expr]) -> Expr:
    """The inverse of `factors`: reciprocals become divisions again, since 1 / x alone may overflow."""
    result: Expr = build.ONE
    divisors = []
    for part in parts:
        match part:
            case Op("div", (Const(1.0), divisor)):
                divisors.append(divisor)
            case _:
                result = build.mul(result, part)
    for divisor in divisors:
        result = build.div(result, divisor)
    return result


def terms(expr: Expr) -> list[Expr]:
    """Expressions whose sum is `expr`."""
    match expr:
        case Op("add", (left, right)):
            return _limited(terms(left) + terms(right))
        case Op("sub", (left, right)):
            return _limited(terms(left) + [build.scale(-1, term) for term in terms(right)])
        case Op("mul", (Const(factor), Op("add" | "sub") as inner)):
            return [build.scale(factor, term) for term in terms(inner)]
    return [expr]


def total(parts: Iterable[Expr]) -> Expr:
    result: Expr = build.ZERO
    for part in parts:
        factor, rest = build.constant_factor(part)
        result = build.sub(result, build.scale(-factor, rest)) if factor < 0 else build.add(result, part)
    return result


def positive_scale(expr: Expr) -> tuple[float, Expr]:
    """(c, x) with expr = c * x and c > 0, looking through a mask."""
    match expr:
        case Op("mul", (Const(factor), rest)) if 0 < factor < math.inf:
            inner, rest = positive_scale(rest)
            return factor * inner, rest
        case Op("where", (condition, then, Const(fill))):
            factor, rest = positive_scale(then)
            if math.isinf(fill) or abs(fill / factor) <= build.FLOAT32_MAX:
                return factor, build.where(condition, rest, Const(fill / factor))
    return 1.0, expr


def seam(index: Index, body: Expr) -> int | None:
    """Where two tensors were concatenated along the index."""
    for node in body.walk():
        match node:
            case Op("join", (Op("nonnegative", (test,)), _, _)):
                coefficients, offset = integers.linear_parts(test)
                if coefficients in ({index: 1}, {index: -1}):
                    return -offset if coefficients[index] == 1 else offset + 1
    return None


def reduce(op: str, index: Index, body: Expr) -> Expr:
    """The sum or max over the index. It splits at concatenations, and what does not vary moves out of it."""
    if index.extent == 1:
        return substitute(body, {index: Const(0)})
    if index not in body.free:
        return build.scale(index.extent, body) if op == "sum" else body
    if (cut := seam(index, body)) is not None:
        first, second = Index(index.name, cut), Index(index.name, index.extent - cut)
        before = reduce(op, first, substitute(body, {index: first}))
        after = reduce(op, second, substitute(body, {index: integers.shifted(second, cut)}))
        return build.apply("add" if op == "sum" else "maximum", before, after)
    if op == "max":
        factor, body = positive_scale(body)
        return build.scale(factor, Reduce(op, *_closed(index, body)))
    parts = factors_along(body, index)
    varying = product(part for part in parts if index in part.free)
    return product([Reduce(op, *_closed(index, varying)), *(part for part in parts if index not in part.free)])


def scan(op: str, index: Index, body: Expr, position: Expr, reverse: bool = False) -> Expr:
    if index.extent == 1:
        return substitute(body, {index: Const(0)})
    coefficients = integers.linear_parts(position)[0].values()
    if coefficients and all(coefficient < 0 for coefficient in coefficients):  # flip, scan, flip
        body = substitute(body, {index: integers.mirrored(index, index.extent)})
        position, reverse = integers.mirrored(position, index.extent), not reverse
    return Scan(op, *_closed(index, body), position, reverse)


def refolded(fold: Fold, visit: Callable[[Expr], Expr]) -> Expr:
    """`rebuilt` for rules that have to see named indices only."""
    index, body = opened(fold)
    if isinstance(fold, Scan):
        return scan(fold.op, index, visit(body), visit(fold.position), fold.reverse)
    return reduce(fold.op, index, visit(body))


def transform_opened(expr: Expr, rule: Callable[[Expr, Visit], Expr | None]) -> Expr:
    """`transform` for rules that put reductions inside others, whose own indices must then be named anew."""

    def opening(node: Expr, visit: Visit) -> Expr | None:
        return rule(node, visit) or (refolded(node, visit) if isinstance(node, Fold) else None)

    return transform(expr, opening)


def moved(expr: Expr, values: Mapping[Index, Expr]) -> Expr:
    """`substitute`, after which reductions are built again: what no longer varies moves out of them."""

    def rule(node: Expr, visit: Visit) -> Expr | None:
        if node.free.isdisjoint(values):
            return node
        if not isinstance(node, Fold):
            return values[node] if isinstance(node, Index) else None
        index, body = opened(node, fresh_index(node.index.extent, [node, *values, *values.values()]))
        if isinstance(node, Scan):
            return scan(node.op, index, visit(body), visit(node.position), node.reverse)
        return reduce(node.op, index, visit(body))

    return transform(expr, rule)
