"""Rules for products, reductions and running sums."""

from collections.abc import Callable, Sequence
from math import inf, prod

from torch_kband.formula import build, rewrite
from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index
from torch_kband.lift.call import Call, rule
from torch_kband.region.graph import RMS_EPSILON

_NO_REDUCTION, _MEAN = 0, 1  # as ATen numbers the reductions of a loss


def _contract(call: Call, left: str, right: str) -> Expr:
    if call.kind != "float":
        raise Unsupported("a product of integer matrices")
    inner = rewrite.fresh_index(call.shape(left)[-1], call.indices)
    if len(call.shape(right)) == 1:
        first, second = call.read((*call.indices, inner), left), call.read([inner], right)
    else:
        *batch, row, column = call.indices
        first, second = call.read((*batch, row, inner), left), call.read((*batch, inner, column), right)
    return rewrite.reduce("sum", inner, build.mul(first, second))


@rule("mm", "bmm", "mv", "dot")
def product(call: Call) -> Expr:
    return _contract(call, "self", call.step.arguments[1][0])


@rule("addmm", "baddbmm")
def product_with_bias(call: Call) -> Expr:
    result = build.scale(call.get("alpha", 1), _contract(call, call.step.arguments[1][0], call.step.arguments[2][0]))
    beta = call.get("beta", 1)
    return build.add(build.scale(beta, call.operand()), result) if beta else result


def _dims(call: Call) -> list[int]:
    given, rank = call.get("dim", ()), len(call.shape())
    listed = given if isinstance(given, tuple) else (given,)
    if call.step.name in ("any", "all") and call.get("dim") == ():  # for the others, no dimensions means all
        return []
    return sorted(dim % rank for dim in listed) if listed and rank else list(range(rank))


def _as_float(call: Call, element: Expr, count: int) -> Expr:
    """A term of a reduction. Integers take part only while float32 holds any sum of `count` of them exactly."""
    element = build.cast(element, call.kind)
    if call.kind == "int" and max(map(abs, bounds(element))) * count > 2**24:
        raise Unsupported("a reduction of integers that may be large")
    return build.cast(element, "float")


def _over(call: Call, op: str, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
    """Reduce `term` of the elements of `self` along the call's dimensions."""
    dims, shape = _dims(call), call.shape()
    indices, inner = list(call.indices), list[Index]()
    for dim in dims:
        inner.append(rewrite.fresh_index(shape[dim], [*call.indices, *inner]))
        indices[dim : dim + (len(call.indices) == len(shape))] = [inner[-1]]
    value = term(_as_float(call, call.read(indices), _count(call)))
    for index in reversed(inner):
        value = rewrite.reduce(op, index, value)
    return value


def _count(call: Call) -> int:
    return prod(call.shape()[dim] for dim in _dims(call))


@rule("sum", "mean")
def sum_(call: Call) -> Expr:
    total = build.cast(_over(call, "sum"), call.kind)
    return build.scale(1 / _count(call), total) if call.step.name == "mean" else total


@rule("amax", "amin", "max", "min", "any", "all")
def extreme(call: Call) -> Expr:
    if call.part:
        raise Unsupported("the position of a maximum or minimum")
    sign = 1 if call.step.name in ("amax", "max", "any") else -1
    truth = call.step.name in ("any", "all")

    def signed(x: Expr) -> Expr:
        return build.scale(sign, build.cast(build.cast(x, "bool"), "float") if truth else x)

    return build.cast(build.scale(sign, _over(call, "max", signed)), call.kind)


@rule("logsumexp")
def logsumexp(call: Call) -> Expr:
    peak = call.fixed(_over(call, "max"))
    shift = build.where(build.apply("eq", build.apply("abs", peak), Const(inf)), build.ZERO, peak)
    return build.add(build.apply("log", _over(call, "sum", lambda x: build.exp(build.sub(x, shift)))), shift)


@rule("linalg_vector_norm")
def norm(call: Call) -> Expr:
    order = float(call["ord"])
    if order == inf:
        return _over(call, "max", lambda x: build.apply("abs", x))
    if order <= 0:
        raise Unsupported(f"a norm of order {order}")
    return _root(call, _over(call, "sum", lambda x: _magnitude(x, order)), order)


def _magnitude(x: Expr, order: float) -> Expr:
    return build.apply("pow", x if order == 2 else build.apply("abs", x), Const(order))


def _root(call: Call, x: Expr, order: float) -> Expr:
    """torch gives a norm of 0 the gradient 0."""
    root = build.apply("pow", x, Const(1 / order))
    return build.where(build.apply("eq", x, build.ZERO), build.ZERO, root) if call.is_differentiable else root


@rule("var", "std", "var_mean", "std_mean")
def spread(call: Call) -> Expr:
    if call.step.overload != "correction" or _count(call) <= call.get("correction", 1):
        raise Unsupported(f"this form of aten.{call.step.name}")
    mean = build.scale(1 / _count(call), _over(call, "sum"))
    if call.part:
        return mean
    squares = _over(call, "sum", lambda x: _magnitude(build.sub(x, mean), 2.0))
    variance = build.scale(1 / (_count(call) - call.get("correction", 1)), squares)
    return variance if call.step.name.startswith("var") else _root(call, variance, 2.0)


@rule("native_layer_norm", "_fused_rms_norm")
def layer_norm(call: Call) -> Expr:
    if call.part:
        raise Unsupported(f"the saved statistics of aten.{call.step.name}")
    sizes, inner = call["normalized_shape"], list[Index]()
    for size in sizes:
        inner.append(rewrite.fresh_index(size, [*call.indices, *inner]))

    def mean(value: Expr) -> Expr:
        for index in reversed(inner):
            value = rewrite.reduce("sum", index, value)
        return build.scale(1 / prod(sizes), value)

    element = call.read((*call.indices[: -len(sizes)], *inner), "input")
    centre = mean(element) if call.step.name == "native_layer_norm" else build.ZERO
    variance = mean(_magnitude(build.sub(element, centre), 2.0))
    inverse = build.apply("rsqrt", build.add(variance, call.operand("eps", RMS_EPSILON)))
    scaled = build.mul(build.sub(call.operand("input"), centre), inverse, call.operand("weight", 1.0))
    return build.add(scaled, call.operand("bias", 0.0))


@rule("_cdist_forward", "_euclidean_dist")
def distance(call: Call) -> Expr:
    order = float(call.get("p", 2))
    if not 0 < order < inf:
        raise Unsupported(f"a distance of order {order}")
    *batch, row, column = call.indices
    inner = rewrite.fresh_index(call.shape("x1")[-1], call.indices)
    left, right = call.read((*batch, row, inner), "x1"), call.read((*batch, column, inner), "x2")
    if call.step.name == "_cdist_forward":
        return _root(call, rewrite.reduce("sum", inner, _magnitude(build.sub(left, right), order)), order)
    pairs: Sequence[tuple[Expr, Expr]] = ((left, left), (right, right), (build.scale(-2, left), right))
    squared = rewrite.total(rewrite.reduce("sum", inner, build.mul(*pair)) for pair in pairs)
    return _root(call, build.apply("maximum", squared, build.ZERO), order)


def _along(call: Call) -> tuple[Index, Expr]:
    """`self` along the call's dimension, over a new index."""
    if not call.indices:
        raise Unsupported(f"aten.{call.step.name} of a scalar")
    inner = rewrite.fresh_index(call.shape()[call.dim()], call.indices)
    return inner, call.read_along(call.dim(), inner)


@rule("_safe_softmax")
def safe_softmax(call: Call) -> Expr:
    """A row of -inf gives zeros."""
    inner, score = _along(call)
    score = build.cast(score, "float")
    peak = call.fixed(rewrite.reduce("max", inner, score))
    shift = build.where(build.apply("eq", peak, build.MINUS_INFINITY), build.ZERO, peak)
    total = rewrite.reduce("sum", inner, build.exp(build.sub(score, shift)))
    divisor = build.where(build.apply("eq", total, build.ZERO), build.ONE, total)
    return build.div(build.exp(build.sub(call.operand(), shift)), divisor)


@rule("_softmax", "_log_softmax")
def softmax(call: Call) -> Expr:
    inner, score = _along(call)
    peak = call.fixed(rewrite.reduce("max", inner, score))
    total = rewrite.reduce("sum", inner, build.exp(build.sub(score, peak)))
    shifted = build.sub(call.operand(), peak)
    if call.step.name == "_softmax":
        return build.div(build.exp(shifted), total)
    return build.sub(shifted, build.apply("log", total))


@rule("nll_loss_forward", "nll_loss2d_forward")
def picked_loss(call: Call) -> Expr:
    """Its second result is the weight of all the targets that count."""
    is_whole, shape = call["reduction"] != _NO_REDUCTION, call.shape("target")
    if call.part and not is_whole:
        raise Unsupported(f"the total weight of aten.{call.step.name}")
    inner = list[Index]()
    for size in shape if is_whole else ():
        inner.append(rewrite.fresh_index(size, inner))
    place = tuple(inner) if is_whole else call.indices
    target = call.read(place, "target")
    counts = build.negate(build.apply("eq", target, Const(call["ignore_index"])))
    weight = call.fixed(call.read([target], "weight")) if call.get("weight") else build.ONE

    def total(term: Expr) -> Expr:
        term = build.where(counts, term, build.ZERO)
        for index in reversed(inner):
            term = rewrite.reduce("sum", index, term)
        return term

    if call.part:
        return total(weight)
    loss = total(build.scale(-1, build.mul(weight, call.read([*place[:1], target, *place[1:]]))))
    if call["reduction"] != _MEAN:
        return loss
    count = total(weight)
    if call.is_differentiable:  # where no target counts, the mean is NaN but its gradients are 0
        count = build.where(build.apply("eq", count, build.ZERO), build.ONE, count)
    return build.div(loss, count)


@rule("cumsum", "cumprod")
def running(call: Call) -> Expr:
    inner, element = _along(call)
    op = call.step.name.removeprefix("cum")
    if op == "prod" and call.kind == "int" and max(map(abs, bounds(build.cast(element, "int")))) > 1:
        raise Unsupported("a running product of integers")
    if op == "sum" and isinstance(element, Const) and not element.value:
        return build.cast(element, call.kind)
    term = _as_float(call, element, inner.extent)
    return build.cast(rewrite.scan(op, inner, term, call.indices[call.dim()]), call.kind)
