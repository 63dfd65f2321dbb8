"""The cotangents of the queries, keys and gates within a chunk, for states with no decay or one gate for all keys.

Once the rows that were written and the whole cotangent of every read are known, a write's own read is a reader like
any other, and the triangular solve has no part here.

The cotangent of a gate's logarithm is the sum of all that passes through the gate: from the first state or a write
before it, to a read after it or the last state. Where a gate may be small, nothing else is added and taken away again,
since its rounding would swamp the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import product

from torch_kband.formula.build import ONE
from torch_kband.formula.nodes import Expr
from torch_kband.lower.backward.matrix.moves import transposed_product
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import SharedDecay
from torch_kband.lower.matrix.form import Read
from torch_kband.lower.matrix.solve import square_product
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

Tiles = Sequence[Value]  # one for each of the states that decay, are written and are read alike


@dataclass(frozen=True, eq=False)
class Term:
    """A query with the cotangents of its reads, or a key with the rows that it wrote."""

    vector: Expr
    scale: Expr
    read: Read | None
    rows: Tiles

    @property
    def is_decayed(self) -> bool:
        return bool(self.read and self.read.decayed)

    def scaled(self, chunk: Chunk) -> Value:
        return chunk.times(chunk.keyed(self.vector), chunk.factor(self.scale))


Found = Iterator[tuple[Term | None, Value]]  # the cotangent of a scaled term, or that of the gate's logarithm
_Weights = dict[tuple[Term, Term], Value]  # for a term, of a partner's vectors


class Slopes(ABC):
    def __init__(self, chunk: Chunk, gate: Expr, first: Tiles, last: Tiles, terms: Sequence[Term]) -> None:
        """Takes the states at the chunk's start, and the cotangents of those at its end."""
        self.chunk, self.tiles, self.gate, self._first, self._last = chunk, chunk.tiles, gate, first, last
        self.readers, self.writers = [x for x in terms if x.read], [x for x in terms if not x.read]

    @abstractmethod
    def found(self, with_gate: bool) -> Found:
        """Each as soon as it is made."""

    def _total(self, parts: Sequence[Value]) -> Value:
        return reduce(partial(self.tiles, "add"), parts, self.tiles.value(0.0))

    def _over_values(self, lefts: Tiles, rights: Tiles) -> Value:
        chunk, total = self.chunk, None
        axis = chunk.form.value and chunk.frame.axis(chunk.form.value)
        for left, right in zip(lefts, rights):
            if axis and axis in left.axes:
                total = chunk.product(left, right, axis, total)
            else:
                total = self.tiles("add", total or 0.0, self.tiles("mul", left, right))
        assert total is not None
        return total

    def _from_states(self, term: Term) -> Value:
        return self._over_values(term.rows, self._first if term.read else self._last)

    def _pairs(self, reader: Term, writer: Term, decay: Value | None = None) -> Value:
        assert reader.read
        chunk = self.chunk
        pairs = chunk.times(self._over_values(reader.rows, [chunk.as_columns(x) for x in writer.rows]), decay)
        return named(self.tiles("where", chunk.earlier(reader.read.written), pairs, 0.0), "d_scores")

    def _entrywise(self, lefts: Tiles, rights: Tiles) -> Value:
        """The sum of the products of equal places, along all but the first axis."""
        parts = [self.tiles("mul", *map(self.chunk.restored, pair)) for pair in zip(lefts, rights)]
        return self._total([self.tiles.reduce("sum", x, x.axes[1]) if len(x.axes) > 1 else x for x in parts])

    def _kept(self, fade: Value) -> Value:
        """What passes from the first state to the last, for each key."""
        return named(self.tiles("mul", self._entrywise(self._first, self._last), fade), "lasting")

    def _partners(self, term: Term) -> list[Term]:
        return self.writers if term.read else self.readers

    def _weighted(
        self, term: Term, weights: Value, vectors: Value, onto: Value, operands: Operands | None = None
    ) -> Value:
        """A partner's vectors, summed for each of the term's steps. The rows of `weights` are the reader's steps."""
        chunk = self.chunk
        if not term.read:
            return transposed_product(chunk, weights, vectors, onto, operands)
        return chunk.product(weights, chunk.as_columns(chunk.operand(vectors, operands)), chunk.columns, onto, operands)

    def _reaches(self, term: Term) -> Value:
        """Whether the term of the column's step passes the gate of the row's."""
        earlier = self.chunk.earlier(inclusive=bool(term.read) and not term.is_decayed)
        return self.tiles("not", earlier) if term.read else earlier


class SharedSlopes(Slopes):
    """Scales stay off the queries and keys, which may be mere loads."""

    @cached_property
    def _decay(self) -> SharedDecay | None:
        return None if self.gate is ONE else SharedDecay(self.chunk, self.gate)

    def found(self, with_gate: bool) -> Found:
        chunk, tiles, decay = self.chunk, self.tiles, self._decay
        logs = [tiles.reduce("sum", self._kept(decay.fade), chunk.keys)] if decay else []
        weights: _Weights = {}
        for is_decayed in (True, False):
            if readers := [reader for reader in self.readers if reader.is_decayed == is_decayed]:
                logs.append(self._between_steps(readers, weights))
        ends = {}
        for term in (*self.readers, *self.writers):
            total = chunk.times(self._from_states(term), self._to_end(term))
            end = named(tiles.reduce("sum", tiles("mul", total, chunk.keyed(term.vector)), chunk.keys), "with_state")
            ends[term] = chunk.times(end, chunk.factor(term.scale))
            yield term, self._with_pairs(term, weights, total)
        if with_gate and ends:
            spread = [tiles("where", self._reaches(term), chunk.as_columns(x), 0.0) for term, x in ends.items()]
            logs.append(tiles.reduce("sum", self._total(spread), chunk.columns))
        if with_gate:
            yield None, tiles.broadcast(self._total(logs), (chunk.rows,))

    def _to_end(self, term: Term) -> Value | None:
        """The decay from the chunk's start to a read, or from a write to the chunk's end."""
        if not self._decay:
            return None
        return (self._decay.reading(term.read) if term.read else self._decay.writing(term.vector)).factor

    def _between_steps(self, readers: Sequence[Term], weights: _Weights) -> Value:
        """What passes each gate from a write to one of these reads, which pass the same gates. Fills in `weights`."""
        chunk, tiles, passing = self.chunk, self.tiles, self.tiles.value(0.0)
        for reader, writer in product(readers, self.writers):
            assert reader.read
            own, other = chunk.factor(reader.scale), chunk.factor(writer.scale)
            pairs = self._pairs(reader, writer, self._decay.between(reader.read) if self._decay else None)
            weights[writer, reader] = named(chunk.operand(chunk.times(pairs, own)), "to_keys")
            pairs = chunk.times(pairs, other and chunk.as_columns(other))
            weights[reader, writer] = named(chunk.operand(pairs), "to_queries")
            scores = chunk.pairs(chunk.keyed(reader.vector), chunk.keyed(writer.vector))
            passing = named(tiles("add", passing, chunk.times(scores, pairs, own)), "passing")
        passing = tiles.broadcast(passing, (chunk.rows, chunk.columns))
        onwards = square_product(chunk, tiles("where", self._reaches(readers[0]), 1.0, 0.0), passing)
        across = tiles("where", chunk.earlier(inclusive=False), onwards, 0.0)
        return named(tiles.reduce("sum", across, chunk.columns), "between_steps")

    def _with_pairs(self, term: Term, weights: _Weights, total: Value) -> Value:
        for other in self._partners(term):
            total = self._weighted(term, weights[term, other], self.chunk.keyed(other.vector), total)
        return total
