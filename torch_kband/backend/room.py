"""How much faster than Inductor a kernel for an ordinary layer can be, by the roofline.

The rates are those of no particular card, so that a graph is cut the same way wherever it is captured or run.
"""

from dataclasses import dataclass

import torch

from torch_kband.formula import algebra
from torch_kband.formula.nodes import Expr, Op
from torch_kband.formula.products import entries, outer_folds, product_of
from torch_kband.lift.lifter import lift
from torch_kband.region.graph import EIGHT_BIT_FLOATS, PRODUCTS, Region, Step

_BYTES_A_SECOND = 3e12
_FLOPS_IN_16_BITS, _FLOPS_IN_8_BITS, _FLOPS_IN_TF32 = 700e12, 1000e12, 350e12
_FLOPS_IN_FLOAT32, _FLOPS_IN_THREE_TF32 = 55e12, 75e12
_GRADIENT_TRAFFIC = 2.5  # of both passes, relative to the forward one


@dataclass(frozen=True)
class Room:
    """Seconds."""

    inductor: float
    kernel: float
    is_reordered: bool

    @property
    def ratio(self) -> float:
        return self.inductor / self.kernel

    @property
    def saved(self) -> float:
        return self.inductor - self.kernel


def room_in(region: Region, gradients: int) -> Room:
    """`gradients` is how many operands of a product need one. Raises `Unsupported` if the region does not lift."""
    formula, products = lift(region), [step for step in region.steps if step.name in PRODUCTS]
    values, best = ([output.value for output in x] for x in (formula, algebra.reordered(formula)))
    share = algebra.cost(*best) / max(algebra.cost(*values), 1)
    theirs, ours = _rates(region, products[0])
    seconds = sum(max(region.flops_of(x) / theirs, _bytes(region, x) / _BYTES_A_SECOND) for x in products)
    # A kernel's backward pass computes the products again, for each gradient.
    passes = 1 + gradients * (1 if all(map(_is_linear, values)) else 2)
    traffic = _traffic_beside(region) * (_GRADIENT_TRAFFIC if gradients else 1)
    flops = max(share * region.product_flops, *map(_flops_of_entries, best))
    least = max(flops / ours, region.stored_bytes / _BYTES_A_SECOND)
    return Room((1 + gradients) * seconds + traffic / _BYTES_A_SECOND, passes * least, share < 1)


def _rates(region: Region, product: Step) -> tuple[float, float]:
    """Of the vendor's product, and of a kernel's."""
    if product.results[0].dtype != torch.float32:
        has_eight_bits = sum(spec.dtype in EIGHT_BIT_FLOATS for spec in region.inputs) > 1
        return _FLOPS_IN_16_BITS, _FLOPS_IN_8_BITS if has_eight_bits else _FLOPS_IN_16_BITS
    return (_FLOPS_IN_TF32, _FLOPS_IN_TF32) if region.allow_tf32 else (_FLOPS_IN_FLOAT32, _FLOPS_IN_THREE_TF32)


def _flops_of_entries(value: Expr) -> int:
    """A tile computes a product once for each place that it is read at, as a rotary embedding reads two."""
    return sum(2 * entries(fold.free) * fold.index.extent for fold in outer_folds(value) if product_of(fold))


def _bytes(region: Region, product: Step) -> int:
    return sum(spec.stored_bytes for spec in (*product.results, *(region.specs[x.number] for x in product.refs())))


def _traffic_beside(region: Region) -> int:
    """What Inductor's own kernels read and write. They bring the inputs to the products, and those to the outputs."""
    owners, number = region.owners, len(region.inputs)
    made, read = set[int](), set[int]()
    for step in region.steps:
        if step.name in PRODUCTS:
            made.add(number)
            read.update(owners[ref.number] for ref in step.refs())
        number += len(step.results)
    given, wanted = {*range(len(region.inputs)), *made}, {*(owners[ref.number] for ref in region.outputs), *read}
    return sum(region.specs[number].stored_bytes for number in given ^ wanted)


def _is_linear(expr: Expr) -> bool:
    """In each of its products."""
    if not (isinstance(expr, Op) and expr.depth):
        return not any(isinstance(x, Op) and x.depth and not _is_linear(x) for x in expr.children)
    holders = [arg for arg in expr.args if outer_folds(arg)]
    is_linear = expr.name in ("add", "sub") or (expr.name == "mul" and len(holders) == 1)
    return is_linear and all(map(_is_linear, holders))
