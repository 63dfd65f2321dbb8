"""All of a chunk's work that reads neither a state nor a value channel. It can be done for every chunk at once.

With S the state at the chunk's start, and V the values of a write:

    U      = V, or for a write that reads the state, solved S + the sum of mix V over the writes
    a read = lead (query S) + the sum of scores U over the writes
    next S = fade S + the sum of key (tail U) over the writes
"""

from collections.abc import Iterator
from functools import cache

from torch_kband.formula.build import ONE
from torch_kband.formula.nodes import Const, Expr
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import Decay, Scaled, decay_in, watch_growth
from torch_kband.lower.matrix.form import MatrixState, Read, Write
from torch_kband.lower.matrix.solve import Blocks, inverse, square_product
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

# A role, and the numbers of its state, read and writes. An expression is as cheap to load again as its tile would be.
Part = tuple[tuple[str | int, ...], Value | Expr]
Prepared = dict[tuple[str | int, ...], Value | Expr]


class Preparer:
    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        # States that decay and are written alike, such as a sum and its normaliser, share these.
        self._decay = cache(self._make_decay)
        self._pairs = cache(lambda gate, read, key: self._decay(gate).pairs(read, key))
        self._inverse = cache(lambda blocks: inverse(chunk, dict(blocks)))

    def row_values(self) -> Iterator[Part]:
        for number, (_, expr) in enumerate(self.chunk.form.row_values):
            yield ("row", number), named(self.chunk.stepwise(expr), "row")

    def parts(self) -> Iterator[Part]:
        """Each as soon as it is made, so that it can leave the registers before the next is begun."""
        for number, state in enumerate(self.chunk.form.states):
            for (role, *rest), part in self._of_state(state):
                yield (role, number, *rest), named(part, str(role)) if isinstance(part, Value) else part

    def _make_decay(self, gate: Expr) -> Decay:
        return decay_in(self.chunk, gate)

    def _of_state(self, state: MatrixState) -> Iterator[Part]:
        chunk, decay = self.chunk, self._decay(state.decay)
        if state.is_coupled:
            watch_growth(chunk, state.decay)
        if fade := decay.fade:
            yield ("fade",), chunk.tiles.broadcast(fade, (chunk.keys,))
        for number, write in enumerate(state.writes):
            scale = ONE if write.read else write.scale
            yield from self._scaled(state, "key", "tail", number, decay.writing(write.key), scale)
        for number, (_, read) in enumerate(state.reads):
            yield from self._scaled(state, "query", "lead", number, decay.reading(read), read.scale)
            for other, write in enumerate(state.writes):
                yield ("scores", number, other), chunk.operand(self._scores(state, read, write))
        if state.is_coupled:
            yield from self._uncoupled(state)

    def _by_column(self, factor: Value | None) -> Value | None:
        return factor and self.chunk.as_columns(factor)

    def _with(self, scaled: Scaled, scale: Expr) -> tuple[Value, Value | None]:
        """A decayed tile takes the factors in. A plain one keeps them apart, since it may be only a load."""
        chunk, factors = self.chunk, [x for x in (scaled.factor, self.chunk.factor(scale)) if x]
        if isinstance(scaled.tile, Value):
            return chunk.times(scaled.tile, *factors), None
        return chunk.keyed(scaled.tile), chunk.times(*factors) if factors else None

    def _scaled(
        self, state: MatrixState, role: str, factor_role: str, number: int, scaled: Scaled, scale: Expr
    ) -> Iterator[Part]:
        tile, factor = self._with(scaled, scale)
        if (tile.args[0] if tile.op == "cast" else tile).op == "load":
            yield (role, number), scaled.tile
        else:
            yield from self._rounded(state, role, number, tile)
        yield from self._factor(factor_role, number, factor)

    def _rounded(self, state: MatrixState, role: str, number: int, tile: Value) -> Iterator[Part]:
        yield (role, number), self.chunk.operand(tile)

    def _factor(self, role: str, number: int, factor: Value | None) -> Iterator[Part]:
        if factor:
            yield (role, number), Const(factor.detail) if factor.op == "constant" else factor

    def _scores(self, state: MatrixState, read: Read, write: Write) -> Value:
        chunk, scale = self.chunk, None if write.read else self._by_column(self.chunk.factor(write.scale))
        scores = chunk.times(self._pairs(state.decay, read, write.key), chunk.factor(read.scale), scale)
        return chunk.tiles("where", chunk.earlier(read.written), scores, 0.0)

    def _solved(self, state: MatrixState) -> Blocks:
        reads, writes = state.own_reads, state.writes
        return self._inverse(tuple(((a, b), self._scores(state, reads[a], writes[b])) for a in reads for b in reads))

    def _uncoupled(self, state: MatrixState) -> Iterator[Part]:
        """What each write that reads the state comes to, given the state at the chunk's start and the values."""
        chunk, writes, reads, solved = self.chunk, state.writes, state.own_reads, self._solved(state)
        for own in reads:
            for source, write in enumerate(writes):
                mix = None
                if write.value and write.read:
                    mix = chunk.times(solved[own, source], self._by_column(chunk.factor(write.scale)))
                for other, read in reads.items() if write.value and not write.read else ():
                    mix = square_product(chunk, solved[own, other], self._scores(state, read, write), mix)
                if mix:
                    yield ("mix", own, source), chunk.operand(mix)
            total = None
            for other, read in reads.items():
                tile, factor = self._with(self._decay(state.decay).reading(read), read.scale)
                weights = chunk.times(solved[own, other], self._by_column(factor))
                total = chunk.product(weights, chunk.as_columns(chunk.operand(tile)), chunk.columns, total)
            assert total is not None
            yield ("solved", own), chunk.operand(total)
