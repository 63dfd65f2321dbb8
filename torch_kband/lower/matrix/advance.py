"""The part of a chunk's work that reads the states: the outputs, and the states after it."""

from collections.abc import Mapping

from torch_kband.formula.nodes import IDENTITY, Expr
from torch_kband.lower.frame import Frame, State
from torch_kband.lower.matrix.chunk import Chunk
from torch_kband.lower.matrix.form import MatrixForm, MatrixState
from torch_kband.lower.matrix.preparation import Prepared
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value


def state_name(number: int) -> str:
    return f"state{number or ''}"


class Advance:
    """Without `values`, nothing is written but what is read, which shows what the chunk does to any state."""

    def __init__(self, chunk: Chunk, prepared: Prepared, states: State, values: bool = True) -> None:
        self.chunk, self.tiles, self._prepared, self._has_values = chunk, chunk.tiles, prepared, values
        numbered = enumerate(chunk.form.states)
        self._states = {n: (state, states[state_name(n)]) for n, state in numbered if state_name(n) in states}
        self.written = {number: self._writes(number, *pair) for number, pair in self._states.items()}

    def tile(self, *key: str | int) -> Value:
        part = self._prepared[key]
        return self.chunk.keyed(part) if isinstance(part, Expr) else part

    def factor(self, *key: str | int) -> Value | None:
        part = self._prepared.get(key)
        return self.chunk.frame(part) if isinstance(part, Expr) else part

    def _product(self, role: str, at: tuple[int, int], other: Value, axis: Axis, onto: Value | None = None) -> Value:
        """With a prepared tile over steps and keys."""
        return self.chunk.product(self.tile(role, *at), other, axis, onto)

    def _values(self, state: MatrixState) -> dict[int, Value]:
        chunk, form = self.chunk, self.chunk.form
        along = [form.value] if form.value and form.value in state.load.free else []
        return {
            position: chunk.frame.padded(write.value, form.time, 0.0, also=along)
            for position, write in enumerate(state.writes)
            if write.value and self._has_values
        }

    def _writes(self, number: int, state: MatrixState, held: Value) -> Mapping[int, Value]:
        values = self._values(state)
        written = dict(values)
        for position in state.own_reads:
            total = None
            for source, value in values.items():
                total = self._weighted(self.tile("mix", number, position, source), value, total)
            solved = self._product("solved", (number, position), held, self.chunk.keys, total)
            written[position] = named(solved, "written")
        return written

    def _weighted(self, weights: Value, rows: Value, onto: Value | None) -> Value:
        return self.chunk.product(weights, self.chunk.as_columns(self.chunk.kept(rows)), self.chunk.columns, onto)

    def states(self) -> State:
        chunk, following = self.chunk, {}
        for number, (_, held) in self._states.items():
            total = chunk.times(held, self.factor("fade", number))
            for position, rows in self.written[number].items():
                rows = chunk.times(rows, self.factor("tail", number, position))
                total = self._product("key", (number, position), rows, chunk.rows, total)
            following[state_name(number)] = total
        return following

    def reads(self) -> dict[Expr, Value]:
        chunk, known = self.chunk, dict[Expr, Value]()
        for number, (state, held) in self._states.items():
            for position, (name, _) in enumerate(state.reads):
                total = self._product("query", (number, position), held, chunk.keys)
                total = chunk.times(total, self.factor("lead", number, position))
                for write, rows in self.written[number].items():
                    total = self._weighted(self.tile("scores", number, position, write), rows, total)
                known[name] = named(total, name.name)
        return known

    def store_outputs(self) -> None:
        form = self.chunk.form
        rows: dict[Expr, Value] = {name: self.tile("row", n) for n, (name, _) in enumerate(form.row_values)}
        store_outputs(self.chunk.frame.knowing(rows | self.reads()), form)


def store_outputs(frame: Frame, form: MatrixForm) -> None:
    """The frame knows the reads and the row values."""
    for name, op, body in form.across:
        assert form.value is not None
        terms, axis = frame.padded(body, form.value, IDENTITY[op]), frame.axis(form.value)
        total = frame.tiles.reduce("sum", terms, axis) if op == "sum" else frame.largest(terms, axis)
        frame = frame.knowing({name: named(total, name.name)})
    for output in form.outputs:
        frame.store(output)
