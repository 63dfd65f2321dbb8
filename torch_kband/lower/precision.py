"""What may be rounded on its way into a tensor core. Everything else is computed in float32."""

from dataclasses import dataclass

import torch

from torch_kband.formula.nodes import Expr, Load


@dataclass(frozen=True)
class Operands:
    dtype: str
    precision: str | None = None  # how Triton multiplies float32 operands


@dataclass(frozen=True)
class Arithmetic:
    narrow: bool  # the working precision has 16 bits
    allow_tf32: bool
    exact_dots: bool

    def operands(self, *sides: Expr, unbounded: bool = False) -> Operands:
        """For a product of these sides and, if `unbounded`, of one more whose size is unknown.

        bfloat16 has the range of float32, so it takes computed values too. float16 takes only what eager holds in it.
        """
        dtypes = {_narrowest(side) for side in sides}
        if dtypes == {torch.bfloat16}:
            return Operands("bfloat16")
        if dtypes == {torch.float16} and not unbounded and all(isinstance(side, Load) for side in sides):
            return Operands("float16")
        if self.exact_dots:
            return Operands("float32", "ieee")
        return Operands("float32", "tf32" if self.narrow or self.allow_tf32 else "tf32x3")


def _narrowest(side: Expr) -> torch.dtype:
    dtypes = (load.precision for load in side.loads() if load.kind == "float" and load.precision.itemsize > 1)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
