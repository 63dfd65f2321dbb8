"""The gradients of all that a chunk reads, from what the two walks left for it."""

from collections.abc import Iterator, Mapping

from torch_kband.formula import build
from torch_kband.formula.build import ONE, ZERO
from torch_kband.formula.nodes import Const, Expr, Load
from torch_kband.lower.backward.matrix.key_gates import CarefulSlopes, QuickSlopes
from torch_kband.lower.backward.matrix.moves import Retreat, transposed_product
from torch_kband.lower.backward.matrix.seeds import Seeds, tensors_in
from torch_kband.lower.backward.matrix.slopes import SharedSlopes, Term
from torch_kband.lower.matrix.advance import state_name
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import logarithm
from torch_kband.lower.matrix.form import MatrixForm, MatrixState, Read
from torch_kband.lower.matrix.preparation import Prepared
from torch_kband.lower.matrix.stepwise import chooses_zero
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

Left = Mapping[tuple[str | int, ...], Value]  # ("state", number), and ("written", number, write) if that reads it
_Role = tuple[Expr, Expr, Read | None]  # of a term, without its rows

# A gate's gradient is what passes through it, divided by it. So smaller gates count as this here.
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
        # All loads come first, so that a program waits for memory only once. Those that go unused are dropped.
        values = (write.value for _, state in self._states for write in state.writes if write.value)
        for node in (node for expr in (*values, *key_side(chunk.form)) for node in expr.walk(into_folds=False)):
            if isinstance(node, Load):
                chunk.frame(node)
        self._retreat = Retreat(chunk, prepared, last, reads)

    def _to_plain_write(self, number: int, position: int) -> Value:
        """What reaches its rows directly, and by way of the writes that read the state."""
        total = self._retreat.written[number][position]
        for own in self.chunk.form.states[number].own_reads:
            weights = self._retreat.tile("coupling", number, own, position)
            total = transposed_product(self.chunk, weights, self._back["written", number, own], total)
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
                    self._seeds.add(value, self.chunk.restored(self._back["written", number, position]))
                elif write.value:
                    self._seeds.add(self._value(state, write.value), self._to_plain_write(number, position))

    def _terms(self, number: int, state: MatrixState) -> Iterator[tuple[_Role, Value]]:
        kept = self.chunk.kept
        for name, read in state.reads:
            if name in self._reads:
                yield (read.query, read.scale, read), kept(self._reads[name])
        for position, write in enumerate(state.writes):
            if own := write.read:
                yield (own.query, own.scale, own), self._back["written", number, position]
                yield (write.key, ONE, None), self._forward["written", number, position]
            elif write.value:
                yield (write.key, write.scale, None), kept(self._value(state, write.value))

    def _alike(self) -> Iterator[tuple[Expr, list[int], list[Term]]]:
        """A sum and its normaliser pull against each other, so their cotangents are added before they are rounded."""
        groups: dict[tuple[Expr, tuple[_Role, ...]], dict[int, list[Value]]] = {}
        for number, state in self._states:
            terms = list(self._terms(number, state))
            groups.setdefault((state.decay, tuple(role for role, _ in terms)), {})[number] = [x for _, x in terms]
        for (gate, roles), rows in groups.items():
            yield gate, list(rows), [Term(*role, own) for role, own in zip(roles, zip(*rows.values()))]

    def of_keys(self) -> None:
        """Of the queries, keys and gates. Each input's is stored as soon as it is whole."""
        chunk, seeds, groups = self.chunk, self._seeds, list(self._alike())
        awaited = [x for gate, _, terms in groups for x in (gate, *(x for t in terms for x in (t.vector, t.scale)))]
        seeds.settle(tensors_in(awaited))
        for gate, numbers, terms in groups:
            log, plain = logarithm(gate)
            ajar = build.where(build.apply("lt", build.apply("abs", plain), _AJAR), _AJAR, plain)
            taken = build.mul(build.exp(log), build.where(chooses_zero(plain), ZERO, ajar))
            kind = SharedSlopes if chunk.form.key not in gate.free else CarefulSlopes if chunk.careful else QuickSlopes
            first, last = ([left["state", number] for number in numbers] for left in (self._forward, self._back))
            slopes = kind(chunk, taken if seeds.is_active(plain) else gate, first, last, terms)
            for term, cotangent in slopes.found(seeds.is_active(gate)):
                if term:
                    seeds.add(term.scaled(chunk), cotangent)
                else:
                    tile = chunk.keyed if chunk.keys in cotangent.axes else chunk.stepwise
                    seeds.add(tile(log), cotangent)
                    seeds.add(tile(plain, 1.0), chunk.tiles("div", cotangent, tile(ajar, 1.0)))
                for expr in (term.vector, term.scale) if term else (gate,):
                    awaited.remove(expr)
                seeds.settle(tensors_in(awaited))
