"""Weights as sums of terms row(i) * <left(i), right(j)> * decay(i, j) * column(j), which a state can carry."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Op, Reduce
from torch_kband.formula.outputs import substituted
from torch_kband.lower.frame import dot_sides
from torch_kband.lower.mask import Band, find_mask, inside
from torch_kband.lower.pairwise import Pairwise, Running, Sweep

MAX_TERMS = 4


class NotFactorisable(Exception):
    pass


@dataclass(frozen=True)
class Term:
    """where(row_live & column_live, row * column * dot * ratio * base ** steps * exp(logs), 0)

    The logs are gap + row_log + column_log, and the sum of log_step[t] over column < t <= row.
    """

    row: Expr = build.ONE
    column: Expr = build.ONE
    row_live: Expr = build.TRUE
    column_live: Expr = build.TRUE
    dot: Reduce | None = None
    power: tuple[Expr, Expr] | None = None  # base and steps, which is row - column plus a constant
    ratio: Expr = build.ONE  # f(i) / f(j)
    gap: Expr = build.ZERO  # gap(i, j) = gap(i, p) + gap(p, j) for every p
    log_step: Expr = build.ZERO  # at the column's own position
    row_log: Expr = build.ZERO
    column_log: Expr = build.ZERO

    def times(self, other: "Term") -> "Term":
        if (self.dot and other.dot) or (self.power and other.power):
            raise NotFactorisable
        return Term(
            build.mul(self.row, other.row),
            build.mul(self.column, other.column),
            build.all_of([self.row_live, other.row_live]),
            build.all_of([self.column_live, other.column_live]),
            self.dot or other.dot,
            self.power or other.power,
            build.mul(self.ratio, other.ratio),
            build.add(self.gap, other.gap),
            build.add(self.log_step, other.log_step),
            build.add(self.row_log, other.row_log),
            build.add(self.column_log, other.column_log),
        )


@dataclass(frozen=True)
class Recurrent:
    shape: Pairwise
    column: Index
    lag: int | None  # row i sees the columns up to i - lag; None if it sees them all
    terms: dict[Sweep, list[Term]]  # the weights of the columns before a row's own chunk

    @property
    def shift(self) -> int:
        """How far a chunk's columns start before its rows."""
        return 0 if self.lag is None or self.lag == 1 else self.lag


def factorise(shape: Pairwise) -> Recurrent | None:
    column = shape.sweeps[0].column
    masks = [find_mask(shape, [sweep], read_inputs=False) for sweep in shape.sweeps]
    band = masks[0].band
    if any(sweep.column is not column or sweep.keeps_nan for sweep in shape.sweeps):
        return None
    if any(mask.band != band or mask.guards for mask in masks) or max(-band.low, band.high) < math.inf:
        return None
    running = shape.running_in(shape.sweeps)
    if running and band not in (Band(low=0), Band(low=1)):
        return None
    if band.high < math.inf:
        return factorise(_mirrored(shape, column))
    lag = None if band == Band() else int(band.low)
    earlier = band if lag is None else Band(low=1 if lag in (0, 1) else lag + 1)
    try:
        reader = _Terms(
            shape.row, column, lag is not None, {each.result: _log_step(each, shape.row) for each in running}
        )
        terms = {sweep: reader.of(sweep, inside(sweep.weight, earlier, shape.row, column)) for sweep in shape.sweeps}
    except NotFactorisable:
        return None
    return Recurrent(shape, column, lag, terms)


def _log_step(running: Running, row: Index) -> Expr:
    """x such that the running sum is that of x[t] over column < t <= row."""
    column = running.column
    before, after = (inside(running.term, band, row, column) for band in (Band(low=1), Band(high=0)))
    if (running.op, running.reverse, after) != ("sum", True, build.ZERO) or row in before.free or before.names():
        raise NotFactorisable
    step = rewrite.substitute(before, {column: integers.shifted(column, -1)})
    return build.where(integers.at_least(column, Const(1)), step, build.ZERO)


def _mirrored(shape: Pairwise, column: Index) -> Pairwise:
    """Rows that see later columns see earlier ones once both are counted from the end."""
    flips: dict[Index, Expr] = {index: integers.mirrored(index, index.extent) for index in (shape.row, column)}
    sweeps = tuple(
        replace(s, weight=rewrite.substitute(s.weight, flips), value=s.value and rewrite.substitute(s.value, flips))
        for s in shape.sweeps
    )
    return replace(shape, sweeps=sweeps, outputs=substituted(shape.outputs, flips))


class _Terms:
    def __init__(self, row: Index, column: Index, ordered: bool, log_steps: Mapping[Expr, Expr]) -> None:
        self.row, self.column, self.ordered, self.log_steps = row, column, ordered, log_steps

    def of(self, sweep: Sweep, weight: Expr) -> list[Term]:
        terms = self._expand(weight) if sweep.op == "sum" else [self._exponential(weight)]
        terms = [term if term.row_live is term.column_live is build.TRUE else self._apart(term) for term in terms]
        for term in terms:
            known_early = (
                term.column,
                term.column_live,
                term.column_log,
                term.gap,
                term.ratio,
                sweep.value or build.ONE,
            )
            if any(expr.names() for expr in (*known_early, term.dot or build.ONE, *(term.power or ()))):
                raise NotFactorisable  # the state would need a row's result
            is_product = term.power is not None or term.ratio is not build.ONE
            if is_product and {term.gap, term.log_step, term.column_log} != {build.ZERO}:
                raise NotFactorisable  # one could hide the other's underflow
        return terms

    def _apart(self, term: Term) -> Term:
        """f(i) - f(j) as two exponents. A gap is measured through any position, and f may be junk at a masked one."""
        parts = rewrite.terms(term.gap)
        rows, columns = ([part for part in parts if index not in part.free] for index in (self.column, self.row))
        gap = rewrite.total(part for part in parts if part not in rows + columns)
        if any(self.column in load.free for load in gap.loads()) or term.ratio is not build.ONE:
            raise NotFactorisable
        return replace(term, gap=gap).times(Term(row_log=rewrite.total(rows), column_log=rewrite.total(columns)))

    def _expand(self, expr: Expr) -> list[Term]:
        row, column = self.row, self.column
        match expr:
            case Op("exp", (exponent,)) if column in expr.free:
                return [self._exponential(exponent)]
            case _ if column not in expr.free:
                return [Term(row=expr)]
            case _ if row not in expr.free:
                return [Term(column=expr)]
            case Op("mul", (left, right)):
                return self._few([a.times(b) for a in self._expand(left) for b in self._expand(right)])
            case Op("div", (left, right)) if self.ordered and self._are_ends(left, right):
                return [Term(ratio=expr)]
            case Op("div", (left, right)) if not {row, column} <= right.free:
                (divisor,) = self._expand(build.div(build.ONE, right))
                return [term.times(divisor) for term in self._expand(left)]
            case Op("add" | "sub"):
                return self._few([term for part in rewrite.terms(expr) for term in self._expand(part)])
            case Op("where", (condition, then, build.ZERO)):
                return [term.times(self._condition(condition)) for term in self._expand(then)]
            case Op("pow", (base, Op("float", (steps,)))) if self.ordered and base.free.isdisjoint({row, column}):
                if (integers.distance(steps, row, column) or (0,))[0] == 1:
                    return [Term(power=(base, steps))]
            case Reduce("sum") if dot_sides(rewrite.opened(expr)[1], row, column):
                return [Term(dot=expr)]
        raise NotFactorisable

    def _are_ends(self, first: Expr, second: Expr) -> bool:
        """Whether they are one function, of the row and of the column in either order."""
        pairs = ((a, b) for a, b in ((first, second), (second, first)) if self.column not in a.free)
        return any(rewrite.substitute(a, {self.row: self.column}) is b for a, b in pairs)

    @staticmethod
    def _few(terms: list[Term]) -> list[Term]:
        if len(terms) > MAX_TERMS:
            raise NotFactorisable
        return terms

    def _condition(self, condition: Expr) -> Term:
        parts = condition.args if isinstance(condition, Op) and condition.name == "and" else (condition,)
        if any({self.row, self.column} <= part.free for part in parts):
            raise NotFactorisable
        column_live = build.all_of(part for part in parts if self.column in part.free)
        return Term(row_live=build.all_of(p for p in parts if self.column not in p.free), column_live=column_live)

    def _exponential(self, exponent: Expr) -> Term:
        """exp(exponent) as a term."""
        row, column, result = self.row, self.column, Term()
        rows, columns = [], []
        for part in rewrite.terms(exponent):
            factor, rest = build.constant_factor(part)
            match rest:
                case _ if column not in part.free:
                    rows.append(part)
                case _ if row not in part.free:
                    columns.append(part)
                case _ if rest in self.log_steps:
                    result = result.times(Term(log_step=build.scale(factor, self.log_steps[rest])))
                case Op("where", (condition, then, build.MINUS_INFINITY)) if factor > 0:
                    result = result.times(self._condition(condition)).times(
                        self._exponential(build.scale(factor, then))
                    )
                case _:
                    result = result.times(self._linear_in_distance(part))
        gaps = []
        for part in list(rows) if self.ordered else ():  # f(i) - f(j)
            opposite = build.scale(-1, rewrite.substitute(part, {row: column}))
            if opposite in columns and not part.names():
                rows.remove(part)
                columns.remove(opposite)
                factor, rest = build.constant_factor(part)
                gaps.append(build.scale(factor, build.sub(rest, rewrite.substitute(rest, {row: column}))))
        logs = Term(gap=rewrite.total(gaps), row_log=rewrite.total(rows), column_log=rewrite.total(columns))
        return result.times(logs)

    def _linear_in_distance(self, part: Expr) -> Term:
        """rate * (row - column + constant), or rate * (f(row) - f(column))"""
        row, column = self.row, self.column
        factors = rewrite.factors(part)
        varying = [factor for factor in factors if not factor.free.isdisjoint({row, column})]
        rate = rewrite.product(factor for factor in factors if factor not in varying)
        match varying:
            case [Op("float", (steps,))] if self.ordered and (found := integers.distance(steps, row, column)):
                offset = found[1]
                gap = build.mul(rate, build.cast(integers.shifted(steps, -offset), "float"))
                return Term(gap=gap, row_log=build.scale(offset, rate))
            case [Op("sub", (a, b))] if self.ordered and self._are_ends(a, b):
                return Term(gap=part)
        raise NotFactorisable
