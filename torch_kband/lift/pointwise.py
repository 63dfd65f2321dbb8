"""Rules for pointwise operations."""

import math
from collections.abc import Callable
from functools import reduce

import torch

from torch_kband.formula import build
from torch_kband.formula.bounds import bounds
from torch_kband.formula.build import ONE, ZERO, add, all_of, any_of, apply, cast, div, exp, mul, negate, scale, sub
from torch_kband.formula.build import where as choose
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Kind, Load
from torch_kband.lift.call import Call, rule
from torch_kband.lift.ties import clamp_slope

_KINDS: list[Kind] = ["bool", "int", "float"]


def _bounded(value: Expr, limit: Expr, is_least: bool, tie: str) -> Expr:
    """A clamp as a choice. At the limit itself the gradient passes if `tie` is "lt", and does not if it is "le"."""
    is_past = apply(tie, value, limit) if is_least else apply(tie, limit, value)
    return choose(any_of([is_past, negate(apply("eq", limit, limit))]), limit, value)


def _hard_step(x: Expr) -> Expr:
    return scale(1 / 6, _bounded(_bounded(add(x, Const(3.0)), ZERO, True, "le"), Const(6.0), False, "le"))


def _softplus(x: Expr) -> Expr:
    return add(apply("maximum", x, ZERO), _soft_corner(x))


def _soft_corner(x: Expr) -> Expr:
    return apply("log1p", exp(scale(-1, apply("abs", x))))


def _sign(x: Expr) -> Expr:
    return sub(cast(apply("lt", ZERO, x), "float"), cast(apply("lt", x, ZERO), "float"))


def _unless_zero(factor: Expr, logarithm: Expr, of: Expr) -> Expr:
    """factor * logarithm, which is 0 for a factor of 0 unless the logarithm's argument is NaN."""
    return choose(all_of([apply("eq", factor, ZERO), apply("eq", of, of)]), ZERO, mul(factor, logarithm))


def _entropy(x: Expr) -> Expr:
    return choose(apply("lt", x, ZERO), Const(-math.inf), scale(-1, _unless_zero(x, apply("log", x), x)))


_OF_FLOAT: dict[str, Callable[[Expr], Expr]] = {
    "reciprocal": lambda x: div(ONE, x),
    "exp2": lambda x: exp(scale(math.log(2), x)),
    "log2": lambda x: scale(1 / math.log(2), apply("log", x)),
    "log10": lambda x: scale(1 / math.log(10), apply("log", x)),
    "silu": lambda x: mul(x, apply("sigmoid", x)),
    "mish": lambda x: mul(x, apply("tanh", _softplus(x))),
    "hardsigmoid": _hard_step,
    "hardswish": lambda x: mul(x, _hard_step(x)),
    "log_sigmoid_forward": lambda x: sub(apply("minimum", x, ZERO), _soft_corner(x)),
    "sign": _sign,
    "sgn": _sign,
    "isnan": lambda x: negate(apply("eq", x, x)),
    "isinf": lambda x: apply("eq", apply("abs", x), Const(math.inf)),
    "tan": lambda x: div(apply("sin", x), apply("cos", x)),
    "special_entr": _entropy,
    "isposinf": lambda x: apply("eq", x, Const(math.inf)),
    "isneginf": lambda x: apply("eq", x, Const(-math.inf)),
}


@rule(*_OF_FLOAT)
@rule("hardsigmoid", "hardswish", kinks=True)
@rule("sign", "sgn", jumps=True)
def composed(call: Call) -> Expr:
    if call.part:
        raise Unsupported(f"the second result of aten.{call.step.name}")
    return cast(_OF_FLOAT[call.step.name](cast(call.raw("self"), "float")), call.kind)


@rule("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "atan", "sinh", "cosh")
@rule("abs", kinks=True)
def function(call: Call) -> Expr:
    return apply(call.step.name, call.operand())


@rule("floor", "ceil", "trunc", "round", jumps=True)
def rounding(call: Call) -> Expr:
    if call.get("decimals"):
        raise Unsupported("rounding to decimals")
    return apply(call.step.name, call.operand()) if call.kind == "float" else call.operand()


@rule("add", "sub", "rsub", "mul")
@rule("maximum", "minimum", kinks=True)
def arithmetic(call: Call) -> Expr:
    name, left, right = call.step.name, call.operand(), call.operand("other")
    if call.kind == "bool":
        if call.get("alpha", 1) != 1:
            raise Unsupported("a scaled sum of booleans")
        return (any_of if name in ("add", "maximum") else all_of)([left, right])
    if name == "rsub":
        name, left, right = "sub", right, left
    return apply(name, left, mul(call.operand("alpha", 1), right))


@rule("neg")
def neg(call: Call) -> Expr:
    return mul(cast(Const(-1), call.kind), call.operand())


@rule("div")
@rule("floor_divide", jumps=True)
def divide(call: Call) -> Expr:
    mode = "floor" if call.step.name == "floor_divide" else call.get("rounding_mode")
    left, right = call.operand(), call.operand("other")
    return cast(build.rounded_quotient(mode, _whole(left), _whole(right)), call.kind) if mode else div(left, right)


def _whole(value: Expr) -> Expr:
    whole = value if value.kind == "int" else build.as_integer(value)
    if whole is None:  # x * (1 / c) may land on the wrong side of a whole number
        raise Unsupported("a rounded division or remainder of floats that need not be whole")
    return whole


@rule("remainder", "fmod", jumps=True)
def remainder(call: Call) -> Expr:
    left, right = _whole(call.operand()), _whole(call.operand("other"))
    if call.step.name == "remainder":
        return cast(apply("mod", left, right), call.kind)
    return cast(sub(left, mul(right, build.rounded_quotient("trunc", left, right))), call.kind)


@rule("pow")
def power(call: Call) -> Expr:
    base, exponent = call.operand(), call.operand("exponent")
    if call.kind == "float":
        return apply("pow", base, exponent)
    if isinstance(exponent, Const) and exponent.value in range(1, 5):
        return mul(*[base] * exponent.value)
    raise Unsupported("a power of integers")


def _rounded_like(number: Expr, other: Expr, call: Call) -> Expr:
    """Eager rounds a number to the dtype of the stored values it is compared with: -1e4 is -9984 in bfloat16."""
    if not (isinstance(number, Const) and isinstance(other, Load) and other.kind == "float"):
        return number
    floats = [spec for spec in map(call.spec, call.step.refs()) if spec.dtype.is_floating_point]
    deciding = [spec for spec in floats if spec.shape] or floats  # a 0-d tensor does not promote a larger one
    if {spec.dtype for spec in deciding} != {other.tensor.spec.dtype}:
        return number
    return Const(torch.tensor(number.value, dtype=torch.float64, device="cpu").to(other.tensor.spec.dtype).item())


@rule("lt", "le", "gt", "ge", jumps=True)
@rule("eq", "ne")
def compare(call: Call) -> Expr:
    name, sides = call.step.name, [call.raw("self"), call.raw("other")]
    kind = max("int", *(side.kind for side in sides), key=_KINDS.index)
    left, right = (cast(side, kind) for side in sides)
    left, right = _rounded_like(left, right, call), _rounded_like(right, left, call)
    if name in ("gt", "ge"):
        result = apply("lt" if name == "gt" else "le", right, left)
    else:
        result = negate(apply("eq", left, right)) if name == "ne" else apply(name, left, right)
    return cast(result, call.kind)


@rule(*(f"{family}_{name}" for family in ("logical", "bitwise") for name in ("and", "or", "xor", "not")))
@rule("__and__", "__or__", "__xor__")
def logic(call: Call) -> Expr:
    name, left = call.step.name.strip("_").rpartition("_")[2], cast(call.raw("self"), "bool")
    if call.kind != "bool" and not call.step.name.startswith("logical"):
        name, other = ("xor", Const(-1)) if name == "not" else (name, call.operand("other"))
        return apply(f"bit_{name}", _bits(call), wrapped(other, call.result.dtype))
    if name == "not":
        return cast(negate(left), call.kind)
    right = cast(call.raw("other"), "bool")
    return cast(choose(left, negate(right), right) if name == "xor" else apply(name, left, right), call.kind)


@rule("__rshift__", "__lshift__", "bitwise_right_shift", "bitwise_left_shift")
def shift(call: Call) -> Expr:
    if call.kind != "int":
        raise Unsupported("a shift of anything but integers")
    value, count, dtype = _bits(call), _bits(call, "other"), call.result.dtype
    is_right, bits = call.step.name in ("__rshift__", "bitwise_right_shift"), 8 * dtype.itemsize
    if bounds(count)[0] < 0 or bounds(count)[1] >= bits:
        if not is_right:
            raise Unsupported("a left shift by a count that may be out of range")
        most = Const(bits - dtype.is_signed)  # eager then shifts every bit out
        count = choose(apply("nonnegative", count), apply("minimum", apply("maximum", count, Const(0)), most), most)
    if is_right:
        return apply("shift_right", value, count)
    return wrapped(apply("shift_left", value, count), dtype)


def _bits(call: Call, name: str = "self") -> Expr:
    """An operand. Other rules take it that int32 does not overflow, but packed words fill it."""
    return call.operand(name) if call.result.dtype.itemsize == 8 else wrapped(call.operand(name), call.result.dtype)


def wrapped(value: Expr, dtype: torch.dtype) -> Expr:
    """Without the bits that the dtype has no room for."""
    limits, (low, high) = torch.iinfo(dtype), bounds(value)
    if limits.min <= low and high <= limits.max:
        return value
    if dtype.itemsize == 8:
        raise Unsupported(f"arithmetic that may overflow {dtype}")
    return add(apply("bit_and", sub(value, Const(limits.min)), Const(limits.max - limits.min)), Const(limits.min))


@rule("where")
def where(call: Call) -> Expr:
    return choose(cast(call.raw("condition"), "bool"), call.operand(), call.operand("other"))


@rule("masked_fill")
def masked_fill(call: Call) -> Expr:
    return choose(cast(call.raw("mask"), "bool"), call.operand("value"), call.operand())


@rule("clamp", "clamp_min", "clamp_max", "hardtanh", kinks=True)
def clamp(call: Call) -> Expr:
    suffix, x = "_val" if call.step.name == "hardtanh" else "", call.operand()
    limits = {end: call.operand(end + suffix) for end in ("min", "max") if call.get(end + suffix) is not None}
    shared = reduce(lambda value, end: apply("maximum" if end == "min" else "minimum", value, limits[end]), limits, x)
    if not call.is_differentiable:
        return shared
    slope = 0.0 if suffix else clamp_slope(call.step.overload == "Tensor")
    chosen = reduce(lambda value, end: _bounded(value, limits[end], end == "min", "lt" if slope else "le"), limits, x)
    if slope != 0.5:
        return chosen
    return choose(apply("eq", *limits.values()), chosen, shared) if len(limits) == 2 else shared


@rule("relu", kinks=True)
def relu(call: Call) -> Expr:
    if call.is_differentiable:
        return _bounded(call.operand(), ZERO, True, "le")
    return apply("maximum", call.operand(), cast(ZERO, call.kind))


@rule("leaky_relu", kinks=True)
def leaky_relu(call: Call) -> Expr:
    x = call.operand()
    return choose(apply("lt", ZERO, x), x, scale(call["negative_slope"], x))


@rule("elu", kinks=True)
@rule("celu")
def elu(call: Call) -> Expr:
    x, alpha, outer = call.operand(), call["alpha"], call.get("scale", 1)
    rate = 1 / alpha if call.step.name == "celu" else call["input_scale"]
    below = scale(alpha, apply("expm1", scale(rate, x)))
    return scale(outer, choose(apply("lt", ZERO, x), x, below))


@rule("softplus")
def softplus(call: Call) -> Expr:
    x = call.operand()
    stretched = scale(call["beta"], x)
    soft = div(_softplus(stretched), call.operand("beta"))
    return choose(apply("lt", call.operand("threshold"), stretched), x, soft)


@rule("gelu")
def gelu(call: Call) -> Expr:
    x = call.operand()
    if call.get("approximate") == "tanh":
        inner = scale(2 * math.sqrt(2 / math.pi), add(x, scale(0.044715, mul(x, x, x))))
        return mul(x, apply("sigmoid", inner))
    return scale(0.5, mul(x, add(ONE, apply("erf", scale(math.sqrt(0.5), x)))))


@rule("logaddexp")
def logaddexp(call: Call) -> Expr:
    return log_add_exp(call.operand(), call.operand("other"))


def log_add_exp(left: Expr, right: Expr) -> Expr:
    larger = apply("maximum", left, right)
    return choose(_OF_FLOAT["isinf"](larger), larger, add(larger, _soft_corner(sub(left, right))))


@rule("xlogy", "special_xlog1py")
def xlogy(call: Call) -> Expr:
    other = call.operand("other")
    return _unless_zero(call.operand(), apply("log" if call.step.name == "xlogy" else "log1p", other), other)


@rule("threshold", kinks=True)
def threshold(call: Call) -> Expr:
    x = call.operand()
    limit = _rounded_like(call.operand("threshold"), x, call)
    return choose(apply("le", x, limit), call.operand("value"), x)


@rule("glu")
def glu(call: Call) -> Expr:
    dim = call.dim()
    gate = call.read_along(dim, add(call.indices[dim], Const(call.result.shape[dim])))
    return mul(call.read_along(dim, call.indices[dim]), apply("sigmoid", gate))


@rule("_thnn_fused_lstm_cell")
def lstm_cell(call: Call) -> Expr:
    """What `nn.LSTMCell` runs on a GPU. Its results are the hidden state, the cell, and the gates that it saves."""
    if call.part > 1:
        raise Unsupported(f"the saved gates of aten.{call.step.name}")
    terms = [name for name in ("input_gates", "hidden_gates", "input_bias", "hidden_bias") if call.get(name)]
    places = (add(call.indices[1], Const(number * call.result.shape[1])) for number in range(4))
    write, keep, content, show = (reduce(add, (call.read_along(1, at, name) for name in terms)) for at in places)
    cell = add(mul(apply("sigmoid", keep), call.operand("cx")), mul(apply("sigmoid", write), apply("tanh", content)))
    return cell if call.part else mul(apply("sigmoid", show), apply("tanh", cell))


@rule("lerp")
def lerp(call: Call) -> Expr:
    """From the nearer end, so that a weight of 1 gives `end` however large the start is."""
    start, end, weight = call.operand(), call.operand("end"), call.operand("weight")
    near_start, span = apply("lt", apply("abs", weight), Const(0.5)), sub(end, start)
    return choose(near_start, add(start, mul(weight, span)), sub(end, mul(sub(ONE, weight), span)))


@rule("addcmul", "addcdiv")
def add_product(call: Call) -> Expr:
    product = apply(call.step.name.removeprefix("addc"), call.operand("tensor1"), call.operand("tensor2"))
    return add(call.operand(), mul(call.operand("value", 1), product))


@rule("nan_to_num")
def nan_to_num(call: Call) -> Expr:
    x = call.operand()
    if call.kind != "float":
        return x
    largest = torch.finfo(call.result.dtype).max
    finite = choose(apply("eq", x, Const(math.inf)), call.operand("posinf", largest), x)
    finite = choose(apply("eq", x, Const(-math.inf)), call.operand("neginf", -largest), finite)
    return choose(apply("eq", x, x), finite, call.operand("nan", 0.0))
