"""Expressions that are affine in one state S[key, value], in a normal form. Anything else is `Unsupported`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, reduce

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.build import ONE, ZERO
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Op, Reduce
from torch_kband.lower.matrix.separation import separate, split, unrolled

_NOT_AFFINE = "the step is not affine in the state"


@dataclass(frozen=True)
class Vector:
    """constant[value] + the sum over keys of read[key] * S[key, value]"""

    constant: Expr = ZERO
    read: Expr = ZERO

    def combined(self, other: "Vector", combine: Callable[[Expr, Expr], Expr]) -> "Vector":
        return Vector(combine(self.constant, other.constant), combine(self.read, other.read))

    def times(self, factor: Expr) -> "Vector":
        return Vector(build.mul(factor, self.constant), build.mul(factor, self.read))


@dataclass(frozen=True)
class Matrix:
    """diagonal[key] * S[key, value] + the outer product of each key with its vector"""

    diagonal: Expr = ZERO
    writes: Mapping[Expr, Vector] = field(default_factory=dict)


class Algebra:
    def __init__(self, state: Load, key: Index, value: Index | None, reads_state: Callable[[Expr], bool]) -> None:
        self._state, self._key, self._value, self._reads_state = state, key, value, reads_state
        self.matrix = cache(self._matrix)

    def summed(self, matrix: Matrix) -> Vector:
        """Along the key index."""
        total = Vector(read=matrix.diagonal)
        for key, vector in matrix.writes.items():
            total = total.combined(vector.times(rewrite.reduce("sum", self._key, key)), build.add)
        return total

    def _matrix(self, expr: Expr) -> Matrix:
        if expr is self._state:
            return Matrix(ONE)
        if not self._reads_state(expr):
            return self._scaled(self._outer([(ONE, Vector(ONE))]), expr)
        match expr:
            case Op("add" | "sub" as name, (left, right)):
                return self._sum([self.matrix(left), self._scaled(self.matrix(right), _SIGNS[name])])
            case Op("mul", (factor, rest)) if not self._reads_state(factor):
                return self._scaled(self.matrix(rest), factor)
            case Op("mul", (rest, factor)) if not self._reads_state(factor):
                return self._scaled(self.matrix(rest), factor)
            case Op("div", (rest, divisor)) if not self._reads_state(divisor):
                return self._scaled(self.matrix(rest), build.div(ONE, divisor))
            case Op("where" | "join", (condition, then, otherwise)):
                if not self._reads_state(condition) and self._value not in condition.free:
                    return self._chosen(condition, self.matrix(then), self.matrix(otherwise))
            case Reduce() if term := along_keys(expr, self._key, self._state):
                return self._outer([(ONE, self.summed(self.matrix(term)))])
            case Reduce() if total := unrolled(expr, self._key):
                return self.matrix(total)
            case Reduce("sum", index) if index.extent == self._key.extent and self._key in expr.free:
                return self._product(expr)
        raise Unsupported(_NOT_AFFINE)

    def _outer(self, writes: Iterable[tuple[Expr, Vector]], diagonal: Expr = ZERO) -> Matrix:
        """Factors that are the same for every key go to the vector, so that writes along one key merge."""
        merged: dict[Expr, Vector] = {}
        for key, vector in writes:
            factor, key = split(key, self._key)
            merged[key] = merged.get(key, Vector()).combined(vector.times(factor), build.add)
        return Matrix(diagonal, {key: vector for key, vector in merged.items() if vector != Vector()})

    def _sum(self, parts: list[Matrix]) -> Matrix:
        diagonal = reduce(build.add, (part.diagonal for part in parts))
        return self._outer((write for part in parts for write in part.writes.items()), diagonal)

    def _scaled(self, matrix: Matrix, factor: Expr) -> Matrix:
        sides = separate(factor, self._key, self._value)
        is_live = matrix.diagonal is not ZERO or any(vector.read is not ZERO for vector in matrix.writes.values())
        if sides.diagonal is not ZERO or (is_live and self._value in factor.free):
            raise Unsupported("the state's decay differs between its value channels")
        writes = (
            (build.mul(left, key), vector.times(right))
            for left, right in sides.pairs
            for key, vector in matrix.writes.items()
        )
        return self._outer(writes, build.mul(factor, matrix.diagonal))

    def _chosen(self, condition: Expr, then: Matrix, otherwise: Matrix) -> Matrix:
        """By choices, not by factors of 0 and 1: what a mask hides may be NaN."""
        writes = []
        for own, other, holds in ((then, otherwise, condition), (otherwise, then, build.negate(condition))):
            for key, vector in own.writes.items():
                if self._key in holds.free or key not in other.writes:
                    key = build.where(holds, key, ZERO)
                if self._key not in holds.free:
                    vector = Vector(build.where(holds, vector.constant, ZERO), build.where(holds, vector.read, ZERO))
                writes.append((key, vector))
        return self._outer(writes, build.where(condition, then.diagonal, otherwise.diagonal))

    def _product(self, fold: Reduce) -> Matrix:
        """A whole transition matrix times the state."""
        key, (inner, body) = self._key, rewrite.opened(fold)
        rest, transition = split(body, key)
        if self._reads_state(transition) or self._value in transition.free:
            raise Unsupported(_NOT_AFFINE)
        sides, operand = separate(transition, key, inner), self.matrix(rewrite.moved(rest, {inner: key}))
        reads = (
            (left, self.summed(self._scaled(operand, rewrite.moved(right, {inner: key}))))
            for left, right in sides.pairs
        )
        return self._sum([self._scaled(operand, sides.diagonal), self._outer(reads)])


def along_keys(fold: Reduce, key: Index, state: Load) -> Expr | None:
    """The term of a sum as one over all keys. A sum covers only a stretch of them where tensors were concatenated."""
    if fold.op != "sum" or key in fold.free or fold.index.extent > key.extent:
        return None
    if fold.index.extent == key.extent:
        return rewrite.opened(fold, key)[1]
    (index, body), dim = rewrite.opened(fold), state.indices.index(key)
    for load in (load for load in body.loads() if load.tensor == state.tensor):
        coefficients, first = integers.linear_parts(load.indices[dim])
        if coefficients == {index: 1} and 0 <= first <= key.extent - index.extent:
            position = integers.shifted(key, -first)
            inside = build.all_of(integers.within(position, index.extent))
            return build.where(inside, rewrite.substitute(body, {index: position}), ZERO)
    return None


_SIGNS = {"add": ONE, "sub": build.scale(-1, ONE)}
