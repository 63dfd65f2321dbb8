"""Ending a trip over the columns once a running sum or product has brought all further weights to exactly 0."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import torch

from torch_kband.formula import build, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.float_bounds import UNDERFLOW, FloatBounds, Unknown
from torch_kband.formula.nodes import Expr, Index, Load, Named
from torch_kband.lower.columns import Stretch
from torch_kband.lower.frame import COLUMN, MAX_FEATURES, Frame, Place, State, block_of
from torch_kband.lower.pairwise import Pairwise, Running, Sweep, buffered
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_PARTS, _COLUMNS = Index("part", 16), Axis(COLUMN, "c", 64)


@dataclass(frozen=True)
class Fading:
    """Once sign * the carry of `running` is at most `limit`, it stays so, and every weight is 0."""

    running: Running
    sign: float
    limit: float


def find_fading(shape: Pairwise, sweeps: Sequence[Sweep], simplify: Callable[[Expr], Expr]) -> Fading | None:
    """For the columns on which `simplify` holds, and while all that they load is finite."""
    if any(sweep.op != "sum" for sweep in sweeps) or _magnitude(shape, sweeps) is None:
        return None
    match shape.running_in(sweeps):
        case [running]:
            summands = tuple(build.mul(simplify(sweep.weight), sweep.value or build.ONE) for sweep in sweeps)
            return _proven(running, simplify(running.term), summands)
    return None


@lru_cache(maxsize=64)  # every schedule asks again
def _proven(running: Running, term: Expr, summands: tuple[Expr, ...]) -> Fading | None:
    carry = Named("carry", (running.column,))
    continued: dict[Expr, Expr] = {running.result: build.apply("add" if running.op == "sum" else "mul", term, carry)}
    with suppress(Unknown, Unsupported):
        for fading in _candidates(running, *FloatBounds(running.column).of(term)):
            ends = (fading.sign * fading.limit, -fading.sign * math.inf if running.op == "sum" else 0.0)
            bounds = FloatBounds(running.column, {carry: (min(ends), max(ends))})
            if all(bounds.of(rewrite.replace(summand, continued)) == (0, 0) for summand in summands):
                return fading
    return None


def _candidates(running: Running, low: float, high: float) -> list[Fading]:
    """For terms in this range, the earliest first. A formula that shrinks its sum before `exp` needs a later one."""
    if running.op == "prod":
        return [Fading(running, 1.0, 0.0)] if low >= 0 and high <= 1 else []
    signs = [1.0] if high <= 0 else [-1.0] if low >= 0 else []
    return [Fading(running, sign, (UNDERFLOW - 1) * times) for sign in signs for times in (1, 1.5, 2, 4, 8)]


def _magnitude(shape: Pairwise, sweeps: Sequence[Sweep]) -> Expr | None:
    """For each column, a sum that is finite only if all that it loads is. None if no tile can hold that."""
    column, sizes = sweeps[0].column, []
    exprs = [x.term for x in shape.running_in(sweeps)] + [build.mul(x.weight, x.value or build.ONE) for x in sweeps]
    for load in dict.fromkeys(load for expr in exprs for load in expr.loads()):
        if load.kind == "float" and column in load.free:
            features = load.free - {column, *shape.batch}
            if shape.row in features or len(features) > 1 or any(x.extent > MAX_FEATURES for x in features):
                return None
            size = build.apply("abs", load)
            sizes.append(rewrite.reduce("sum", next(iter(features)), size) if features else size)
    return rewrite.total(sizes)


class EarlyStop:
    """A NaN or an infinity reaches a result through a weight of 0 too, so a first function looks for them."""

    def __init__(self, draft: KernelDraft, shape: Pairwise, sweeps: Sequence[Sweep]) -> None:
        self._shape, self._sweeps = shape, sweeps
        self._magnitudes = self._write_magnitudes(draft)

    def tests(self, frame: Frame, stretches: Sequence[Stretch]) -> list[Callable[[State], Value] | None]:
        """For each stretch, in the order of the walk: whether the rest of it can be left out. Edges get no test."""
        found = [find_fading(self._shape, self._sweeps, stretch.simplify) for stretch in stretches]
        inner = next((n for n, stretch in enumerate(stretches) if stretch.whole), 0)
        fading = found[inner]
        # Later stretches go on from a carry that lacks the skipped terms, so their weights must be 0 too.
        if fading is None or any(other != fading for other in found[inner:]):
            return [None] * len(stretches)
        tiles, row, axis = frame.tiles, self._shape.row, Axis(COLUMN, "part", _PARTS.extent)
        size = tiles.reduce("sum", frame.at(_PARTS, Place(axis=axis))(self._magnitudes), axis)
        is_finite = named(tiles("lt", size, math.inf), "is_finite")

        def has_faded(state: State) -> Value:
            carry = tiles("mul", fading.sign, state[fading.running.result.name])
            live = tiles.masked(frame.places[row].valid, tiles("where", tiles("le", carry, fading.limit), 0, 1), 0)
            most = tiles.reduce("max", tiles.broadcast(live, frame.axes([row])), frame.axis(row))
            return named(tiles("and", is_finite, tiles("eq", most, 0)), "has_faded")

        return [has_faded if n == inner else None for n in range(len(stretches))]

    def _write_magnitudes(self, draft: KernelDraft) -> Load:
        column, size, total = self._sweeps[0].column, _magnitude(self._shape, self._sweeps), Named("total", ())
        assert size is not None
        batch = [index for index in self._shape.batch if index in size.free]
        stage = buffered(draft.unused_name("magnitudes"), (*batch, _PARTS), total, torch.float32)
        writer = Writer(draft)
        tiles, numbers = writer.tiles, writer.spread([(index, 1) for index in (_PARTS, *reversed(batch))])
        frame = Frame(writer, {index: Place(number) for index, number in numbers.items()})

        def step(start: Value, state: State) -> State:
            block = frame.at(column, block_of(writer, column, _COLUMNS, start))
            return {"sizes": tiles("add", state["sizes"], block.padded(size, column, 0.0))}

        stride = _COLUMNS.size * _PARTS.extent
        span = (tiles("mul", numbers[_PARTS], _COLUMNS.size), writer.length(column), stride)
        sizes = tiles.loop("j0", span, {"sizes": tiles.broadcast(0.0, (_COLUMNS,))}, step, cdiv(column.extent, stride))
        frame.knowing({total: tiles.reduce("sum", sizes["sizes"], _COLUMNS)}).store(stage)
        draft.add_stage_buffer(stage)
        writer.finish(f"fill_{stage.target.tensor.name}", "These sums are finite only if every column is.")
        return stage.target
