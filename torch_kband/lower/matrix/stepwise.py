"""One step of matrix states in float32, for inputs on which a chunk's terms cancel badly or are not finite."""

from functools import cache

from torch_kband.formula import build
from torch_kband.formula.nodes import Const, Expr, Op
from torch_kband.lower.frame import Frame, State
from torch_kband.lower.matrix.advance import state_name, store_outputs
from torch_kband.lower.matrix.form import MatrixForm, MatrixState, Read
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


def take_step(frame: Frame, form: MatrixForm, states: State) -> State:
    """Stores the step's outputs. The frame stands at its time."""
    known: dict[Expr, Value] = {name: frame(expr) for name, expr in form.row_values}
    following = {}
    for number, state in enumerate(form.states):
        step = _Step(frame, form, state, states[state_name(number)])
        following[state_name(number)] = step.after
        known |= {name: step.read(read) for name, read in state.reads}
    store_outputs(frame.knowing(known), form)
    return following


class _Step:
    def __init__(self, frame: Frame, form: MatrixForm, state: MatrixState, before: Value) -> None:
        self.frame, self.key, self.before, tiles = frame, form.key, before, frame.tiles
        decayed = tiles("mul", before, frame.padded(state.decay, form.key, 1.0))
        self.decayed = total = self._cleared(decayed, state.decay)
        for write in state.writes:
            written = tiles("mul", frame(write.scale), frame(write.value)) if write.value else tiles.value(0.0)
            if write.read:
                written = tiles("add", written, self.read(write.read))
            outer = tiles("mul", frame.padded(write.key, form.key, 0.0), written)
            total = tiles("add", total, self._cleared(outer, write.key))
        self.after = named(total, "following")

    def read(self, read: Read) -> Value:
        frame, tiles = self.frame, self.frame.tiles
        held = self.after if read.written else self.decayed if read.decayed else self.before
        terms = self._cleared(tiles("mul", frame.padded(read.query, self.key, 0.0), held), read.query)
        total = tiles.reduce("sum", tiles.masked(frame.places[self.key].valid, terms, 0.0), frame.axis(self.key))
        return self._cleared(tiles("mul", frame(read.scale), total), read.scale)

    def _cleared(self, product: Value, factor: Expr) -> Value:
        """A choice that drops a term drops its NaN too, which the factor of 0 that stands for it would not."""
        dropped = chooses_zero(factor)
        return product if dropped is build.FALSE else self.frame.tiles("where", self.frame(dropped), 0.0, product)


def chooses_zero(factor: Expr) -> Expr:
    @cache
    def condition(expr: Expr) -> Expr:
        match expr:
            case Op("where" | "join", (choice, then, otherwise)):
                return build.where(choice, condition(then), condition(otherwise))
            case Op("add" | "sub", sides):
                return build.all_of(map(condition, sides))
            case Op("mul", sides):
                return build.any_of(map(condition, sides))
            case Op("div", (dividend, _)):
                return condition(dividend)
        return Const(expr is build.ZERO)

    return condition(factor)
