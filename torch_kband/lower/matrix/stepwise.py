"""One step of matrix states in float32, as the user wrote it, for inputs on which a chunk's terms cancel badly."""

from torch_kband.formula.nodes import Expr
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
        self.decayed = total = tiles("mul", before, frame.padded(state.decay, form.key, 1.0))
        for write in state.writes:
            written = tiles("mul", frame(write.scale), frame(write.value)) if write.value else tiles.value(0.0)
            if write.read:
                written = tiles("add", written, self.read(write.read))
            total = tiles("add", total, tiles("mul", frame.padded(write.key, form.key, 0.0), written))
        self.after = named(total, "following")

    def read(self, read: Read) -> Value:
        frame, tiles = self.frame, self.frame.tiles
        held = self.after if read.written else self.decayed if read.decayed else self.before
        total = tiles.reduce("sum", tiles("mul", frame.padded(read.query, self.key, 0.0), held), frame.axis(self.key))
        return tiles("mul", frame(read.scale), total)
