"""Which entries of the score matrix can matter, read from the weights themselves."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.functions import KEEP_ZERO
from torch_kband.formula.nodes import Const, Expr, Index, Op
from torch_kband.lower.pairwise import Pairwise, Sweep, split_shift

# A score filled with FILL or less, or lowered by FAINT or more, has no weight beside one above STARVED.
FILL, FAINT, STARVED = -9e3, -6e4, -4e3
# A loaded term may be no fill at all, but a squared norm that the dot product cancels. Only float16 stops at FAINT.
LOADED_FAINT = -1e8


@dataclass(frozen=True)
class Band:
    """The values of row - column, ends included."""

    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Mask:
    live: Expr  # false only where an entry changes no result; cheap to compute
    band: Band
    guards: tuple[Expr, ...]  # if one of these is under STARVED in a row, its faint entries count after all


def find_mask(shape: Pairwise, sweeps: Iterable[Sweep], read_inputs: bool) -> Mask:
    """The mask of sweeps along one column index. Only with `read_inputs` can loaded values empty an entry."""
    sweeps = list(sweeps)
    reader = _Support(sweeps[0].column, read_inputs)
    parts = [reader.nonzero(s.weight) if s.op == "sum" else reader.guarded(s.weight, s.result) for s in sweeps]
    for running in shape.running_in(sweeps):
        parts.append(reader.nonzero(running.term) if running.op == "sum" else reader.not_one(running.term))
    live = build.any_of(parts)
    return Mask(live, _band(live, shape.row, sweeps[0].column), tuple(dict.fromkeys(reader.guards)))


def _band(live: Expr, row: Index, column: Index) -> Band:
    match live:
        case Op("and" | "or" as name, parts):
            bands = [_band(part, row, column) for part in parts]
            lowest, highest = (max, min) if name == "and" else (min, max)
            return Band(lowest(band.low for band in bands), highest(band.high for band in bands))
        case Op("nonnegative", (test,)) if found := integers.distance(test, row, column):
            return Band(low=-found[1]) if found[0] > 0 else Band(high=found[1])
    return Band()


def inside(expr: Expr, band: Band, row: Index, column: Index) -> Expr:
    """The expression as it simplifies for the entries in the band."""

    def sign(value: Expr) -> int:
        """1 if it is at least 0 all over the band, -1 if it is below 0, else 0."""
        if not (found := integers.distance(value, row, column)):
            return 0
        ends = [found[0] * end + found[1] for end in (band.low, band.high)]
        return 1 if min(ends) >= 0 else -1 if max(ends) < 0 else 0

    def rule(node: Expr, _: Callable[[Expr], Expr]) -> Expr | None:
        match node:
            case Op("nonnegative", (test,)) if sign(test):
                return Const(sign(test) > 0)
            case Op("abs", (value,)) if value.kind == "int" and sign(value):
                return integers.affine([(value, sign(value))])
            case Op("maximum" | "minimum" as name, (a, b)) if a.kind == "int" and (order := sign(build.sub(a, b))):
                return a if (order > 0) == (name == "maximum") else b
        return None if {row, column} <= node.free else node

    return rewrite.transform(expr, rule)


class _Support:
    def __init__(self, column: Index, read_inputs: bool) -> None:
        self.column, self.read_inputs = column, read_inputs
        self.guards: list[Expr] = []
        self._faint = False
        self._nonzero: dict[Expr, Expr] = {}

    def _is_cheap(self, expr: Expr) -> bool:
        if expr.depth or expr.names():
            return False
        return all(self.read_inputs and not load.tensor.is_buffer for load in expr.loads())

    def _cheap_part(self, condition: Expr) -> Expr:
        """A cheap condition that holds wherever this one does."""
        match condition:
            case Op("and" | "or" as name, parts):
                return build.apply(name, *map(self._cheap_part, parts))
        return condition if self._is_cheap(condition) else build.TRUE

    def _either(self, choice: Op, support: Callable[[Expr], Expr]) -> Expr:
        condition, then, otherwise = choice.args
        cases = [(condition, support(then)), (build.negate(condition), support(otherwise))]
        if cases[0][1] is cases[1][1]:
            return cases[0][1]
        return build.any_of(build.all_of([self._cheap_part(case), live]) for case, live in cases)

    def _is_loaded_mask(self, expr: Expr) -> bool:
        return self._is_cheap(expr) and any(self.column in load.free for load in expr.loads())

    def not_one(self, expr: Expr) -> Expr:
        match expr:
            case Op("where" | "join"):
                return self._either(expr, self.not_one)
            case Op("sub" | "add", (build.ONE, change)) | Op("add", (change, build.ONE)):
                return self.nonzero(change)
        return Const(expr is not build.ONE)

    def nonzero(self, expr: Expr) -> Expr:
        if expr not in self._nonzero:
            self._nonzero[expr] = self._find_nonzero(expr)
        return self._nonzero[expr]

    def _find_nonzero(self, expr: Expr) -> Expr:
        match expr:
            case Const(value):
                return Const(value != 0)
            case Op("where" | "join"):
                return self._either(expr, self.nonzero)
            case Op("mul", parts):
                return build.all_of(map(self.nonzero, parts))
            case Op("add" | "sub", parts) if not self._is_loaded_mask(expr):
                return build.any_of(map(self.nonzero, parts))
            case Op(name, (value, *_)) if name == "div" or name in KEEP_ZERO:
                return self.nonzero(value)
            case Op("exp", (exponent,)):
                return self.guarded(*split_shift(exponent, self.column))
            case Op("sigmoid", (value,)):
                return self._above(value, FILL)
            case Op("maximum", (value, build.ZERO)):
                return build.all_of([self.nonzero(value), self._above(value, FILL)])
        return build.cast(expr, "bool") if self._is_loaded_mask(expr) else build.TRUE

    def guarded(self, score: Expr, reference: Expr) -> Expr:
        """Where exp(score - reference) can be more than 0."""
        outer, self._faint = self._faint, False
        live = self._above(score, FILL)
        if self._faint and reference is not build.ZERO:
            self.guards.append(reference)
        self._faint |= outer
        return live

    def _above(self, expr: Expr, limit: float, factor: float = 1.0) -> Expr:
        match expr:
            case Const(value):
                self._faint |= -math.inf < value * factor <= limit
                return Const(not value * factor <= limit)
            case Op("where" | "join"):
                return self._either(expr, lambda branch: self._above(branch, limit, factor))
            case Op("mul", (Const(inner), rest)) if inner > 0:
                return self._above(rest, limit, factor * inner)
            case Op("log", (value,)):
                return self.nonzero(value)
        parts = rewrite.terms(expr)
        # A row's result may be as large as the fill, and cancel it.
        limit = -math.inf if any(part.names() for part in parts) else min(limit, FAINT)
        # Loaded terms can cancel, as the two ends of a running sum do, so they are judged together.
        loaded = [part for part in parts if part.reads_data and not part.depth]
        if any(abs(build.constant_factor(part)[0]) > -STARVED for part in loaded):  # as in (mask - 1) * 1e9
            loaded = [part for part in parts if not part.depth]
            parts = [part for part in parts if part.depth]
        others = [part for part in parts if part not in loaded or not self._is_loaded_mask(part)]
        found = [self._above(part, limit, factor) for part in others if part is not expr and not _is_plain(part)]
        if self._is_loaded_mask(bias := rewrite.total(loaded)):
            if all(load.precision != torch.float16 for load in bias.loads()):
                limit = min(limit, LOADED_FAINT)
            self._faint = True
            found.append(build.negate(build.apply("le", bias, Const(limit / factor))))
        return build.all_of(found)


def _is_plain(term: Expr) -> bool:
    """Whether a term of a sum holds no constant or choice that could empty an entry by itself."""
    rest = build.constant_factor(term)[1]
    return not (isinstance(term, Const) or (isinstance(rest, Op) and rest.name in ("where", "join", "log")))
