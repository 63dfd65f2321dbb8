"""The cotangents of the queries, keys and gates within a chunk, for states with a gate for each key."""

import math
from collections.abc import Mapping

from torch_kband.formula import build
from torch_kband.formula.build import ONE
from torch_kband.lower.backward.matrix.slopes import Found, Slopes, Term
from torch_kband.lower.frame import State
from torch_kband.lower.matrix.decay import QuickDecay, logarithm, merged_blocks
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

# A quick chunk takes differences, whose rounding is 2^-22 or so of what a gate of 1 would let through.
_LEAST_GATE, _LEAST_FINE_GATE = 2.0**-10, 2.0**-3


class QuickSlopes(Slopes):
    """What passes a gate is all that is read from it on, less all that is written from it on.

    Both ends of a pair of steps see the same rounded operands, so they cancel to float32's precision.
    """

    def found(self, with_gate: bool) -> Found:
        chunk, tiles = self.chunk, self.tiles
        if with_gate:
            self._doubt_small_gates()
        through, before, inverse, fade = QuickDecay(chunk, self.gate).running
        chunk.doubt = chunk.doubt and named(chunk.doubt, "doubt")
        exact = Operands("float32", "tf32x3") if chunk.operands.precision == "tf32" else chunk.operands

        def rounded(value: Value, name: str) -> Value:
            return named(tiles.cast(value, exact.dtype), name)

        decays = {x: through if x.is_decayed else before for x in self.readers} | dict.fromkeys(self.writers, inverse)
        changes, rest = tiles.value(0.0), self._kept(fade)
        decayed = {x: rounded(tiles("mul", x.scaled(chunk), decays[x]), "decayed") for x in decays}
        weights = {(x, y): rounded(self._pairs(x, y), "weights") for x in self.readers for y in self.writers}
        for reader in self.readers:
            total = self._from_states(reader)
            for writer in self.writers:
                total = self._weighted(reader, weights[reader, writer], decayed[writer], total, exact)
            passed = chunk.times(decayed[reader], total)
            changes = named(tiles("add", changes, passed), "changes")
            rest = rest if reader.is_decayed else named(tiles("sub", rest, passed), "rest")
            yield reader, tiles("mul", total, decays[reader])
        for writer in self.writers:
            total = tiles("mul", self._from_states(writer), fade)
            lasting = named(tiles.reduce("sum", chunk.times(decayed[writer], total), chunk.rows), "lasting")
            rest = tiles("add", rest, lasting)
            for reader in self.readers:
                total = self._weighted(writer, weights[reader, writer], decayed[reader], total, exact)
            changes = named(tiles("sub", changes, chunk.times(decayed[writer], total)), "changes")
            yield writer, tiles("mul", total, inverse)
        changes = tiles.broadcast(changes, through.axes)
        chunk.doubt = chunk.exceeds(math.inf, changes, already=chunk.doubt)
        if with_gate:
            by_dot = chunk.schedule.scan_by_dot and logarithm(self.gate)[1] is ONE
            sums = chunk.running_sum(changes, reverse=True) if by_dot else tiles.scan("sum", changes, chunk.rows, True)
            yield None, tiles("add", sums, rest)

    def _doubt_small_gates(self) -> None:
        chunk, tiles, (log, plain) = self.chunk, self.tiles, logarithm(self.gate)
        least = _LEAST_GATE if chunk.is_coarse else _LEAST_FINE_GATE
        size, least = (log, math.log(least)) if plain is ONE else (build.apply("abs", self.gate), least)
        small = tiles("where", tiles("lt", chunk.keyed(size, fill=1.0), least), 1.0, 0.0)
        chunk.doubt = chunk.exceeds(1.0, small, already=chunk.doubt)


class CarefulSlopes(Slopes):
    """By products and sums alone, through the same blocks as `CarefulDecay`. The last block is the whole chunk."""

    def found(self, with_gate: bool) -> Found:
        chunk, tiles = self.chunk, self.tiles
        gates, terms = named(chunk.keyed(self.gate, fill=1.0), "gates"), [*self.readers, *self.writers]
        names = {term: f"d_{'query' if term.read else 'key'}{number}" for number, term in enumerate(terms)}
        weights = {(x, y): self._pairs(x, y) for x in self.readers for y in self.writers}
        ones, zeros = tiles.broadcast(1.0, gates.axes), tiles.broadcast(0.0, gates.axes)

        def decay(term: Term, state: State) -> Value:
            return chunk.times(state["query" if term.read else "key"], gates if term.is_decayed else None)

        def paired(term: Term, state: State, level: Value) -> Value:
            total = zeros
            for other in self._partners(term):
                pairs = weights[(term, other) if term.read else (other, term)]
                pairs = tiles("where", chunk.across_halves(level), pairs, 0.0)
                total = self._weighted(term, pairs, tiles("mul", other.scaled(chunk), decay(other, state)), total)
            return total

        def gathered(state: State, parts: Mapping[Term, Value], level: Value | int) -> State:
            """With the cotangents of the vectors as they are decayed to the ends of their blocks."""
            following, apart = dict(state), tiles("xor", tiles.lanes(chunk.rows), tiles.lanes(chunk.columns))
            together, passed = tiles("eq", tiles("shift_right", apart, level), 0), dict[Value, Value]()
            for term, part in parts.items():
                part, reaches = tiles("mul", part, decay(term, state)), self._reaches(term)
                following[names[term]] = tiles("add", state[names[term]], part)
                passed[reaches] = tiles("add", passed.get(reaches, 0.0), tiles("mul", part, term.scaled(chunk)))
            for reaches, part in passed.items():
                within = tiles("where", tiles("and", reaches, together), 1.0, 0.0)
                part = chunk.as_columns(chunk.operand(part))
                following["d_log"] = chunk.product(within, part, chunk.columns, following["d_log"])
            return following

        def merge(level: Value, state: State) -> State:
            parts = {term: paired(term, state, level) for term in terms}
            return gathered(state, parts, level) | merged_blocks(chunk, level, state)

        state = {"whole": gates, "query": ones, "key": ones, "d_log": zeros}
        state |= {names[term]: tiles.broadcast(self._own_step(term), gates.axes) for term in terms}
        state = tiles.loop("level", (0, chunk.levels, 1), state, merge, chunk.levels)
        state = gathered(state, {term: self._from_states(term) for term in terms}, chunk.levels)
        yield from ((term, state[names[term]]) for term in terms)
        if with_gate:
            yield None, tiles("add", state["d_log"], self._kept(chunk.last(state["whole"])))

    def _own_step(self, term: Term) -> Value:
        """What a step reads of its own write passes no gate."""
        seen = (other for other in self._partners(term) if (read := term.read or other.read) and read.written)
        return self._total([self.chunk.times(x.scaled(self.chunk), self._entrywise(term.rows, x.rows)) for x in seen])
