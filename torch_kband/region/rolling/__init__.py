"""A function's loops, recovered from every ATen call that it makes at its real length."""

from torch_kband.region.rolling.program import Rolled, Unrolled, roll, rolled

__all__ = ["Rolled", "Unrolled", "roll", "rolled"]
