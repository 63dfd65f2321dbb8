"""What each pointwise operation means, as a function of tensors."""

from collections.abc import Callable

import torch

_AS_IN_TORCH = (
    *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "abs", "lt", "le", "eq", "where"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"),
    *("sin", "cos", "atan", "sinh", "cosh", "floor", "ceil", "trunc", "round"),
)

MEANING: dict[str, Callable[..., torch.Tensor]] = {name: getattr(torch, name) for name in _AS_IN_TORCH} | {
    "join": torch.where,  # a choice that came from concatenation: reductions split at it
    "stop": lambda x: x,  # no gradient flows through it
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "nonnegative": lambda x: x >= 0,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
    "shift_right": torch.bitwise_right_shift,
    "shift_left": torch.bitwise_left_shift,
    "float": lambda x: x.double(),
    "int": lambda x: x.long(),
}

# Functions with f(0) = 0.
KEEP_ZERO = frozenset(
    {"abs", "expm1", "log1p", "sqrt", "tanh", "erf", "sin", "atan", "sinh", "floor", "ceil", "trunc", "stop"}
)

DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}
