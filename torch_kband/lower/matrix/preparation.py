"""All of a chunk's work that reads neither a state nor a value channel. It can be done for every chunk at once.

With S the state at the chunk's start, and V the values of a write:

    U      = V, or for a write that reads the state, solved S + the sum of mix V over the writes
    a read = lead (query S) + the sum of scores U over the writes
    next S = fade S + the sum of key (tail U) over the writes
"""

from collections.abc import Callable
from functools import cache

from torch_kband.formula.build import ONE
from torch_kband.formula.nodes import Const, Expr
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.decay import Decay, Scaled, decay_in
from torch_kband.lower.matrix.form import MatrixState, Read, Write
from torch_kband.lower.matrix.solve import Blocks, inverse, square_product
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

# By role and the numbers of its state, read and writes. An expression is as cheap to load again as its tile would be.
Prepared = dict[tuple[str | int, ...], Value | Expr]


def prepare(chunk: Chunk) -> Prepared:
    prepared: Prepared = {("row", n): chunk.stepwise(expr) for n, (_, expr) in enumerate(chunk.form.row_values)}
    decays = cache(lambda gate: decay_in(chunk, gate))
    pairs, solve = (
        cache(lambda gate, read, key: decays(gate).pairs(read, key)),
        cache(lambda x: inverse(chunk, dict(x))),
    )
    for number, state in enumerate(chunk.form.states):
        parts = _Preparer(chunk, state, decays(state.decay), pairs, solve).all()
        prepared |= {(role, number, *rest): part for (role, *rest), part in parts.items()}
    for (role, *_), part in prepared.items():
        if isinstance(part, Value):
            named(part, str(role))
    return prepared


class _Preparer:
    """States that decay and are written alike, such as a sum and its normaliser, share `pairs` and `solve`."""

    def __init__(
        self,
        chunk: Chunk,
        state: MatrixState,
        decay: Decay,
        pairs: Callable[[Expr, Read, Expr], Value],
        solve: Callable[..., Blocks],
    ) -> None:
        self.chunk, self.state, self.decay, self._pairs, self._solve = chunk, state, decay, pairs, solve
        self.parts: Prepared = {}

    def all(self) -> Prepared:
        chunk, writes = self.chunk, self.state.writes
        if fade := self.decay.fade:
            self.parts["fade",] = chunk.tiles.broadcast(fade, (chunk.keys,))
        for number, (_, read) in enumerate(self.state.reads):
            self._keep("query", "lead", number, self.decay.reading(read), read.scale)
            for other, write in enumerate(writes):
                self.parts["scores", number, other] = chunk.operand(self._scores(read, write))
        for number, write in enumerate(writes):
            self._keep("key", "tail", number, self.decay.writing(write.key), ONE if write.read else write.scale)
        if self.state.is_coupled:
            self._uncouple()
        return self.parts

    def _factor(self, expr: Expr) -> Value | None:
        return None if expr is ONE else self.chunk.frame(expr) if isinstance(expr, Const) else self.chunk.stepwise(expr)

    def _by_column(self, factor: Value | None) -> Value | None:
        return factor and self.chunk.as_columns(factor)

    def _with(self, scaled: Scaled, scale: Expr) -> Scaled:
        """A tile that has to be computed takes the factors in. One that is only loaded keeps them apart."""
        chunk, factors = self.chunk, [x for x in (scaled.factor, self._factor(scale)) if x]
        if isinstance(scaled.tile, Value):
            return Scaled(chunk.times(scaled.tile, *factors))
        return Scaled(scaled.tile, chunk.times(*factors) if factors else None)

    def _keep(self, role: str, factor_role: str, number: int, scaled: Scaled, scale: Expr) -> None:
        scaled = self._with(scaled, scale)
        tile = self._tile(scaled)
        self.parts[role, number] = scaled.tile if _is_loaded(tile) else self.chunk.operand(tile)
        if factor := scaled.factor:
            self.parts[factor_role, number] = Const(factor.detail) if factor.op == "constant" else factor

    def _tile(self, scaled: Scaled) -> Value:
        return scaled.tile if isinstance(scaled.tile, Value) else self.chunk.keyed(scaled.tile)

    def _scores(self, read: Read, write: Write) -> Value:
        chunk = self.chunk
        pairs = self._pairs(self.state.decay, read, write.key)
        scale = None if write.read else self._by_column(self._factor(write.scale))
        return chunk.tiles(
            "where", chunk.earlier(read.written), chunk.times(pairs, self._factor(read.scale), scale), 0.0
        )

    def _uncouple(self) -> None:
        chunk, writes = self.chunk, self.state.writes
        reads = {number: write.read for number, write in enumerate(writes) if write.read}
        solved = self._solve(tuple(((a, b), self._scores(reads[a], writes[b])) for a in reads for b in reads))
        for own in reads:
            total = None
            for other, read in reads.items():
                scaled = self._with(self.decay.reading(read), read.scale)
                weights = chunk.times(solved[own, other], self._by_column(scaled.factor))
                total = chunk.product(
                    weights, chunk.as_columns(chunk.operand(self._tile(scaled))), chunk.columns, total
                )
            assert total is not None
            self.parts["solved", own] = chunk.operand(total)
            for source, write in enumerate(writes):
                if write.value is None:
                    continue
                mix = None
                if write.read:
                    mix = chunk.times(solved[own, source], self._by_column(self._factor(write.scale)))
                for other, read in () if write.read else reads.items():
                    mix = square_product(chunk, solved[own, other], self._scores(read, write), mix)
                assert mix is not None
                self.parts["mix", own, source] = chunk.operand(mix)


def _is_loaded(tile: Value) -> bool:
    return (tile.args[0] if tile.op == "cast" else tile).op == "load"
