"""From a formula to stages. What fits a stage's tiles is computed there, and all else is stored by an earlier stage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.merging import as_one, outermost_first
from torch_kband.formula.nodes import Expr, Fold, Formula, Index, Load, Named, Output, Reduce
from torch_kband.formula.outputs import substituted
from torch_kband.formula.products import by_name, entries, has_product, outer_folds, product_of, sides_of
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled import operands
from torch_kband.lower.tiled.buffers import Buffers
from torch_kband.lower.tiled.shapes import SPLIT_UNIT, fitted, segment_width
from torch_kband.lower.tiled.stages import Dot, Map, Shape, Stage, Sweep, Tiles
from torch_kband.lower.tiled.sweeps import Trips, is_swept
from torch_kband.lower.writer import KernelDraft, cdiv, tile_size

SLAB_BYTES = 64 << 20  # of a computed operand. A larger one is stored and used a slab at a time
_MOST_STAGES = 32
_ONE_SEGMENT = Index("segment", 1)
_OFTEN = 256  # rows that read a scale, from which it pays to lay the scales out for them


def plan(formula: Formula, draft: KernelDraft, schedule: Schedule) -> list[Stage]:
    """Adds the buffers to the draft."""
    planner = _Planner(draft, schedule)
    planner.store(formula)
    return planner.stages


class _Planner:
    def __init__(self, draft: KernelDraft, schedule: Schedule) -> None:
        self.buffers, self.arithmetic, self.schedule = Buffers(draft), draft.arithmetic, schedule
        self.stages: list[Stage] = []
        self.slab: Index | None = None

    def store(self, outputs: Iterable[Output]) -> None:
        groups: dict[frozenset[Index], list[Output]] = {}
        for output in self._without_sweeps(outputs):
            groups.setdefault(self._own(output.target), []).append(output)
        for indices, group in groups.items():
            folds = outer_folds(*(output.value for output in group))
            if products := [x for x in folds if self._own(x) == indices and product_of(x)]:
                self._tiles(max(products, key=lambda product: product.index.extent), tuple(group))
            else:
                for output in group:
                    self._add(Map(Output(output.target, self._for_a_map(output.value, indices)), self.slab))

    def _add(self, stage: Stage) -> None:
        if len(self.stages) == _MOST_STAGES:
            raise Unsupported(f"its products take more than {_MOST_STAGES} functions")
        self.stages.append(stage)

    def _own(self, expr: Expr) -> frozenset[Index]:
        return expr.free - {self.slab}

    def _stored(
        self, values: Iterable[Expr], dtype: torch.dtype = torch.float32, last: Index | None = None
    ) -> dict[Expr, Expr]:
        """Where each value is, once stages have stored those that no buffer holds yet."""
        places, outputs = dict[Expr, Expr](), []
        for value in values:
            if not (place := self.buffers.holding(value, dtype, self.slab)):
                order = sorted(outermost_first(self._own(value), value), key=lambda index: index is last)
                outputs.append(Output(place := self.buffers.new("stored", order, dtype), value))
            places[value] = place
        self.store(outputs)
        for output in outputs:
            self.buffers.note(output.value, output.target, self.slab)
        return places

    def _loading(self, exprs: Sequence[Expr], stays: Callable[[Fold], object]) -> list[Expr]:
        places = self._stored(fold for fold in outer_folds(*exprs) if not stays(fold))
        return [rewrite.replace_outer(expr, places) for expr in exprs]

    def _without_sweeps(self, outputs: Iterable[Output]) -> list[Output]:
        """Afterwards each outer fold is a product, or holds none."""
        trips = Trips(self.buffers, segment_width(self.schedule))

        def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
            if not isinstance(node, Fold):
                return None
            if not isinstance(node, Reduce):
                raise Unsupported("a running sum beside a matrix product")
            if is_swept(node) and not self.slab:
                return trips.joined(node, visit)
            index, body = rewrite.opened(node)
            if product_of(node) or not has_product(body):
                return node
            return rewrite.reduce(node.op, index, self._stored([body], last=index)[body])

        outputs = [Output(output.target, rewrite.transform(output.value, rule)) for output in outputs]
        for trip in trips.found.values():
            self._tiles(trip.product, (), tuple(trip.sweeps.values()), trip.column, trip.segment)
        return outputs

    def _for_a_map(self, value: Expr, indices: frozenset[Index]) -> Expr:
        """With only such folds as give one result for each of the map's entries."""

        def rule(node: Expr, _: rewrite.Visit) -> Expr | None:
            if not isinstance(node, Fold):
                return None
            index, body = rewrite.opened(node, rewrite.fresh_index(node.index.extent, [node, *indices]))
            return rewrite.reduce(node.op, index, self._for_a_map(body, indices))

        [value] = self._loading([value], lambda fold: self._own(fold) == indices and not has_product(fold))
        return rewrite.transform(value, rule)

    def _tiles(
        self,
        main: Fold,
        outputs: Formula,
        sweeps: tuple[Sweep, ...] = (),
        swept: Index | None = None,
        segment: Index = _ONE_SEGMENT,
    ) -> None:
        exprs = [x for output in outputs for x in (output.target, output.value)]
        exprs += [x for sweep in sweeps for x in (sweep.target, sweep.term, sweep.peak or build.ZERO)]
        batch, row, column, exprs = self._with_tile_indices(main, exprs, swept, outputs[0].target if outputs else None)
        dots, exprs = self._with_dots(exprs, {*batch, column, *filter(None, [row])}, row, column)
        taken: Iterator[Any] = iter(exprs)
        outputs = tuple(Output(next(taken), next(taken)) for _ in outputs)
        sweeps = tuple(_changed(sweep, next(taken), next(taken), next(taken)) for sweep in sweeps)
        with self._in_slabs(Tiles(batch, row, column, dots, outputs, sweeps, segment, Shape(), self.slab)) as stage:
            sizes = (stage.row.extent if stage.row else 1, stage.column.extent, entries(batch))
            stage = replace(stage, shape=fitted(self.schedule, *sizes, [x.index.extent for x in dots], bool(sweeps)))
            stage, rest = self._split(stage)
            self._add(replace(stage, dots=tuple(self._prepared(dot, stage) for dot in stage.dots)))
            self.store(rest)

    def _with_tile_indices(
        self, main: Fold, exprs: list[Expr], swept: Index | None, target: Load | None
    ) -> tuple[tuple[Index, ...], Index | None, Index, list[Expr]]:
        """The batch, the row i and the column j, which is the swept index or else lies innermost in the target."""
        product = product_of(main)
        assert product is not None
        sides = [(product.rows - {self.slab}, product.left), (product.columns - {self.slab}, product.right)]
        if product.rows and (swept or outermost_first(self._own(main), target or main)[-1]) in product.rows:
            sides.reverse()
        rows, columns = (outermost_first(indices, side) for indices, side in sides)
        columns = [swept] if swept else columns
        others = [index for index in by_name(self._own(main)) if index not in (*rows, *columns)]
        names = {x: Index(f"b{n}" if x in others else f"u{n}", x.extent) for n, x in enumerate(others + rows + columns)}
        column, exprs = as_one([rewrite.substitute(x, names) for x in exprs], [names[x] for x in columns], "j")
        row, exprs = as_one(exprs, [names[x] for x in rows], "i") if rows else (None, exprs)
        return tuple(names[x] for x in others), row, column, exprs

    def _with_dots(
        self, exprs: list[Expr], indices: set[Index], row: Index | None, column: Index
    ) -> tuple[tuple[Dot, ...], list[Expr]]:
        """The products that fit the tiles, and the expressions over their results."""
        fitting = (x for x in outer_folds(*exprs) if self._own(x) == indices)
        products = {x: found for x in fitting if (found := sides_of(x, Index("k", x.index.extent), row, column))}
        if not products:
            raise Unsupported("a product's operands cannot be told apart")
        exprs, dots = self._loading(exprs, products.__contains__), dict[Fold, Dot]()
        for fold, product in products.items():
            kind = operands.operands_for(self.arithmetic, product.left, product.right)
            dot = Dot(Named(f"product{len(dots) or ''}", ()), product.index, product.left, product.right, kind)
            # Results for whole rows are stored now, so that slabs and other stages can share them.
            dots[fold] = dot.changed(lambda side: self._loading([side], lambda x: x.free == side.free)[0])
        results: dict[Expr, Expr] = {fold: dot.result for fold, dot in dots.items()}
        return tuple(dots.values()), [rewrite.replace_outer(expr, results) for expr in exprs]

    @contextmanager
    def _in_slabs(self, stage: Tiles) -> Iterator[Tiles]:
        """The stage over one slab of its rows or columns, if an operand is too large to be stored whole."""
        sizes = [
            (entries(side.free) * getattr(torch, dot.operands.dtype).itemsize, own)
            for dot in stage.dots
            for side, own in ((dot.left, stage.row), (dot.right, stage.column))
            if side.depth and own and own.extent > SPLIT_UNIT
        ]
        size, whole = max(sizes, key=lambda pair: pair[0], default=(0, stage.column))
        part = Index(whole.name, max(whole.extent * SLAB_BYTES // (size or 1) // SPLIT_UNIT, 1) * SPLIT_UNIT)
        can_be_cut = whole.extent % part.extent == 0 or all(_ends_with(x.target, whole) for x in stage.outputs)
        if size <= SLAB_BYTES or self.slab or stage.sweeps or not can_be_cut:
            yield stage
            return
        self.slab = slab = Index(f"slab{len(self.stages)}", cdiv(whole.extent, part.extent))
        values = {whole: integers.affine([(slab, part.extent), (part, 1)])}
        dots = tuple(dot.changed(lambda side: rewrite.substitute(side, values)) for dot in stage.dots)
        stage = replace(stage, dots=dots, outputs=substituted(stage.outputs, values), slab=slab)
        yield replace(stage, row=part) if whole is stage.row else replace(stage, column=part)
        self.slab = None

    def _split(self, stage: Tiles) -> tuple[Tiles, Formula]:
        """With its terms shared out over more programs, and the outputs as sums of those programs' results."""
        if (count := stage.shape.splits) == 1:
            return stage, ()
        share, dots, partials, sums = Index("share", count), [], [], dict[Expr, Expr]()
        for dot in stage.dots:
            dots.append(_shared_out(dot, share))
            place = self.buffers.new("partial_sum", [share, *stage.batch, *filter(None, [stage.row]), stage.column])
            partials.append(Output(place, dot.result))
            sums[dot.result] = rewrite.reduce("sum", share, place)
        rest = tuple(Output(output.target, rewrite.replace(output.value, sums)) for output in stage.outputs)
        return replace(stage, batch=(share, *stage.batch), dots=tuple(dots), outputs=tuple(partials)), rest

    def _prepared(self, dot: Dot, stage: Tiles) -> Dot:
        """With operands that its steps can read. One that a single program reads is not worth storing."""
        schedule, rows = self.schedule, stage.row.extent if stage.row else 1
        terms = min(schedule.terms, tile_size(dot.index.extent))
        dot = replace(dot, terms=max(terms, operands.least_terms(dot)))
        stepped, scales = operands.by_steps(dot, self.arithmetic)
        if (
            schedule.fp8_dots
            and dot.terms > 16
            and all(map(operands.is_eight_bit_float, (stepped.left, stepped.right)))
        ):
            dot = replace(stepped, operands=operands.EIGHT_BITS)
        else:
            left = self._operand(dot.left, dot, stage.column.extent > stage.shape.columns)
            dot = replace(dot, left=left, right=self._operand(dot.right, dot, rows > stage.shape.rows))
            if stage.shape.warp_splits and dot.index.extent % (stage.shape.warps * dot.terms) == 0:
                warp = Index("w", stage.shape.warps)
                dot = replace(_shared_out(dot, warp), warp=warp)
            dot, scales = operands.by_steps(dot, self.arithmetic)
        if scales and min(rows, stage.column.extent) >= _OFTEN:
            sides = zip(scales, (stage.row, stage.column))
            scales = [self._stored([x], last=own)[x] if own in x.free else x for x, own in sides]
        return replace(dot, scale=build.mul(*scales))

    def _operand(self, side: Expr, dot: Dot, is_read_again: bool) -> Expr:
        is_worth_storing = self.schedule.hoist and is_read_again and not operands.is_ready(side, dot.operands)
        if not (side.depth or is_worth_storing):
            return side
        return self._stored([side], getattr(torch, dot.operands.dtype), last=dot.index)[side]


def _ends_with(target: Load, index: Index) -> bool:
    """Whether all that a ragged last slab has past the index's end lies outside the tensor, and so is not stored."""
    past = rewrite.substitute(target, {index: integers.shifted(index, index.extent)})
    return any(bounds(at)[0] >= size for at, size in zip(past.children, target.tensor.spec.shape))


def _shared_out(dot: Dot, share: Index) -> Dot:
    """Over one share of its terms."""
    index = Index("k", dot.index.extent // share.extent)
    values = {dot.index: integers.affine([(share, index.extent), (index, 1)])}
    return replace(dot.changed(lambda side: rewrite.substitute(side, values)), index=index)


def _changed(sweep: Sweep, target: Load, term: Expr, peak: Load) -> Sweep:
    return replace(sweep, target=target, term=term, peak=sweep.peak and peak)
