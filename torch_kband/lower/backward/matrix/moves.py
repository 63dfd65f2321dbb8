"""Across one chunk: forwards with the states, and back with their cotangents."""

from collections.abc import Mapping

from torch_kband.formula.nodes import Expr
from torch_kband.lower.frame import State
from torch_kband.lower.matrix.advance import Advance, state_name
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.form import MatrixState
from torch_kband.lower.matrix.preparation import Prepared
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value


def transposed_product(
    chunk: Chunk, weights: Value, rows: Value, onto: Value | None, operands: Operands | None = None
) -> Value:
    """For each column of a square tile, the rows weighted by it."""
    total = chunk.product(weights, rows, chunk.rows, onto and chunk.as_columns(onto), operands)
    return chunk.tiles.renamed(total, {chunk.columns: chunk.rows})


class Replay(Advance):
    """From the parts of a `BackwardPreparer`."""

    def _product(self, role: str, at: tuple[int, int], other: Value, axis: Axis, onto: Value | None = None) -> Value:
        if (f"{role}_rest", *at) in self._prepared:
            onto = super()._product(f"{role}_rest", at, other, axis, onto)
        return super()._product(role, at, other, axis, onto)

    def _writes(self, number: int, state: MatrixState, held: Value) -> Mapping[int, Value]:
        chunk, values, direct = self.chunk, self._values(state), {}
        plain = {source: value for source, value in values.items() if source not in state.own_reads}
        for own in state.own_reads:
            total = self._product("probe", (number, own), held, chunk.keys)
            total = chunk.times(total, self.factor("reach", number, own))
            for source, value in plain.items():
                total = self._weighted(self.tile("coupling", number, own, source), value, total)
            if own in values:
                total = self.tiles("add", total, chunk.times(values[own], self.factor("strength", number, own)))
            direct[own] = named(total, "direct")
        for own, total in direct.items():
            for other, rows in direct.items():
                total = self._weighted(self.tile("inverse", number, own, other), rows, total)
            plain[own] = named(total, "written")
        return plain


class Retreat(Replay):
    """`Replay` transposed: from the cotangents of a chunk's reads and last states to those of its first states.

    For a write that reads the state, `written` holds the cotangent of that read. For another, it holds what reaches
    its rows directly, not by way of such reads.
    """

    def __init__(self, chunk: Chunk, prepared: Prepared, states: State, reads: Mapping[Expr, Value]) -> None:
        self._reads = reads
        super().__init__(chunk, prepared, states)

    def _given(self, state: MatrixState) -> dict[int, Value]:
        return {position: self._reads[name] for position, (name, _) in enumerate(state.reads) if name in self._reads}

    def _writes(self, number: int, state: MatrixState, held: Value) -> Mapping[int, Value]:
        direct = {position: self._direct(number, state, position, held) for position in range(len(state.writes))}
        written = dict(direct)
        for other in state.own_reads:
            for own in state.own_reads:
                weights = self.tile("inverse", number, own, other)
                written[other] = named(transposed_product(self.chunk, weights, direct[own], written[other]), "d_read")
        return written

    def _direct(self, number: int, state: MatrixState, position: int, held: Value) -> Value:
        chunk, total = self.chunk, None
        for read, rows in self._given(state).items():
            total = transposed_product(chunk, self.tile("scores", number, read, position), rows, total)
        if tail := self.factor("tail", number, position):
            lasting = chunk.times(self._product("key", (number, position), held, chunk.keys), tail)
            return named(self.tiles("add", lasting, total or 0.0), "d_written")
        return named(self._product("key", (number, position), held, chunk.keys, total), "d_written")

    def states(self) -> State:
        chunk, earlier = self.chunk, {}
        for number, (state, held) in self._states.items():
            total, own = chunk.times(held, self.factor("fade", number)), self.written[number]
            readers = [("query", "lead", *read) for read in self._given(state).items()]
            readers += [("probe", "reach", position, own[position]) for position in state.own_reads]
            for role, factor, position, rows in readers:
                rows = chunk.times(rows, self.factor(factor, number, position))
                total = self._product(role, (number, position), rows, chunk.rows, total)
            earlier[state_name(number)] = total
        return earlier
