"""The pairwise shape: each row's results are sweeps over the columns of w(i, j), or of w(i, j) * v[j, e]."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch

from torch_kband.formula import build, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Fold, Formula, Index, Load, Named, Op, Output, Reduce, Scan, Tensor
from torch_kband.formula.outputs import substituted
from torch_kband.formula.printer import show, show_equations
from torch_kband.lower import axes, prefixes
from torch_kband.lower.frame import MAX_FEATURES
from torch_kband.region.graph import TensorSpec

MAX_SWEEPS = 16
Visit = Callable[[Expr], Expr]


@dataclass(frozen=True)
class Running:
    """A running sum or product along a row."""

    result: Named
    column: Index
    op: str
    term: Expr
    reverse: bool


@dataclass(frozen=True)
class Sweep:
    result: Named
    op: str
    column: Index
    weight: Expr
    value: Expr | None
    level: int  # how many passes over the columns have to come first
    # If the weight has the factor exp(rate * (s - peak)), where the peak is the row's maximum of s:
    peak: Named | None = None
    rate: float = 1.0
    keeps_nan: bool = False  # for a maximum. A peak need not: the sum that goes with it turns NaN anyway


@dataclass(frozen=True)
class Pairwise:
    batch: tuple[Index, ...]  # outermost first
    row: Index
    channel: Index | None
    stages: Formula  # buffers to fill beforehand
    running: tuple[Running, ...]
    sweeps: tuple[Sweep, ...]
    outputs: Formula  # over the results of the sweeps

    def __str__(self) -> str:
        lines = [show(self.stages)] if self.stages else []
        for running in self.running:
            direction = "from the right" if running.reverse else "from the left"
            lines += [f"# running {running.op} {direction}", show_equations([(running.result, running.term)])]
        for sweep in self.sweeps:
            term = build.mul(sweep.weight, sweep.value or build.ONE)
            lines += [
                f"# {sweep.op} over {sweep.column.name}, pass {sweep.level + 1}",
                show_equations([(sweep.result, term)]),
            ]
        return "\n".join([*lines, "# outputs", show(self.outputs)])

    @property
    def dots(self) -> set[Reduce]:
        """The reductions inside the weights."""
        return {node for sweep in self.sweeps for node in sweep.weight.walk() if isinstance(node, Reduce)}

    def stretched(self, length: int) -> dict[int, int]:
        """For each size that is a length, what it would be with this many rows."""
        rows = self.row.extent
        columns = {sweep.column.extent for sweep in self.sweeps} - {rows}
        return {rows: length} | {extent: length + (7 if extent > rows else -2) for extent in columns}

    def running_in(self, sweeps: Iterable[Sweep]) -> list[Running]:
        needed = {name for sweep in sweeps for name in sweep.weight.names()}
        for running in reversed(self.running):
            needed.update(running.term.names() if running.result in needed else ())
        return [running for running in self.running if running.result in needed]


def recognise(formula: Formula, buffer_prefix: str = "buffer", differentiable: bool = False) -> Pairwise:
    """If `differentiable`, its derivatives are the formula's too: a maximum that only keeps sums in range has none."""
    formula = axes.with_plain_indices(formula)
    formula = tuple(Output(output.target, prefixes.as_masked_sums(output.value)) for output in formula)
    row = axes.find_row(formula)
    for channel in axes.channel_candidates(formula, row):
        try:
            return _Reader(formula, row, channel, buffer_prefix, differentiable).read()
        except _NotAChannel:
            continue
    return _Reader(formula, row, None, buffer_prefix, differentiable).read()


def buffered(name: str, indices: Iterable[Index], value: Expr, dtype: torch.dtype) -> Output:
    """A stage that stores the value for every combination of the indices."""
    indices = tuple(indices)
    spec = TensorSpec.contiguous(tuple(index.extent for index in indices), dtype)
    return Output(Load(Tensor(name, spec, is_buffer=True), indices, dtype), value)


def finite_or_zero(peak: Expr) -> Expr:
    """What to subtract from scores: a row without any keeps weights of 0 instead of NaN."""
    return build.where(build.apply("eq", peak, Const(-math.inf)), build.ZERO, peak)


def split_shift(exponent: Expr, column: Index, is_result: Callable[[Expr], object] = Expr.names) -> tuple[Expr, Expr]:
    """(s, x) with exponent = s - x, where x is what was subtracted last: results of sweeps, equal along the row."""
    match exponent:
        case Op("sub" | "add" as name, (rest, shift)) if column not in shift.free and is_result(shift):
            score, inner = split_shift(rest, column, is_result)
            return score, build.apply("add" if name == "sub" else "sub", inner, shift)
        case Op("mul", (Const(factor), rest)) if factor > 0:
            score, shift = split_shift(rest, column, is_result)
            return build.scale(factor, score), build.scale(factor, shift)
    return exponent, build.ZERO


class _NotAChannel(Exception):
    """The weights vary with the index that was tried as the channel."""


class _Reader:
    def __init__(
        self, formula: Formula, row: Index, channel: Index | None, buffer_prefix: str, differentiable: bool
    ) -> None:
        others = [index for index in axes.output_indices(formula) if index not in (row, channel)]
        self.batch = tuple(Index(f"b{number}", index.extent) for number, index in enumerate(others))
        self.row, self.channel = Index("i", row.extent), channel and Index("e", channel.extent)
        names: dict[Index, Expr] = {**dict(zip(others, self.batch)), row: self.row}
        self.formula = substituted(formula, names | ({channel: self.channel} if channel and self.channel else {}))
        self.buffer_prefix, self.differentiable = buffer_prefix, differentiable
        self.columns: dict[int, Index] = {}
        self.stages: dict[Expr, Output] = {}
        self.running: dict[tuple[Index, str, Expr, bool], Running] = {}
        self.sweeps: dict[tuple[str, Index, Expr, Expr | None], Sweep] = {}
        self.levels: dict[Named, int] = {}  # the first pass that can read each result
        self.done: dict[tuple[Expr, Index | None], Expr] = {}

    def read(self) -> Pairwise:
        outputs = tuple(Output(output.target, self._visit(output.value, None)) for output in self.formula)
        needed = {name for output in outputs for name in output.value.names()}
        reads = {running.result: running.term for running in self.running.values()}
        reads |= {s.result: build.mul(s.weight, s.value or build.ONE) for s in self.sweeps.values()}
        for name in reversed(self.levels):
            needed.update(reads[name].names() if name in needed else ())
        peaks = {sweep.peak for sweep in self.sweeps.values()}
        sweeps = tuple(
            replace(sweep, keeps_nan=sweep.op == "max" and sweep.result not in peaks)
            for sweep in self.sweeps.values()
            if sweep.result in needed
        )
        if not any({self.row, sweep.column} <= sweep.weight.free for sweep in sweeps):
            raise Unsupported("the sums do not pair rows with columns")
        if len(sweeps) > MAX_SWEEPS:
            raise Unsupported(f"each row needs more than {MAX_SWEEPS} reductions")
        stages, running = tuple(self.stages.values()), tuple(self.running.values())
        return Pairwise(self.batch, self.row, self.channel, stages, running, sweeps, outputs)

    def _visit(self, expr: Expr, column: Index | None) -> Expr:
        def rule(node: Expr, visit: Visit) -> Expr | None:
            if not isinstance(node, Fold):
                return None
            if (node, column) not in self.done:
                self.done[node, column] = self._fold(node, column, visit)
            return self.done[node, column]

        return rewrite.transform(expr, rule)

    def _fold(self, fold: Fold, column: Index | None, visit: Visit) -> Expr:
        outer = {*self.batch, self.row, self.channel}
        if isinstance(fold, Scan):
            return self._scan(fold, column, visit)
        assert isinstance(fold, Reduce)
        if fold.free <= outer:
            return self._sweep(fold)
        if column and (running := prefixes.as_running_sum(fold, column)) is not fold:
            return visit(running)
        index, body = rewrite.opened(fold)
        is_pairwise = column is not None and axes.meet_in_a_dot(body, column, index)
        if self.row not in fold.free and (is_pairwise or index.extent > MAX_FEATURES):
            return self._stage(fold, self._in_order(fold.free))  # a result for each column
        return rewrite.refolded(fold, visit)

    def _in_order(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(sorted(indices, key=lambda index: ("bijer".index(index.name[0]), index.name)))

    def _stage(self, value: Expr, indices: tuple[Index, ...]) -> Load:
        name = f"{self.buffer_prefix}{len(self.stages)}"
        return self.stages.setdefault(value, buffered(name, indices, value, torch.float32)).target

    def _scan(self, scan: Scan, column: Index | None, visit: Visit) -> Expr:
        shared = scan.body.free - {scan.index}
        if shared <= set(self.batch):
            if scan.body.depth:
                raise Unsupported("a running sum of other sums")
            along = Index("t", scan.index.extent)
            whole = Scan(scan.op, scan.index, scan.body, along, scan.reverse)
            buffer = self._stage(whole, (*self._in_order(shared), along))
            return Load(buffer.tensor, (*buffer.indices[:-1], visit(scan.position)), buffer.precision)
        if column is None or not scan.free <= {*self.batch, self.row, column}:
            return scan
        turned = prefixes.along_columns(scan, self.row, column)
        if not isinstance(turned, Scan) or not (term := prefixes.term_at_column(turned, column)):
            return scan
        key = (column, turned.op, visit(term), turned.reverse)
        if key not in self.running:
            result = self._name("running", {*scan.free, column}, self._level(key[2]))
            self.running[key] = Running(result, *key)
        return self.running[key].result

    def _level(self, *exprs: Expr) -> int:
        return max((self.levels[name] for expr in exprs for name in expr.names()), default=0)

    def _name(self, stem: str, indices: Iterable[Index], level: int) -> Named:
        count = sum(name.name.rstrip("0123456789") == stem for name in self.levels)
        name = Named(f"{stem}{count or ''}", self._in_order(indices))
        self.levels[name] = level
        return name

    def _add(self, op: str, column: Index, weight: Expr, value: Expr | None, level: int) -> Sweep:
        if self.channel in weight.free or (value and self.row in value.free):
            raise _NotAChannel
        key = (op, column, weight, value)
        if key not in self.sweeps:
            stem = "peak" if op == "max" else "result" if value else "total"
            result = self._name(stem, (weight.free | (value or weight).free) - {column}, level + 1)
            self.sweeps[key] = Sweep(result, *key, level)
        return self.sweeps[key]

    def _sweep(self, fold: Reduce) -> Expr:
        extent = fold.index.extent
        column = self.columns.setdefault(extent, Index(f"j{len(self.columns) or ''}", extent))
        body = self._visit(rewrite.opened(fold, column)[1], column)
        if fold.op == "max":
            return self._add("max", column, body, None, self._level(body)).result
        conditions, parts = self._factors(body, column)
        outside = [part for part in parts if column not in part.free]
        values = [part for part in parts if part not in outside and self.channel in part.free]
        weights = [part for part in parts if part not in outside and part not in values]
        total, factor = self._sum(column, build.all_of(conditions), weights, values)
        result = rewrite.product([total, *outside, factor])
        if conditions and not all(isinstance(part, Const) for part in (*outside, factor)):
            # The factors that moved out may be NaN in a row that the mask empties, where they were never used.
            unused = [build.apply("eq", total, build.ZERO)]
            if self.differentiable:  # a sum that merely is 0 still has a gradient
                size = build.apply("abs", rewrite.product([*outside, factor]))
                unused.append(build.negate(build.apply("lt", size, Const(math.inf))))
            return build.where(build.all_of(unused), build.ZERO, result)
        return result

    def _sum(self, column: Index, live: Expr, weights: list[Expr], values: list[Expr]) -> tuple[Named, Expr]:
        """A sweep's result, and the factor that makes it the sum of the live products."""
        value = rewrite.product(values) if values else None
        for number, part in enumerate(weights):
            score, shift = split_shift(part.args[0], column) if _is_exp(part) else (part, build.ZERO)
            if shift is build.ZERO:
                continue
            # exp(s - x) = exp(s - max s) * exp(max s - x), and the first factor can be summed as max s grows.
            rate, score = rewrite.positive_scale(build.where(live, score, build.MINUS_INFINITY))
            peak = self._add("max", column, score, None, self._level(score))
            others = [*weights[:number], *weights[number + 1 :]]
            level = build.apply("stop", peak.result) if self.differentiable else peak.result
            weight = build.exp(build.scale(rate, build.sub(score, finite_or_zero(level))))
            if others:
                weight = build.where(live, rewrite.product([weight, *others]), build.ZERO)
            # Any other use of the maximum needs its final value, and so a later pass.
            sweep = self._add("sum", column, weight, value, max(peak.level, self._level(*others, *values)))
            self.sweeps["sum", column, weight, value] = replace(sweep, peak=peak.result, rate=rate)
            largest = build.scale(rate, level)
            return sweep.result, build.ONE if shift is largest else build.exp(build.sub(largest, shift))
        weight = build.where(live, rewrite.product(weights), build.ZERO)
        return self._add("sum", column, weight, value, self._level(weight, *values)).result, build.ONE

    def _factors(self, expr: Expr, column: Index) -> tuple[list[Expr], list[Expr]]:
        """Conditions and factors, with expr = where(all conditions, product of factors, 0)."""
        conditions, parts = [], []
        for part in rewrite.factors_along(expr, column):
            match part:
                case Op("where", (condition, then, build.ZERO)) if {self.row, column} <= part.free:
                    inner_conditions, inner_parts = self._factors(then, column)
                    conditions += [condition, *inner_conditions]
                    parts += inner_parts
                case _:
                    parts.append(part)
        return conditions, parts


def _is_exp(expr: Expr) -> TypeGuard[Op]:
    return isinstance(expr, Op) and expr.name == "exp"
