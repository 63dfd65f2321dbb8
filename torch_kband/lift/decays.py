"""Decays written as a quotient: exp(A) * cumsum(b * exp(-A)), with A = cumsum(a), is h = exp(a) * h + b.

So are P * cumsum(b / P) with P = cumprod(a), the same with powers of the position, and A + logcumsumexp(b - A) or a
running maximum in its place. The step has no intermediate that grows with time, so it neither overflows nor cancels.

A total is rewritten only if every reader undoes its growth by an explicit factor. Then the new state is a value that
the formula computes anyway, and cannot leave the range of float32 where the formula does not. Growth that cancels in
a quotient of two totals stays as written: both could decay to zero.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Fold, Index, Load, Op, Output, Reduce
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lift.totals import NEUTRAL, Total


class _Source(NamedTuple):
    """A multiple of a running sum or of the position. As a factor: a base to that power, or a running product."""

    counter: Expr
    weight: Expr = build.ONE
    base: Expr | None = None  # None for e


Growth = dict[_Source, float]  # how many times each counts


class _NotUndone(Exception):
    pass


def with_decays(time: Index, totals: list[Total], outputs: Sequence[Output], finals: Sequence[Output]) -> Recurrence:
    results = [*outputs, *finals]
    for number in range(len(totals)):
        try:
            rewriter = _Rewriter(time, totals, totals[number])
            read = rewriter.reader()
            totals, results = (
                [
                    rewriter.new if n == number else replace(x, term=read(x.term), decay=x.decay and read(x.decay))
                    for n, x in enumerate(totals)
                ],
                [Output(x.target, read(x.value)) for x in results],
            )
        except _NotUndone:
            continue
    form = Recurrence(time, tuple(x.carry for x in totals), (*results[: len(outputs)],), (*results[len(outputs) :],))
    needed = form.carries_behind(result.value for result in results)
    return replace(form, carries=tuple(carry for carry in form.carries if carry in needed))


def _merged(parts: Iterable[Growth | None], times: float = 1.0) -> Growth:
    found: Growth = defaultdict(float)
    for part in parts:
        for source, count in (part or {}).items():
            found[source] += times * count
    return {source: count for source, count in found.items() if count}


class _Rewriter:
    """Of one total. Raises `_NotUndone` if it has to stay as written."""

    def __init__(self, time: Index, totals: Sequence[Total], total: Total) -> None:
        self.time, self.total, self.is_sum = time, total, total.op == "add"
        self.owners = {tensor: x for x in totals for tensor in (x.before.tensor, x.after)}
        self.growing, term = self._pulled(total.term)
        growth = self._growth(self.growing)
        loads = [source.counter for source in growth if isinstance(source.counter, Load)]
        if total.op == "mul" or not growth or any(load.tensor != self.owners[load.tensor].after for load in loads):
            raise _NotUndone
        steps = [self._step(source, -count) for source, count in growth.items()]
        self.new = replace(total, term=term, decay=rewrite.product(steps) if self.is_sum else rewrite.total(steps))

    def _varies(self, expr: Expr) -> bool:
        return self.time in expr.free or any(load.tensor in self.owners for load in expr.loads())

    def _is_plain(self, expr: Expr, op: str) -> bool:
        """Whether it reads a total of that kind, which has no decay itself."""
        owner = self.owners.get(expr.tensor) if isinstance(expr, Load) else None
        if not owner or any(map(self._varies, expr.children)):
            return False
        return owner.op == op and owner.decay is None and owner is not self.total

    def _as_term(self, expr: Expr) -> Growth | None:
        """None unless it is growth and nothing else."""
        found: list[Growth] = []
        for term in rewrite.terms(expr):
            count, rest = build.constant_factor(term)
            parts = rewrite.factors(rest)
            weight = rewrite.product(part for part in parts if not self._varies(part))
            match list(filter(self._varies, parts)):
                case [Op("float", (whole,)) as counter] if integers.linear_parts(whole)[0].keys() == {self.time}:
                    found.append({_Source(counter, weight): count})
                case [counter] if self._is_plain(counter, "add"):
                    found.append({_Source(counter, weight): count})
                case _:
                    return None
        return _merged(found)

    def _as_factor(self, expr: Expr) -> Growth | None:
        match expr:
            case Op("exp", (exponent,)):
                return self._as_term(exponent)
            case Op("pow", (base, exponent)) if not self._varies(base):
                return {x._replace(base=base): count for x, count in (self._as_term(exponent) or {}).items()}
            case Op("div", (Const(1.0), divisor)):
                return _merged([self._as_factor(divisor)], -1)
        return {_Source(expr): 1.0} if self._is_plain(expr, "mul") else None

    def _growth(self, parts: Iterable[Expr], times: float = 1.0) -> Growth:
        return _merged(map(self._as_factor if self.is_sum else self._as_term, parts), times)

    def _pulled(self, term: Expr) -> tuple[list[Expr], Expr]:
        """The factors or summands of a term that grow with time, and the rest of it."""
        match term:
            case Op("where" | "join", (condition, then, fill)) if fill is NEUTRAL[self.total.op]:
                growing, rest = self._pulled(then)
                return growing, build.where(condition, rest, fill)
        if not self.is_sum:
            parts = rewrite.terms(term)
            return [x for x in parts if self._as_term(x)], rewrite.total(x for x in parts if not self._as_term(x))
        parts = [piece for factor in rewrite.factors(term) for piece in self._split_exponential(factor)]
        return [x for x in parts if self._as_factor(x)], rewrite.product(x for x in parts if not self._as_factor(x))

    def _split_exponential(self, factor: Expr) -> list[Expr]:
        if not (isinstance(factor, Op) and factor.name == "exp"):
            return [factor]
        parts = rewrite.terms(factor.args[0])
        groups = [x for x in parts if self._as_term(x)], [x for x in parts if not self._as_term(x)]
        return [build.exp(rewrite.total(group)) for group in groups] if all(groups) else [factor]

    def _step(self, source: _Source, count: float) -> Expr:
        """What one step adds to so many of the source, or multiplies them by."""
        if isinstance(source.counter, Load):
            owner = self.owners[source.counter.tensor]
            change = owner.carry.at(owner.term, source.counter)
            if owner.op == "mul":
                return build.apply("pow", change, Const(count))
        else:
            change = Const(float(integers.linear_parts(source.counter.children[0])[0][self.time]))
        change = build.scale(count, build.mul(source.weight, change))
        if not self.is_sum:
            return change
        return build.apply("pow", source.base, change) if source.base else build.exp(change)

    def _a_step_earlier(self, counter: Expr) -> Expr:
        if isinstance(counter, Load):
            return Load(self.owners[counter.tensor].before.tensor, counter.indices, counter.precision)
        return rewrite.substitute(counter, {self.time: integers.shifted(self.time, -1)})

    def _undone(self, load: Load, by: Growth) -> Expr:
        """A read of the total, together with this growth, as a read of the new state."""
        carry = self.new.carry
        wanted = self._growth((carry.at(part, load) for part in self.growing), -1)
        if load.tensor == carry.after:
            if by == wanted:
                return load
        elif by == wanted and self.new.decay:
            return self.new.decayed(load, carry.at(self.new.decay, load))
        elif by == {x._replace(counter=self._a_step_earlier(x.counter)): count for x, count in wanted.items()}:
            return load
        raise _NotUndone

    def _reads(self, expr: Expr) -> bool:
        return any(self.owners.get(load.tensor) is self.total for load in expr.loads())

    def reader(self) -> Callable[[Expr], Expr]:
        """A function that makes an expression read the new state."""
        scaled = cache(lambda expr, factors: self._scaled(expr, factors, scaled))
        return (lambda x: scaled(x, ())) if self.is_sum else (lambda x: rewrite.transform_opened(x, self._shifted))

    def _shifted(self, node: Expr, visit: rewrite.Visit) -> Expr | None:
        if not self._reads(node):
            return node
        parts = rewrite.terms(node)
        own = [x for x in parts if isinstance(build.constant_factor(x)[1], Load) and self._reads(x)]
        if not own:
            return None
        count, load = build.constant_factor(own[0])
        if (
            len(own) > 1
            or not isinstance(load, Load)
            or load.tensor not in (self.total.after, self.total.before.tensor)
        ):
            raise _NotUndone
        value = build.scale(count, self._undone(load, self._growth(parts, 1 / count)))
        return rewrite.total(value if x is own[0] else visit(x) for x in parts if not self._as_term(x))

    def _scaled(self, expr: Expr, factors: tuple[Expr, ...], inner: Callable[[Expr, tuple[Expr, ...]], Expr]) -> Expr:
        """The expression times these growing factors, which move inward until they meet the total."""
        if not self._reads(expr):
            return rewrite.product([expr, *factors]) if factors else expr
        match expr:
            case Load(tensor) if self.owners.get(tensor) is self.total:
                return self._undone(expr, self._growth(factors))
            case Op("add" | "sub" as name, sides):
                return build.apply(name, *(inner(side, factors) for side in sides))
            case Op("where" | "join" as name, (condition, *sides)):
                return build.apply(name, inner(condition, ()), *(inner(side, factors) for side in sides))
            case Reduce("sum", index):
                index, body = rewrite.opened(expr, rewrite.fresh_index(index.extent, [expr, *factors]))
                return rewrite.reduce("sum", index, inner(body, factors))
        parts = rewrite.factors(expr)
        reading = list(filter(self._reads, parts))
        if len(parts) > 1 and len(reading) == 1 and reading[0].children[:1] != (build.ONE,):
            growing = tuple(filter(self._as_factor, parts))
            value = inner(reading[0], (*factors, *growing))
            return rewrite.product(value if part is reading[0] else part for part in parts if part not in growing)
        if factors:
            raise _NotUndone
        if isinstance(expr, Fold):
            return rewrite.refolded(expr, lambda child: inner(child, ()))
        return rewrite.rebuilt(expr, lambda child: inner(child, ()))
