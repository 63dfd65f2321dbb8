"""Totals that keep what each step rounds away, and add it at the next.

Taken one term at a time, a float32 sum drifts by up to a rounding for each term. A scan does not need this.
"""

import math
from dataclasses import replace

from torch_kband.formula import build
from torch_kband.formula.nodes import Const, Expr, Load, Op, Tensor
from torch_kband.formula.recurrence import Carry, Recurrence


def compensated(form: Recurrence) -> Recurrence:
    """With a second carry for each plain sum or log-add-exp."""
    return replace(form, carries=tuple(new for carry in form.carries for new in _with_remainder(carry)))


def _with_remainder(carry: Carry) -> tuple[Carry, ...]:
    before = carry.before
    spec = before.tensor.spec
    lost = Load(Tensor(f"{before.tensor.name}_lost", spec, True), before.indices, before.precision)
    match carry.update:
        case Op("add", (base, term)) if base is before and before.kind == "float":
            term = build.add(term, lost)
            update = build.add(base, term)
        case Op("where", (infinite, Op("maximum", (kept, _)) as base, Op("add", (larger, term)))) if (
            kept is before and larger is base
        ):
            term = build.add(term, build.where(build.apply("eq", base, before), lost, build.ZERO))
            update = build.where(infinite, base, build.add(base, term))
        case _:
            return (carry,)
    after = Load(carry.after, before.indices, before.precision)
    remainder = build.where(_is_finite(after), build.sub(term, build.sub(after, base)), build.ZERO)
    return replace(carry, update=update), Carry(
        lost, Tensor(f"{carry.after.name}_lost", spec, True), build.ZERO, remainder
    )


def _is_finite(value: Expr) -> Expr:
    return build.apply("lt", build.apply("abs", value), Const(math.inf))
