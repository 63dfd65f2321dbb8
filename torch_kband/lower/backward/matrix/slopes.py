"""The cotangents of one state's queries, keys and gates within a chunk, for each kind of decay.

Once the rows that were written and the whole cotangent of every read are known, a write's own read is a reader like
any other, and the triangular solve has no part here.

The cotangent of a gate's logarithm is the sum of all that passes through the gate: from the first state or a write
before it, to a read after it or the last state. Where a gate may be small, nothing that does not is added and taken
away again, since its rounding would swamp the rest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_kband.formula import build
from torch_kband.formula.build import ONE
from torch_kband.formula.nodes import Expr
from torch_kband.lower.backward.matrix.retreat import transposed_product
from torch_kband.lower.frame import State
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import QuickDecay, SharedDecay, logarithm, merged_blocks
from torch_kband.lower.matrix.form import Read
from torch_kband.lower.matrix.solve import square_product
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

# A quick chunk takes differences, whose rounding is 2^-22 or so of what a gate of 1 would let through.
_LEAST_GATE, _LEAST_FINE_GATE = 2.0**-10, 2.0**-3


@dataclass(frozen=True, eq=False)
class Term:
    """A query with the cotangents of its reads, or a key with the rows that it wrote."""

    vector: Expr
    scale: Expr
    rows: Value
    read: Read | None = None

    @property
    def is_decayed(self) -> bool:
        return bool(self.read and self.read.decayed)


# The cotangent of a term's scale * vector, or that of the gate's logarithm.
Found = Iterator[tuple[Term | None, Value]]


class Slopes:
    """No decay, or one gate for all keys."""

    def __init__(self, chunk: Chunk, gate: Expr, first: Value, last: Value, terms: Sequence[Term]) -> None:
        """Takes the state at the chunk's start, and the cotangent of that at its end."""
        self.chunk, self.tiles, self.gate, self._first, self._last = chunk, chunk.tiles, gate, first, last
        self.readers, self.writers = [x for x in terms if x.read], [x for x in terms if not x.read]

    def _over_values(self, left: Value, right: Value) -> Value:
        chunk, value = self.chunk, self.chunk.form.value
        if value and chunk.frame.axis(value) in left.axes:
            return chunk.product(left, right, chunk.frame.axis(value))
        return self.tiles("mul", left, right)

    def _from_states(self, term: Term) -> Value:
        return self._over_values(term.rows, self._first if term.read else self._last)

    def _pairs(self, reader: Term, writer: Term, decay: Value | None = None) -> Value:
        assert reader.read
        chunk = self.chunk
        pairs = chunk.times(self._over_values(reader.rows, chunk.as_columns(writer.rows)), decay)
        return named(self.tiles("where", chunk.earlier(reader.read.written), pairs, 0.0), "d_scores")

    def _kept(self, fade: Value) -> Value:
        """What passes from the first state to the last, for each key."""
        chunk = self.chunk
        total = self.tiles("mul", chunk.restored(self._first), chunk.restored(self._last))
        for axis in (axis for axis in total.axes if axis != chunk.keys):
            total = self.tiles.reduce("sum", total, axis)
        return self.tiles("mul", total, fade)

    def _scaled(self, term: Term) -> Value:
        return self.chunk.times(self.chunk.keyed(term.vector), self.chunk.factor(term.scale))

    def _sum(self, total: Value | None, part: Value) -> Value:
        return self.tiles("add", total, part) if total else part

    def found(self, with_gate: bool) -> Found:
        chunk, tiles = self.chunk, self.tiles
        decay = None if self.gate is ONE else SharedDecay(chunk, self.gate)
        plain = {term: chunk.keyed(term.vector) for term in (*self.readers, *self.writers)}
        scales = {term: chunk.factor(term.scale) for term in plain}
        weights, ends, passing = dict[tuple[Term, Term], Value](), dict[Term, Value](), dict[Term, Value | None]()
        is_later = tiles("not", chunk.earlier(inclusive=True))

        def from_states(term: Term) -> Value:
            side = decay and (decay.reading(term.read) if term.read else decay.writing(term.vector))
            total = chunk.times(self._from_states(term), side and side.factor)
            ends[term] = chunk.times(tiles.reduce("sum", tiles("mul", total, plain[term]), chunk.keys), scales[term])
            return total

        def down_columns(mask: Value, value: Value) -> Value:
            return tiles.reduce("sum", tiles("where", mask, value, 0.0), chunk.rows)

        for reader in self.readers:
            assert reader.read
            by_writer, passing[reader] = {}, None
            for writer in self.writers:
                pairs, scale = self._pairs(reader, writer, decay and decay.between(reader.read)), scales[writer]
                weights[reader, writer] = chunk.operand(chunk.times(pairs, scales[reader]))
                by_writer[writer] = chunk.operand(pairs := chunk.times(pairs, scale and chunk.as_columns(scale)))
                pairs = chunk.times(chunk.pairs(plain[reader], plain[writer]), pairs, scales[reader])
                passing[reader] = square_product(chunk, pairs, tiles("where", is_later, 1.0, 0.0), passing[reader])
            total = from_states(reader)
            for writer, pairs in by_writer.items():
                total = chunk.product(pairs, chunk.as_columns(chunk.operand(plain[writer])), chunk.columns, total)
            passing[reader] = down_columns(chunk.earlier(reader.is_decayed), self._sum(passing[reader], ends[reader]))
            yield reader, total
        for writer in self.writers:
            total = from_states(writer)
            for reader in self.readers:
                total = transposed_product(chunk, weights[reader, writer], plain[reader], total)
            yield writer, total
        if decay and with_gate:
            logs = tiles.broadcast(tiles.reduce("sum", self._kept(decay.fade), chunk.keys), (chunk.columns,))
            for writer in self.writers:
                logs = tiles("add", logs, down_columns(is_later, ends[writer]))
            for part in filter(None, passing.values()):
                logs = tiles("add", logs, part)
            yield None, tiles.renamed(logs, {chunk.columns: chunk.rows})


class QuickSlopes(Slopes):
    """A gate for each key, of which none is small. Both ends of a pair see the same rounded operands, so they cancel."""

    def found(self, with_gate: bool) -> Found:
        chunk, tiles = self.chunk, self.tiles
        through, before, inverse, fade = QuickDecay(chunk, self.gate).running
        exact = Operands("float32", "tf32x3") if chunk.operands.precision == "tf32" else chunk.operands
        decays = {x: through if x.is_decayed else before for x in self.readers} | dict.fromkeys(self.writers, inverse)
        decayed = {x: tiles.cast(tiles("mul", self._scaled(x), decays[x]), exact.dtype) for x in decays}
        weights = {(x, y): tiles.cast(self._pairs(x, y), exact.dtype) for x in self.readers for y in self.writers}
        changes, rest = tiles.broadcast(0.0, through.axes), self._kept(fade)
        for reader in self.readers:
            total = self._from_states(reader)
            for writer in self.writers:
                keys = chunk.as_columns(decayed[writer])
                total = chunk.product(weights[reader, writer], keys, chunk.columns, total, exact)
            passed = chunk.times(decayed[reader], total)
            changes = tiles("add", changes, passed)
            rest = rest if reader.is_decayed else tiles("sub", rest, passed)
            yield reader, tiles("mul", total, decays[reader])
        for writer in self.writers:
            total = tiles("mul", self._from_states(writer), fade)
            rest = tiles("add", rest, tiles.reduce("sum", chunk.times(decayed[writer], total), chunk.rows))
            for reader in self.readers:
                total = transposed_product(chunk, weights[reader, writer], decayed[reader], total, exact)
            changes = tiles("sub", changes, chunk.times(decayed[writer], total))
            yield writer, tiles("mul", total, inverse)
        log, plain = logarithm(self.gate)
        if with_gate:
            by_dot = chunk.schedule.scan_by_dot and plain is ONE
            sums = chunk.running_sum(changes, reverse=True) if by_dot else tiles.scan("sum", changes, chunk.rows, True)
            yield None, tiles("add", sums, rest)
            least = _LEAST_GATE if chunk.is_coarse else _LEAST_FINE_GATE
            size, least = (log, math.log(least)) if plain is ONE else (build.apply("abs", self.gate), least)
            changes = tiles("where", tiles("lt", chunk.keyed(size, fill=1.0), least), math.inf, changes)
        chunk.doubt = chunk.exceeds(math.inf, changes, already=chunk.doubt)


class CarefulSlopes(Slopes):
    """A gate for each key, by products alone, through the same blocks as `CarefulDecay`."""

    def found(self, with_gate: bool) -> Found:
        chunk, tiles = self.chunk, self.tiles
        gates, terms = named(chunk.keyed(self.gate, fill=1.0), "gates"), [*self.readers, *self.writers]
        names = {term: f"d_{'query' if term.read else 'key'}{number}" for number, term in enumerate(terms)}
        weights = {
            (x, y): tiles.cast(self._pairs(x, y), chunk.operands.dtype) for x in self.readers for y in self.writers
        }
        apart = tiles("xor", tiles.lanes(chunk.rows), tiles.lanes(chunk.columns))

        def decay(term: Term, state: State) -> Value:
            return chunk.times(state["query" if term.read else "key"], gates if term.is_decayed else None)

        def paired(term: Term, mask: Value, vectors: dict[Term, Value]) -> Value:
            total = tiles.broadcast(0.0, gates.axes)
            for (reader, writer), pairs in ((key, pairs) for key, pairs in weights.items() if term in key):
                pairs = tiles("where", mask, tiles.cast(pairs, "float32"), 0.0)
                if term is reader:
                    total = chunk.product(pairs, chunk.as_columns(chunk.operand(vectors[writer])), chunk.columns, total)
                else:
                    total = transposed_product(chunk, pairs, vectors[reader], total)
            return total

        def gathered(state: State, parts: dict[Term, Value], together: Value | None) -> State:
            """With the cotangents of the vectors as they are decayed to the ends of their blocks."""
            following, passed = dict(state), dict[tuple[bool, bool], Value]()
            for term, part in parts.items():
                part, kind = tiles("mul", part, decay(term, state)), (bool(term.read), term.is_decayed)
                following[names[term]] = tiles("add", state[names[term]], part)
                passed[kind] = self._sum(passed.get(kind), tiles("mul", part, self._scaled(term)))
            for (is_read, is_decayed), part in passed.items():
                reached = tiles("not", chunk.earlier(not is_decayed)) if is_read else chunk.earlier(inclusive=False)
                ones = tiles("where", tiles.all_of(reached, together) or reached, 1.0, 0.0)
                part = chunk.as_columns(chunk.operand(part))
                following["d_log"] = chunk.product(ones, part, chunk.columns, following["d_log"])
            return following

        def merge(level: Value, state: State) -> State:
            vectors = {term: tiles("mul", self._scaled(term), decay(term, state)) for term in terms}
            parts = {term: paired(term, chunk.across_halves(level), vectors) for term in terms}
            together = tiles("eq", tiles("shift_right", apart, level), 0)
            return gathered(state, parts, together) | merged_blocks(chunk, level, state)

        ones, vectors = tiles.broadcast(1.0, gates.axes), {term: self._scaled(term) for term in terms}
        state = {"whole": gates, "query": ones, "key": ones, "d_log": tiles.broadcast(0.0, gates.axes)}
        state |= {names[term]: self._own_step(term, vectors) for term in terms}
        state = tiles.loop("level", (0, chunk.levels, 1), state, merge, chunk.levels)
        state = gathered(state, {term: self._from_states(term) for term in terms}, None)
        yield from ((term, state[names[term]]) for term in terms)
        if with_gate:
            yield None, tiles("add", state["d_log"], self._kept(chunk.last(state["whole"])))

    def _own_step(self, term: Term, vectors: dict[Term, Value]) -> Value:
        """What a step reads of its own write passes no gate."""
        chunk, total = self.chunk, self.tiles.broadcast(0.0, vectors[term].axes)
        for other in self.writers if term.read else self.readers:
            if (read := term.read or other.read) and read.written:
                weight = self.tiles("mul", chunk.restored(term.rows), chunk.restored(other.rows))
                for axis in weight.axes[1:]:
                    weight = self.tiles.reduce("sum", weight, axis)
                total = self.tiles("add", total, self.tiles("mul", weight, vectors[other]))
        return total


def slopes_in(chunk: Chunk, gate: Expr) -> type[Slopes]:
    if chunk.form.key not in gate.free:
        return Slopes
    return CarefulSlopes if chunk.careful else QuickSlopes
