"""Floating-point functions as tile operations, with cheaper forms where 16 bits are the working precision."""

import math

from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Value

LOG2_E = 1 / math.log(2)
_RENAMED = {"maximum": "maximum_or_nan", "minimum": "minimum_or_nan", "round": "rint"}
# Below this, expm1(x), log1p(x) and tanh(x) are x to 0.03%. Above it, the plain formulas lose less than that.
_SMALL = 2.0**-11


def scaled(tiles: Builder, factor: float, x: Value) -> Value:
    """factor * x, merged with a constant factor that x already has."""
    if x.op == "mul" and x.args[0].op == "constant" and 1e-30 < abs(factor * x.args[0].detail) < 1e30:
        return tiles("mul", factor * x.args[0].detail, x.args[1])
    return tiles("mul", factor, x)


def exp(tiles: Builder, x: Value, factor: float = 1.0) -> Value:
    """exp(factor * x)"""
    return tiles("exp2", scaled(tiles, factor * LOG2_E, x))


def whole_power(tiles: Builder, base: Value, exponent: Value) -> Value:
    """For 16 bits and an integer exponent. The library's pow takes about a hundred instructions for each element."""
    size = tiles("exp2", tiles("mul", tiles.cast(exponent, "float32"), tiles("log2", tiles("abs", base))))
    is_negative = tiles("and", tiles("lt", base, 0.0), tiles("eq", tiles("and", exponent, 1), 1))
    return tiles("where", tiles("eq", exponent, 0), 1.0, tiles("where", is_negative, tiles("mul", -1.0, size), size))


def bfloat16_pieces(tiles: Builder, x: Value, count: int) -> list[Value]:
    """They add up to x, 8 bits each, the smallest first. Rounding by a cast and back would be as slow as an exp."""
    if count == 1:
        return [tiles.cast(x, "bfloat16")]
    high = tiles("leading_half", x)
    return [*bfloat16_pieces(tiles, tiles("sub", x, high), count - 1), tiles.cast(high, "bfloat16")]


def prompt_tanh(tiles: Builder, x: Value) -> Value:
    """For 16 bits, with more operations than `function` takes but fewer that wait for one another."""
    size = tiles("abs", x)
    fade = exp(tiles, size, -2)
    signed = tiles("where", tiles("lt", x, 0.0), tiles("sub", fade, 1.0), tiles("sub", 1.0, fade))
    return tiles("where", tiles("lt", size, _SMALL), x, tiles("fast_dividef", signed, tiles("add", 1.0, fade)))


def function(tiles: Builder, name: str, args: list[Value], narrow: bool) -> Value:
    x = args[0]

    def unless_small(value: Value) -> Value:
        return tiles("where", tiles("lt", x if x.op == "exp2" else tiles("abs", x), _SMALL), x, value)

    def over_one_plus(numerator: float, denominator: Value) -> Value:
        # Triton's plain division is an approximation with a bias, which a gate near 1 repeats at every step.
        return tiles("fast_dividef" if narrow else "div_rn", numerator, tiles("add", 1.0, denominator))

    match name:
        case "exp":
            return exp(tiles, x)
        case "sigmoid":
            return over_one_plus(1.0, exp(tiles, x, -1))
        case "tanh" if narrow:
            return unless_small(tiles("sub", 1.0, over_one_plus(2.0, exp(tiles, x, 2))))
        case "expm1" if narrow:
            return unless_small(tiles("sub", exp(tiles, x), 1.0))
        case "log1p" if narrow:
            return unless_small(tiles("mul", math.log(2), tiles("fast_log2f", tiles("add", 1.0, x))))
    return tiles(_RENAMED.get(name, name), *args)
