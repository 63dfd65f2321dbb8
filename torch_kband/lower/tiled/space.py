"""The kernels that can be derived for matrix products with work around them, and for their gradients."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch_kband.formula import algebra, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.gradients import gradients
from torch_kband.formula.nodes import Expr, Fold, Formula, Index
from torch_kband.formula.products import Product, entries, outer_folds, parts_of, product_of
from torch_kband.lift.faithful import faithful
from torch_kband.lift.lifter import lift, whole
from torch_kband.lower.axes import with_plain_indices
from torch_kband.lower.backward.wiring import wiring_of
from torch_kband.lower.card import Card
from torch_kband.lower.drafting import Drafting
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled import guesses, operands, planner, writing
from torch_kband.lower.tiled.sweeps import is_swept
from torch_kband.lower.writer import KernelDraft
from torch_kband.region.graph import Gradient, Region

_OPERAND_BYTES = {None: 2, "tf32": 4}  # else a float32 operand is kept as two TF32 parts


class NoLayer(Unsupported):
    """The region has no product, or an operand of one is a score matrix."""


class TiledSpace(Drafting):
    """Raises `Unsupported` if the region has no tiled kernel."""

    def __init__(self, region: Region, card: Card | None = None) -> None:
        super().__init__(region)
        gradient, self._card = region.gradient, card
        forward = with_plain_indices(lift(faithful(region.forward, gradient.wanted) if gradient else region))
        folds = [x for output in forward for x in _folds(output.value)]
        products = [x for fold in folds if not is_swept(fold) and (x := product_of(fold))]
        if not products:
            raise NoLayer("it holds no matrix product")
        if not all(_is_stored(side, x.index) for x in products for side in (x.left, x.right)):
            raise NoLayer("an operand of a product is a score matrix")
        self.is_reduced = any(map(is_swept, folds))
        self.is_chain = any(product.left.depth or product.right.depth for product in products)
        self._main = max(products, key=lambda product: entries(product.left.free | product.right.free))
        self.formula = _gradients(forward, gradient) if gradient else forward
        self.build(self.starts()[0])

    @cached_property
    def _reordered(self) -> Formula:
        return algebra.reordered(self.formula)

    @cached_property
    def _traits(self) -> guesses.Traits:
        main = self._main
        precision = operands.operands_for(self._arithmetic(), main.left, main.right).precision
        sizes = (entries(main.rows), entries(main.columns), main.index.extent, _OPERAND_BYTES.get(precision, 8))
        is_reduced = self.is_reduced and not self.region.gradient
        has_bytes = any(x.kind == "int" and x.precision.itemsize == 1 for x in main.left.loads() + main.right.loads())
        kinds = (is_reduced, _has_eight_bit_floats(main), has_bytes)
        return guesses.Traits(*sizes, *kinds, can_be_reordered=self._reordered != self.formula)

    def starts(self) -> list[Schedule]:
        return guesses.starts(self._traits, self._card)

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return guesses.choices(self._traits, self._card)

    def _write(self, draft: KernelDraft, schedule: Schedule) -> None:
        if schedule.lowering != "tiled":
            raise Unsupported(f"the {schedule.lowering} lowering does not apply to this formula")
        draft.has_fixed_sizes = True
        stages = planner.plan(self._reordered if schedule.reordered else self.formula, draft, schedule)
        writing.write(draft, stages, schedule)

    @property
    def length(self) -> int:
        return self._traits.rows

    def stretched(self, length: int) -> dict[int, int]:
        raise Unsupported("a tiled kernel serves one shape")


def _gradients(forward: Formula, gradient: Gradient) -> Formula:
    wiring = wiring_of(gradient)
    seeds = [(x.value, cotangent) for x in forward if (cotangent := wiring.cotangent(x.target))]
    return gradients(seeds, {name: whole(tensor, f"g{name}") for name, tensor in wiring.gradients.items()})


def _folds(expr: Expr) -> Iterator[Fold]:
    for fold in outer_folds(expr):
        yield fold
        yield from _folds(rewrite.opened(fold)[1])


def _is_stored(side: Expr, index: Index) -> bool:
    """Whether each term of the operand is made from a tensor of its own size, or is just another product."""
    for factors in algebra.monomials(side, index):
        inner = [x for x in outer_folds(*factors) if index in x.free]
        if inner:
            others = [x for x in factors if x is not inner[0] and index in x.free]
            if factors.count(inner[0]) != 1 or any(len(x.free) > 1 for x in others):
                return False
        elif not any(side.free <= load.free for part in factors for load in part.loads()):
            return False
    return True


def _has_eight_bit_floats(product: Product) -> bool:
    return all(any(map(operands.is_eight_bit_float, parts_of(side))) for side in (product.left, product.right))
