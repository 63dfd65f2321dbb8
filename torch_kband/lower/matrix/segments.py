"""Splitting time over programs: what each segment does to a state, and the state that the earlier ones leave."""

from collections.abc import Callable, Mapping

from torch_kband.formula.nodes import Index
from torch_kband.lower.frame import Frame, State
from torch_kband.lower.matrix.advance import Advance, state_name
from torch_kband.lower.matrix.chunk import MIDDLE, Chunk, Products, key_axis
from torch_kband.lower.matrix.form import MatrixForm
from torch_kband.lower.matrix.preparation import Prepared
from torch_kband.lower.matrix.shelf import Grid, Shelf
from torch_kband.lower.precision import Operands
from torch_kband.tile.program import Axis, Value

Numbers = Mapping[Index, Value]  # of a program's blocks
Visit = Callable[[Chunk, Prepared, Numbers, State], State]
Walk = Callable[[State, Visit], State]  # over a program's own chunks
Move = Callable[[Chunk, Prepared, Numbers, State, bool], Advance]  # across one chunk, with its values or without


class Segments:
    def __init__(self, form: MatrixForm, count: int, batch: Grid, operands: Operands, move: Move) -> None:
        self.form, self.operands, self._move = form, operands, move
        self.own, self.earlier = Index("segment", count), Index("earlier", count - 1)
        self._added = Shelf[str]("added", [(self.earlier, 1), *batch], form.value)
        self._moved = Shelf[str]("moved", [(self.earlier, 1), *batch])
        self._keys = key_axis(form)
        self._middle = Axis(MIDDLE, "m", self._keys.size)

    def _with_fades(self, frame: Frame, walk: Walk, states: State, values: bool) -> State:
        fades = {f"fade{number}": number for number in range(len(self.form.states))}

        def visit(chunk: Chunk, prepared: Prepared, here: Numbers, state: State) -> State:
            advance = self._move(chunk, prepared, here, state, values)
            return advance.states() | {x: chunk.times(state[x], advance.factor("fade", n)) for x, n in fades.items()}

        return walk(states | dict.fromkeys(fades, frame.tiles.broadcast(1.0, (self._keys,))), visit)

    def summarise(self, frame: Frame, numbers: Numbers, walk: Walk) -> None:
        states = enumerate(self.form.states)
        empty = {state_name(n): frame.tiles.broadcast(0.0, frame.axes(state.load.free)) for n, state in states}
        self._added.store(frame, numbers, self._with_fades(frame, walk, empty, values=True).items())

    def transit(self, frame: Frame, numbers: Numbers, walk: Walk) -> None:
        """The fade stays apart in float32: rounded along with the rest, it would wear down a lasting state."""
        tiles = frame.tiles
        identity = tiles("where", tiles("eq", tiles.lanes(self._keys), tiles.lanes(self._middle)), 1.0, 0.0)
        coupled = {state_name(n): n for n, state in enumerate(self.form.states) if state.is_coupled}
        final = self._with_fades(frame, walk, dict.fromkeys(coupled, identity), values=False)
        moves = {x: tiles("sub", final[x], tiles("mul", identity, final[f"fade{n}"])) for x, n in coupled.items()}
        self._moved.store(frame, numbers, zip(moves, map(Products(frame, self.operands).operand, moves.values())))

    def first_state(self, frame: Frame, numbers: Numbers) -> State:
        """Of the program's segment."""
        return self.carried(frame, numbers, self.initial(frame))

    def initial(self, frame: Frame) -> State:
        states = enumerate(self.form.states)
        return {state_name(n): frame.padded(x.initial, self.form.key, 0.0, also=x.load.free) for n, x in states}

    def carried(self, frame: Frame, numbers: Numbers, initial: State) -> State:
        """Through the segments before the program's."""
        products = Products(frame, self.operands)
        if self.own not in numbers:
            return initial

        def step(segment: Value, state: State) -> State:
            here, following = {**numbers, self.earlier: segment}, {}
            added, moved = self._added.tiles(frame, here), self._moved.tiles(frame, here)
            for number, (name, held) in enumerate(state.items()):
                total = frame.tiles("add", products.times(held, added[f"fade{number}"]), added[name])
                if name in moved:
                    held = frame.tiles.renamed(held, {self._keys: self._middle})
                    total = products.product(moved[name], held, self._middle, total)
                following[name] = total
            return following

        return frame.tiles.loop("earlier", (0, numbers[self.own], 1), initial, step, self.earlier.extent / 2)
