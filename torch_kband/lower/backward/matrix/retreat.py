"""`Advance` transposed: from the cotangents of a chunk's reads and last states to those of its first states."""

from collections.abc import Mapping

from torch_kband.formula.nodes import Expr
from torch_kband.lower.frame import State
from torch_kband.lower.matrix.advance import Advance, state_name
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.form import MatrixState
from torch_kband.lower.matrix.preparation import Prepared
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


def transposed_product(
    chunk: Chunk, weights: Value, rows: Value, onto: Value | None, operands: Operands | None = None
) -> Value:
    """For each column of a square tile, the rows weighted by it."""
    total = chunk.product(weights, rows, chunk.rows, onto and chunk.as_columns(onto), operands)
    return chunk.tiles.renamed(total, {chunk.columns: chunk.rows})


class Retreat(Advance):
    """`written` holds what reaches each write's rows directly, not by way of the writes that read them."""

    def __init__(self, chunk: Chunk, prepared: Prepared, states: State, reads: Mapping[Expr, Value]) -> None:
        self._reads = reads
        super().__init__(chunk, prepared, states)

    def _given(self, state: MatrixState) -> dict[int, Value]:
        return {position: self._reads[name] for position, (name, _) in enumerate(state.reads) if name in self._reads}

    def _writes(self, number: int, state: MatrixState, held: Value) -> Mapping[int, Value]:
        chunk, written = self.chunk, {}
        for position in range(len(state.writes)):
            total = None
            for read, rows in self._given(state).items():
                total = transposed_product(chunk, self.tile("scores", number, read, position), rows, total)
            key, tail = self.tile("key", number, position), self.factor("tail", number, position)
            if tail:
                total = self.tiles("add", chunk.times(chunk.product(key, held, chunk.keys), tail), total or 0.0)
            else:
                total = chunk.product(key, held, chunk.keys, total)
            written[position] = named(total, "d_written")
        return written

    def states(self) -> State:
        chunk, earlier = self.chunk, {}
        for number, (state, held) in self._states.items():
            total = chunk.times(held, self.factor("fade", number))
            for position, rows in self._given(state).items():
                rows = chunk.times(rows, self.factor("lead", number, position))
                total = chunk.product(self.tile("query", number, position), rows, chunk.rows, total)
            for position, rows in self.written[number].items():
                if state.writes[position].read:
                    total = chunk.product(self.tile("solved", number, position), rows, chunk.rows, total)
            earlier[state_name(number)] = total
        return earlier
