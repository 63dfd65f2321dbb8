"""The gradients of all that a chunk reads, from what the two walks left for it."""

from collections.abc import Iterator, Mapping

from torch_kband.formula import build
from torch_kband.formula.build import ONE, ZERO
from torch_kband.formula.nodes import Const, Expr
from torch_kband.lower.backward.matrix.retreat import Retreat, transposed_product
from torch_kband.lower.backward.matrix.seeds import Seeds, tensors_in
from torch_kband.lower.backward.matrix.slopes import Term, slopes_in
from torch_kband.lower.matrix.advance import state_name
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import logarithm
from torch_kband.lower.matrix.form import MatrixForm, MatrixState
from torch_kband.lower.matrix.preparation import Prepared
from torch_kband.lower.matrix.stepwise import chooses_zero
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

Left = Mapping[tuple[str | int, ...], Value]  # ("state", number), and ("written", number, write) if that reads it

# A gate's gradient is what passes through it, divided by it. So smaller ones count as this, which lets as good as nothing by.
_AJAR = Const(2.0**-60)


def with_values_masked(chunk: Chunk, tile: Value) -> Value:
    """Sums run along the value channels too, so lanes past their end have to hold 0."""
    place = chunk.form.value and chunk.frame.places[chunk.form.value]
    return chunk.tiles.masked(place.valid, tile, 0.0) if place and place.axis in tile.axes else tile


def key_side(form: MatrixForm) -> Iterator[Expr]:
    """What `ChunkGradients.of_keys` differentiates."""
    for state in form.states:
        yield state.decay
        yield from (part for _, read in state.reads for part in (read.query, read.scale))
        for write in state.writes:
            yield from (write.key, write.read.query, write.read.scale) if write.read else (write.key, write.scale)


class ChunkGradients:
    def __init__(
        self, chunk: Chunk, seeds: Seeds, prepared: Prepared, forward: Left, back: Left, reads: Mapping[Expr, Value]
    ) -> None:
        self.chunk, self._seeds, self._forward, self._back, self._reads = chunk, seeds, forward, back, reads
        self._states = list(enumerate(chunk.form.states))
        last = {state_name(number): back["state", number] for number, _ in self._states}
        self._retreat = Retreat(chunk, prepared, last, reads)

    def _by_coupled(self, role: str, number: int, position: int, total: Value | None = None) -> Value:
        """What reaches a write by way of those that read the state."""
        for own, write in enumerate(self.chunk.form.states[number].writes):
            if write.read:
                weights = self._retreat.tile(role, number, own, position)
                total = transposed_product(self.chunk, weights, self._back["written", number, own], total)
        assert total is not None
        return named(total, "d_rows")

    def _value(self, state: MatrixState, value: Expr) -> Value:
        form = self.chunk.form
        along = [form.value] if form.value and form.value in state.load.free else []
        return with_values_masked(self.chunk, self.chunk.frame.padded(value, form.time, 0.0, also=along))

    def of_values(self) -> None:
        for number, state in self._states:
            for position, write in enumerate(state.writes):
                if write.value and write.read:
                    value = self.chunk.times(self._value(state, write.value), self.chunk.factor(write.scale))
                    self._seeds.add(value, self._by_coupled("inverse", number, position))
                elif write.value:
                    total = self._by_coupled("mix", number, position, self._retreat.written[number][position])
                    self._seeds.add(self._value(state, write.value), total)

    def _terms(self, number: int, state: MatrixState) -> Iterator[Term]:
        kept = self.chunk.kept
        for name, read in state.reads:
            if name in self._reads:
                yield Term(read.query, read.scale, kept(self._reads[name]), read)
        for position, write in enumerate(state.writes):
            if read := write.read:
                yield Term(read.query, read.scale, kept(self._by_coupled("inverse", number, position)), read)
                yield Term(write.key, ONE, self._forward["written", number, position])
            elif write.value:
                yield Term(write.key, write.scale, kept(self._value(state, write.value)))

    def of_keys(self) -> None:
        """Of the queries, keys and gates. Each input's is stored as soon as it is whole."""
        chunk, seeds = self.chunk, self._seeds
        terms = {number: list(self._terms(number, state)) for number, state in self._states}
        awaited: dict[Term | int, set[str]] = {number: tensors_in([state.decay]) for number, state in self._states}
        awaited |= {term: tensors_in([term.vector, term.scale]) for own in terms.values() for term in own}
        seeds.settle(set().union(*awaited.values()))
        for number, state in self._states:
            log, plain = logarithm(state.decay)
            ajar, gate = build.where(build.apply("lt", build.apply("abs", plain), _AJAR), _AJAR, plain), state.decay
            if seeds.is_active(plain):
                gate = build.mul(build.exp(log), build.where(chooses_zero(plain), ZERO, ajar))
            first, last = self._forward["state", number], self._back["state", number]
            slopes = slopes_in(chunk, gate)(chunk, gate, first, last, terms[number])
            for term, cotangent in slopes.found(seeds.is_active(state.decay)):
                if term:
                    seeds.add(chunk.times(chunk.keyed(term.vector), chunk.factor(term.scale)), cotangent)
                else:
                    tile = chunk.keyed if chunk.keys in cotangent.axes else chunk.stepwise
                    seeds.add(tile(log), cotangent)
                    seeds.add(tile(plain, 1.0), chunk.tiles("div", cotangent, tile(ajar, 1.0)))
                del awaited[term or number]
                seeds.settle(set().union(*awaited.values()))
            awaited.pop(number, None)
