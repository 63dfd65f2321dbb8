"""A chunk's work that reads no state, as the two walks of a backward pass take it.

A gradient passes through both walks, so it gathers twice the roundings of an output. Hence the triangular inverse is
multiplied into nothing beforehand, and its diagonal of ones is left out:

    R = reach (probe S) + strength V + the sum of coupling V over the writes that do not read the state
    U = R + the sum of inverse R over the writes that do
"""

from collections.abc import Iterator

from torch_kband.formula.nodes import Expr
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import Decay, QuickDecay
from torch_kband.lower.matrix.form import MatrixForm, MatrixState, Read
from torch_kband.lower.matrix.preparation import Part, Preparer
from torch_kband.lower.precision import Operands
from torch_kband.tile.program import Value

_MOST_FINE_KEYS = 64  # with more, a chunk's steps meet less, and operands in TF32 overflow the registers


def is_delicate(form: MatrixForm, state: MatrixState) -> bool:
    """Whether its keys and queries are rounded anew with their decay, in products whose terms nearly cancel."""
    return state.is_coupled and form.key in state.decay.free


class _FineDecay(QuickDecay):
    def pairs(self, read: Read, key: Expr) -> Value:
        return self.chunk.pairs(self._query(read), self._undecayed(key), Operands("float32", "tf32"))


class BackwardPreparer(Preparer):
    """In bfloat16, each key and query of a delicate state is the sum of its tile and a `rest`."""

    def __init__(self, chunk: Chunk) -> None:
        super().__init__(chunk)
        self._fine = {x.decay for x in chunk.form.states if chunk.is_coarse and is_delicate(chunk.form, x)}

    def _make_decay(self, gate: Expr) -> Decay:
        is_fine = gate in self._fine and not self.chunk.careful and self.chunk.keys.size <= _MOST_FINE_KEYS
        return _FineDecay(self.chunk, gate) if is_fine else super()._make_decay(gate)

    def _rounded(self, state: MatrixState, role: str, number: int, tile: Value) -> Iterator[Part]:
        yield from super()._rounded(state, role, number, tile)
        if state.decay in self._fine:
            yield (f"{role}_rest", number), self.chunk.rest(tile)

    def _uncoupled(self, state: MatrixState) -> Iterator[Part]:
        chunk, decay = self.chunk, self._decay(state.decay)
        for own, read in state.own_reads.items():
            yield from self._scaled(state, "probe", "reach", own, decay.reading(read), read.scale)
            for source, write in enumerate(state.writes):
                if not write.read:
                    yield ("coupling", own, source), chunk.operand(self._scores(state, read, write))
                elif write.value and source == own:
                    yield from self._factor("strength", own, chunk.factor(write.scale))
        for at, block in self._solved(state).items():
            yield ("inverse", *at), chunk.operand(chunk.tiles("where", chunk.earlier(inclusive=False), block, 0.0))
