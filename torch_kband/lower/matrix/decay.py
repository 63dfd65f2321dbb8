"""What a state's decay does within one chunk: to reads from the chunk's start, between steps, and up to its end.

A product of gates is never taken as a quotient of two others unless both were found to lie in a safe range.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from torch_kband.formula import build, rewrite
from torch_kband.formula.build import ONE, ZERO
from torch_kband.formula.nodes import Const, Expr, Op
from torch_kband.lower.elementary import LOG2_E
from torch_kband.lower.frame import State
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.form import Read
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

_GONE = -200.0  # a power of two that is 0 in float32; sums of lower ones would swallow their neighbours
_MOST_GROWTH = 1 / 8  # in one chunk
_SAFE = 2.0**63  # for a product of gates and its inverse; it leaves as much for the keys and queries themselves


@dataclass(frozen=True)
class Scaled:
    """A tile over steps and keys, times a factor for each step. An expression stands for its plain tile."""

    tile: Value | Expr
    factor: Value | None = None


def logarithm(decay: Expr) -> tuple[Expr, Expr]:
    """(g, rest) with decay = exp(g) * rest."""
    logs, rest = [], []
    for factor in rewrite.factors(decay):
        match factor:
            case Op("exp", (log,)):
                logs.append(log)
            case Const(value) if value > 0:
                logs.append(Const(math.log(value)))
            case _:
                rest.append(factor)
    return rewrite.total(logs), rewrite.product(rest)


class Decay:
    """None at all."""

    def __init__(self, chunk: Chunk, gate: Expr) -> None:
        self.chunk, self.tiles, self.gate = chunk, chunk.tiles, gate

    @property
    def fade(self) -> Value | None:
        """Over the whole chunk."""
        return None

    def reading(self, read: Read) -> Scaled:
        return Scaled(read.query)

    def writing(self, key: Expr) -> Scaled:
        return Scaled(key)

    def pairs(self, read: Read, key: Expr) -> Value:
        """What each step reads of each step's key. Entries for later keys may hold anything."""
        return self.chunk.pairs(self.chunk.keyed(read.query), self.chunk.keyed(key))


class SharedDecay(Decay):
    """One gate for all keys, as differences of summed logarithms with the signs apart. It holds for every value."""

    @cached_property
    def _logs(self) -> tuple[Value, Value | None]:
        tiles, (log, rest) = self.tiles, logarithm(self.gate)
        logs, signs = tiles("mul", LOG2_E, self.chunk.stepwise(log)), None
        if rest is not ONE:
            plain = self.chunk.stepwise(rest, fill=1.0)
            logs = tiles("add", logs, tiles("log2", tiles("abs", plain)))
            signs = tiles("where", tiles("lt", plain, 0.0), -1.0, 1.0)
        logs = tiles("maximum_or_nan", logs, _GONE)
        # After a reset the sums are large, and float32 then keeps too few digits of their differences for most uses.
        return named(tiles.cast(logs, "float32" if self.chunk.is_coarse else "float64"), "log_gates"), signs

    def _so_far(self, inclusive: bool = True) -> tuple[Value, Value | None]:
        tiles, rows, (logs, signs) = self.tiles, self.chunk.rows, self._logs
        total, sign = tiles.scan("sum", logs, rows, False), signs and tiles.scan("prod", signs, rows, False)
        if inclusive:
            return named(total, "log_decay"), sign
        return tiles("sub", total, logs), sign and signs and tiles("mul", sign, signs)

    def _power(self, log: Value, *signs: Value | None) -> Value:
        return self.chunk.times(self.tiles("exp2", self.tiles.cast(log, "float32")), *signs)

    @cached_property
    def _whole(self) -> tuple[Value, Value | None]:
        total, sign = self._so_far()
        return self.chunk.last(total), sign and self.chunk.last(sign)

    @property
    def fade(self) -> Value:
        return self._power(*self._whole)

    def reading(self, read: Read) -> Scaled:
        return Scaled(read.query, self._power(*self._so_far(read.decayed)))

    def writing(self, key: Expr) -> Scaled:
        (whole, last_sign), (total, sign) = self._whole, self._so_far()
        return Scaled(key, self._power(self.tiles("sub", whole, total), last_sign, sign))

    def pairs(self, read: Read, key: Expr) -> Value:
        gap = self._gap(read)
        return self.tiles("mul", super().pairs(read, key), self._power(*gap))

    def between(self, read: Read) -> Value:
        """From each column's step to each row's. Entries for later columns may hold anything."""
        return self._power(*self._gap(read))

    def _gap(self, read: Read) -> tuple[Value, Value | None, Value | None]:
        tiles, as_columns = self.tiles, self.chunk.as_columns
        (later, later_sign), (earlier, sign) = self._so_far(read.decayed), self._so_far()
        parts = zip(self._in_float32(later), self._in_float32(earlier))
        gap, *corrections = (tiles("sub", row, as_columns(column)) for row, column in parts)
        for correction in corrections:
            gap = tiles("add", gap, correction)
        return gap, later_sign, sign and as_columns(sign)

    def _in_float32(self, log: Value) -> list[Value]:
        tiles, high = self.tiles, self.tiles.cast(log, "float32")
        return [log] if high is log else [high, tiles.cast(tiles("sub", log, tiles.cast(high, "float64")), "float32")]


class QuickDecay(Decay):
    """A gate for each key, as quotients of running products. The chunk is in doubt if they leave the safe range."""

    @cached_property
    def running(self) -> tuple[Value, Value, Value, Value]:
        """The product of the gates up to each step, that without the step's own, its inverse, and the whole."""
        chunk, tiles, (log, rest) = self.chunk, self.tiles, logarithm(self.gate)
        if chunk.schedule.scan_by_dot and rest is ONE:
            logs = tiles("mul", LOG2_E, chunk.keyed(log))
            sums = named(chunk.running_sum(logs), "log_decay")
            exponents = (sums, tiles("sub", sums, logs), tiles("sub", 0.0, sums), tiles.reduce("sum", logs, chunk.rows))
            through, before, inverse, whole = (tiles("exp2", exponent) for exponent in exponents)
            chunk.doubt = chunk.exceeds(_SAFE, through, inverse, already=chunk.doubt)
            return named(through, "decay"), before, inverse, whole
        gates, divide = chunk.keyed(self.gate, fill=1.0), "fast_dividef" if chunk.is_coarse else "div"
        through = named(tiles.scan("prod", gates, chunk.rows, False), "decay")
        inverse = tiles(divide, 1.0, through)
        chunk.doubt = chunk.exceeds(_SAFE, through, inverse, already=chunk.doubt)
        return through, tiles(divide, through, gates), inverse, chunk.last(through)

    @property
    def fade(self) -> Value:
        return self.running[3]

    def _query(self, read: Read) -> Value:
        return self.tiles("mul", self.chunk.keyed(read.query), self.running[0 if read.decayed else 1])

    def _undecayed(self, key: Expr) -> Value:
        return self.tiles("mul", self.chunk.keyed(key), self.running[2])

    def reading(self, read: Read) -> Scaled:
        return Scaled(self._query(read))

    def writing(self, key: Expr) -> Scaled:
        return Scaled(self.tiles("mul", self._undecayed(key), self.fade))

    def pairs(self, read: Read, key: Expr) -> Value:
        return self.chunk.pairs(self._query(read), self._undecayed(key))


class CarefulDecay(Decay):
    """A gate for each key, by products alone. Blocks of 1, 2, 4, ... steps merge in pairs.

    A step in the later block reads one in the earlier through the boundary between them, so the decay is a product up
    to that boundary times one from it on, and each level is one matrix product.
    """

    @cached_property
    def _gates(self) -> Value:
        return named(self.chunk.keyed(self.gate, fill=1.0), "gates")

    def _merged(self, query: Value, key: Value, pairs: Value | None = None) -> dict[str, Value]:
        chunk, tiles = self.chunk, self.tiles

        def merge(level: Value, state: State) -> State:
            merged = merged_blocks(chunk, level, state)
            if pairs:
                across = chunk.pairs(state["query"], state["key"])
                merged["pairs"] = tiles("where", chunk.across_halves(level), across, state["pairs"])
            return merged

        start = {"whole": self._gates, "query": query, "key": key} | ({"pairs": pairs} if pairs else {})
        return tiles.loop("level", (0, chunk.levels, 1), start, merge, chunk.levels)

    @cached_property
    def _plain(self) -> dict[str, Value]:
        ones = self.tiles.broadcast(1.0, self._gates.axes)
        return self._merged(ones, ones)

    def _query(self, read: Read) -> Value:
        return self.chunk.times(self.chunk.keyed(read.query), self._gates if read.decayed else None)

    @property
    def fade(self) -> Value:
        return self.chunk.last(self._plain["whole"])

    def reading(self, read: Read) -> Scaled:
        return Scaled(self.tiles("mul", self._query(read), self._plain["query"]))

    def writing(self, key: Expr) -> Scaled:
        return Scaled(self.tiles("mul", self.chunk.keyed(key), self._plain["key"]))

    def pairs(self, read: Read, key: Expr) -> Value:
        square = (self.chunk.rows, self.chunk.columns)
        own_step = super().pairs(read, key) if read.written else self.tiles.broadcast(0.0, square)
        return self._merged(self._query(read), self.chunk.keyed(key), own_step)["pairs"]


def merged_blocks(chunk: Chunk, level: Value, blocks: State) -> State:
    """Blocks of 1 << level steps, merged in pairs. Queries and keys take on the `whole` decay of the other block."""
    tiles, size = chunk.tiles, chunk.tiles("shift_left", 1, level)
    is_later = tiles("eq", tiles("and", tiles.lanes(chunk.rows), size), size)
    other = tiles.gather(blocks["whole"], chunk.rows, tiles("xor", tiles.lanes(chunk.rows), size))
    return {
        "whole": tiles("mul", blocks["whole"], other),
        "query": tiles("where", is_later, tiles("mul", blocks["query"], other), blocks["query"]),
        "key": tiles("where", is_later, blocks["key"], tiles("mul", blocks["key"], other)),
    }


def watch_growth(chunk: Chunk, gate: Expr) -> None:
    """Gates above 1 swell terms that the writes of a coupled state then have to take back."""
    log, rest = logarithm(gate)
    excess = build.sub(build.apply("abs", gate), ONE) if rest is not ONE else log
    excess = build.apply("maximum", excess, ZERO)
    if excess is not ZERO:
        tile = chunk.keyed(excess) if chunk.form.key in gate.free else chunk.stepwise(excess)
        chunk.unstable = chunk.exceeds(_MOST_GROWTH, tile, already=chunk.unstable)


def decay_in(chunk: Chunk, gate: Expr) -> Decay:
    if gate is ONE:
        return Decay(chunk, gate)
    if chunk.form.key not in gate.free:
        return SharedDecay(chunk, gate)
    return CarefulDecay(chunk, gate) if chunk.careful else QuickDecay(chunk, gate)
