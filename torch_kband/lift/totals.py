"""The carry behind a running operation."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch_kband.formula import build
from torch_kband.formula.nodes import Const, Expr, Load, Tensor
from torch_kband.formula.recurrence import Carry, latest_extreme
from torch_kband.lift.pointwise import log_add_exp

# Each ATen operation, and what joins a term to its total.
RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "maximum", "cummin": "minimum", "logcumsumexp": "logaddexp"}
NEUTRAL = {
    "add": build.ZERO,
    "mul": build.ONE,
    "maximum": build.MINUS_INFINITY,
    "minimum": Const(math.inf),
    "logaddexp": build.MINUS_INFINITY,
}


@dataclass(frozen=True)
class Total:
    op: str
    before: Load
    after: Tensor
    term: Expr
    decay: Expr | None = None  # multiplies a sum at each step, and is added to any other total
    differentiable: bool = False

    def decayed(self, value: Expr, decay: Expr | None) -> Expr:
        if decay is None:
            return value
        return build.mul(decay, value) if self.op == "add" else build.add(value, decay)

    @cached_property
    def carry(self) -> Carry:
        kept = self.decayed(self.before, self.decay)
        return Carry(self.before, self.after, NEUTRAL[self.op], self._joined(kept))

    def _joined(self, kept: Expr) -> Expr:
        if self.op == "logaddexp":
            return log_add_exp(kept, self.term)
        if self.differentiable and self.op in ("maximum", "minimum"):
            return latest_extreme(self.op, kept, self.term)
        return build.apply(self.op, kept, self.term)
