"""A pairwise shape, rewritten into the form whose gradients are simplest to take."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Load, Named, Op, Output, Reduce
from torch_kband.formula.quadratics import with_squares
from torch_kband.lower.pairwise import Pairwise, Running

MAX_UNROLLED = 8
_LEAST_FACTOR = 1e-30  # whose reciprocal, times a cotangent, still fits in float32


def prepared(shape: Pairwise) -> Pairwise:
    """Groups have an index of their own, every result belongs to one row, and all running values are sums."""
    while grouped := _grouped_index(shape):
        shape = _split(shape, *grouped)
    shape = _without_products(_by_row(shape))
    shape = replace(shape, outputs=tuple(Output(x.target, _without_idle_shifts(x.value)) for x in shape.outputs))
    columns = {sweep.column for sweep in shape.sweeps}
    shape = _changed(shape, lambda expr: with_squares(_unrolled(expr, shape.row, columns)))
    if any(sweep.value and sweep.value.names() for sweep in shape.sweeps):
        raise Unsupported("the values that are summed depend on other sums over the columns")
    return shape


def _changed(shape: Pairwise, change: Callable[[Expr], Expr]) -> Pairwise:
    """The stages stay as they are. `change` must turn a name into a name, and a load into a load."""

    def name(old: Named) -> Named:
        new = change(old)
        assert isinstance(new, Named)
        return new

    def output(old: Output) -> Output:
        target = change(old.target)
        assert isinstance(target, Load)
        return Output(target, change(old.value))

    sweeps = (
        replace(
            x,
            result=name(x.result),
            weight=change(x.weight),
            value=x.value and change(x.value),
            peak=x.peak and name(x.peak),
        )
        for x in shape.sweeps
    )
    running = tuple(replace(x, result=name(x.result), term=change(x.term)) for x in shape.running)
    return replace(shape, sweeps=tuple(sweeps), running=running, outputs=tuple(map(output, shape.outputs)))


def _grouped_index(shape: Pairwise) -> tuple[Index, int] | None:
    """A batch index of which several values read the same columns."""
    for sweep in shape.sweeps:
        loads = build.mul(sweep.weight, sweep.value or build.ONE).loads()
        for node in (node for load in loads if sweep.column in load.free for node in load.walk()):
            match node:
                case Op("floordiv" | "mod", (Index() as index, Const(size))) if index in shape.batch:
                    if index.extent % size == 0:
                        return index, size
    return None


def _split(shape: Pairwise, index: Index, size: int) -> Pairwise:
    parts = Index(f"{index.name}0", index.extent // size), Index(f"{index.name}1", size)
    batch = tuple(new for old in shape.batch for new in (parts if old is index else (old,)))
    values = {index: integers.affine(zip(parts, (size, 1)))}
    return replace(_changed(shape, lambda expr: rewrite.substitute(expr, values)), batch=batch)


def _by_row(shape: Pairwise) -> Pairwise:
    """A result that rows share counts as each row's own, so its cotangent needs no sum over programs."""
    outer, names = (*shape.batch, shape.row), dict[Expr, Expr]()
    for sweep in shape.sweeps:
        channel = [shape.channel] if sweep.value and shape.channel else []
        names[sweep.result] = Named(sweep.result.name, (*outer, *channel))
    names |= {each.result: Named(each.result.name, (*outer, each.column)) for each in shape.running}
    return _changed(shape, lambda expr: rewrite.replace(expr, names))


def _without_idle_shifts(value: Expr) -> Expr:
    """The maximum in a softmax that is written out cancels. Its gradient, which is 0, would cost one more product."""
    by_shift: dict[Expr, dict[Expr, Expr]] = {}
    for node in value.walk():
        match node:
            case Op("exp", (Op("sub", (score, shift)),)) if shift.names():
                by_shift.setdefault(shift, {})[node] = build.exp(build.sub(score, build.apply("stop", shift)))
    for fixed in by_shift.values():
        if _cancel(fixed, value):
            value = rewrite.replace(value, fixed)
    return value


def _cancel(parts: Collection[Expr], value: Expr) -> bool:
    """Whether the value stays the same when all these parts are multiplied by one number."""

    @cache
    def degree(node: Expr) -> float:
        """The power of that number by which the node changes, or NaN."""
        match node:
            case Op("mul" | "div" as name, (left, right)):
                return degree(left) + degree(right) * (1 if name == "mul" else -1)
            case Op("add" | "sub" | "where", (*_, left, right)):
                return degree(left) if right is build.ZERO or degree(left) == degree(right) else math.nan
        return math.nan if any(map(degree, node.children)) else float(node in parts)

    return degree(value) == 0


def _without_products(shape: Pairwise) -> Pairwise:
    products: dict[Expr, Expr] = {each.result: build.exp(each.result) for each in shape.running if each.op == "prod"}

    def as_sum(running: Running) -> Running:
        term = rewrite.replace(running.term, products)
        return replace(running, op="sum", term=_logarithm(term) if running.op == "prod" else term)

    sweeps = tuple(replace(sweep, weight=rewrite.replace(sweep.weight, products)) for sweep in shape.sweeps)
    return replace(shape, sweeps=sweeps, running=tuple(map(as_sum, shape.running)))


def _logarithm(factor: Expr) -> Expr:
    """In a form whose slope is right where the factor rounds to 0."""
    match factor:
        case Const(value) if value > 0:
            return build.apply("log", factor)
        case Op("mul", (left, right)):
            return build.add(_logarithm(left), _logarithm(right))
        case Op("exp", (exponent,)):
            return exponent
    match core := _under_constants(factor):
        case Op("where" | "join" as name, (condition, *branches)):
            return build.apply(name, condition, *(_logarithm(rewrite.replace(factor, {core: x})) for x in branches))
        case Op("sigmoid", (logit,)):
            # The factor is a mixture of its two ends, in which nothing cancels.
            ends = (rewrite.replace(factor, {core: end}) for end in (build.ZERO, build.ONE))
            sides = zip((build.constant_factor(end)[0] for end in ends), (build.scale(-1, logit), logit))
            match [(end, side) for end, side in sides if end]:
                case [(end, side)] if end > 0:
                    tail = build.apply("log1p", build.exp(build.scale(-1, build.apply("abs", side))))
                    return build.add(build.sub(build.apply("minimum", side, build.ZERO), tail), Const(math.log(end)))
                case both if both and all(end > _LEAST_FACTOR for end, _ in both):
                    return build.apply("log", rewrite.total(build.scale(x, build.apply("sigmoid", y)) for x, y in both))
    raise Unsupported("a gradient through a running product along a row, of factors that may be 0 or negative")


def _under_constants(expr: Expr) -> Expr:
    """x, for a * x + b."""
    match expr:
        case Op("add" | "sub" | "mul", (Const(), inner) | (inner, Const())):
            return _under_constants(inner)
    return expr


def _unrolled(expr: Expr, row: Index, columns: set[Index]) -> Expr:
    """A short sum of dot products, as a mixture of heads is, becomes its terms."""

    def is_pairwise(node: Expr) -> bool:
        return isinstance(node, Reduce) and row in node.free and not columns.isdisjoint(node.free)

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        if not isinstance(node, Reduce):
            return None
        if node.op != "sum" or node.index.extent > MAX_UNROLLED or not any(map(is_pairwise, node.body.walk())):
            return node
        index, body = rewrite.opened(node)
        return rewrite.total(visit(rewrite.substitute(body, {index: Const(n)})) for n in range(index.extent))

    return rewrite.transform(expr, rule)
