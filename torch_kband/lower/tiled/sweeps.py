"""Reductions over the entries of a product. Programs reduce segments of the columns, which are joined later."""

from dataclasses import dataclass, field

from torch_kband.formula import build, rewrite
from torch_kband.formula.merging import outermost_first
from torch_kband.formula.nodes import Expr, Fold, Index, Load, Op, Reduce
from torch_kband.formula.products import outer_folds, product_of
from torch_kband.lower.pairwise import split_shift
from torch_kband.lower.tiled.buffers import Buffers
from torch_kband.lower.tiled.stages import PEAK, Sweep
from torch_kband.lower.writer import cdiv


def swept_product(fold: Fold, index: Index) -> Fold | None:
    """The product, over `index`, whose rows or columns the fold reduces. None if it is a matrix product itself."""
    if not isinstance(fold, Reduce) or ((own := product_of(fold)) and own.rows):
        return None
    body = rewrite.opened(fold, index)[1]
    for inner in outer_folds(body):
        if inner.free == body.free and (found := product_of(inner)) and index in found.rows | found.columns:
            return inner
    return None


def is_swept(fold: Fold) -> bool:
    return swept_product(fold, rewrite.opened(fold)[0]) is not None


@dataclass
class Trip:
    """The reductions that share one pass over a product."""

    column: Index
    segment: Index
    product: Fold
    sweeps: dict[tuple[str, Expr, Load | None], Sweep] = field(default_factory=dict)


class Trips:
    def __init__(self, buffers: Buffers, width: int) -> None:
        self._buffers, self._width = buffers, width
        self.found: dict[tuple[frozenset[Index], int], Trip] = {}

    def joined(self, fold: Fold, visit: rewrite.Visit) -> Expr:
        """The fold, as a reduction of what a trip stores for each segment."""
        extent = fold.index.extent
        column, segment = Index("column", extent), Index("segment", cdiv(extent, self._width))
        product = swept_product(fold, column)
        assert product is not None
        trip = self.found.setdefault((fold.free, extent), Trip(column, segment, product))
        body = rewrite.opened(fold, column)[1]

        def partial(op: str, term: Expr, peak: Load | None = None, rate: float = 1.0) -> Load:
            if (op, term, peak) not in trip.sweeps:
                target = self._buffers.new(f"partial_{op}", [segment, *outermost_first(fold.free, body)])
                trip.sweeps[op, term, peak] = Sweep(op, target, term, peak, rate)
            return trip.sweeps[op, term, peak].target

        parts = rewrite.factors(body) if fold.op == "sum" else []
        for number, part in enumerate(parts):
            if isinstance(part, Op) and part.name == "exp" and column in part.free:
                score, shift = split_shift(part.args[0], column, lambda shift: shift.depth > 0)
                if shift is not build.ZERO:  # exp(s - x) = exp(s - max s) * exp(max s - x), within each segment
                    rate, score = rewrite.positive_scale(score)
                    peak, parts[number] = partial("max", score), build.exp(build.scale(rate, build.sub(score, PEAK)))
                    fade = build.exp(build.sub(build.scale(rate, peak), visit(shift)))
                    total = partial("sum", rewrite.product(parts), peak, rate)
                    return rewrite.reduce("sum", segment, build.mul(total, fade))
        return rewrite.reduce(fold.op, segment, partial(fold.op, body))
