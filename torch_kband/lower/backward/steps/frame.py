"""A frame that differentiates one step of a recurrence."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Expr, Index, Load, Op, Output
from torch_kband.formula.recurrence import Carry
from torch_kband.lower.backward.steps import edges
from torch_kband.lower.backward.steps.route import LARGEST_TILE, Route
from torch_kband.lower.backward.tape import Tape, Taping
from torch_kband.lower.frame import Place, State
from torch_kband.lower.steps.block import Block
from torch_kband.lower.steps.state_frame import StateFrame
from torch_kband.tile.adjoint import Edge, Masks
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value


def key(carry: Carry) -> str:
    """Its name in a `State`."""
    return carry.before.tensor.name


class StepFrame(Taping, StateFrame):
    room = LARGEST_TILE  # a sum in an inner loop has no derivative
    # If set, what is the same at every step becomes a leaf, whose cotangents add up before they go further.
    steady: dict[Value, tuple["StepFrame", Expr]] | None = None

    block: Block | None = None  # from which the step has its loads
    rows: Collection[Load] = ()  # those of them whose gradients can be stored for the whole block

    def __init__(self, route: Route, lanes: Mapping[Index, int]) -> None:
        super().__init__(route.draft, route.walk, lanes, LARGEST_TILE)
        self.route = route

    def entering(self, state: State, taped: bool = False) -> "StepFrame":
        """A frame that holds these carries, each as a leaf of its own: two of them may be one value."""
        tape = Tape(self.tiles, self.route.wiring, self.route.collector) if taped else None
        carries = (carry for carry in self.form.carries if key(carry) in state)
        frame = self.taped(tape).holding({x.before.tensor: self._leaf(state[key(x)], key(x)) for x in carries})
        if not (tape and self.block):
            return frame
        wanted = [load for load in self.block.loads if tape.collector.wants(load.tensor)]
        frame.rows = [load for load in wanted if not any(position.reads_data for position in load.indices)]
        frame = frame.knowing({load: self._leaf(self._spread(load), "row") for load in frame.rows})
        for load in wanted:
            row = frame(load)
            tape.loads.setdefault(row.args[0] if row.op == "cast" else row, (frame, load))
        return frame

    def _spread(self, load: Load) -> Value:
        """A number that all lanes read, once for each: their cotangents are then summed for a whole block at once."""
        row, tiled = self(load), [index for index, place in self.places.items() if place.axis]
        if len(tiled) == 1 and all(tiled[0] in target.free for target in self.walk.targets):
            return self.along(row, self.axes(tiled))
        return row

    def advance(self) -> State:
        """Takes the step. One past the end leaves the state as it is."""
        following, valid = State(), self.places[self.form.time].valid
        for carry in (carry for carry in self.form.carries if carry.before.tensor in self.state):
            new = self.tiles.masked(valid, self.as_state(carry, carry.update), self.state[carry.before.tensor])
            following[key(carry)] = self.state[carry.after] = named(new, carry.after.name)
        return following

    @property
    def record(self) -> Tape:
        assert self.tape is not None
        return self.tape

    @property
    def leaves(self) -> dict[Value, str]:
        """The carries that have a cotangent, as the step finds them."""
        return {self.state[carry.before.tensor]: key(carry) for carry in self.route.active}

    def address(self, access: Load) -> tuple[Value, Value | None]:
        return self._address(access)

    def inside(self, expr: Expr) -> Masks:
        return tuple(place.valid for index, place in self.places.items() if place.valid and index in expr.free)

    def seed(self, result: Output, only_if: Value | None = None) -> None:
        """From the cotangent in its target. Of the programs that compute the same result, the first counts."""
        target = result.target
        first = (self.tiles("eq", self.numbers[x], 0) for x in self.walk.independent if x not in target.free)
        self.record.seed(self(result.value), self(target), self._address(target)[1], only_if, *first)

    def _leaf(self, value: Value, name: str) -> Value:
        return self.tiles.make("stop", (value,), value.axes, value.dtype, name)

    def _emit(self, expr: Expr) -> Value:
        if self.steady is None or not self.route.is_steady(expr):
            return super()._emit(expr)
        plain = self.taped(None)
        plain.steady = None
        leaf = self._leaf(plain(expr), "steady")
        self.steady.setdefault(leaf, (plain, expr))
        return leaf

    def _in_time(self, expr: Expr) -> Masks:
        place = self.places.get(self.form.time)
        return (place.valid,) if place and place.valid and self.form.reads_state(expr) else ()

    def _masks(self, node: Op, live: Expr) -> Masks:
        return (*super()._masks(node, live), *self._in_time(node))

    def _filled(self, expr: Expr, index: Index, fill: float) -> Value:
        """The backward products sum over an operand's other axes, so it must be clean along those too."""
        value = super()._filled(expr, index, fill)
        if fill or len(value.axes) != 2 or (isinstance(expr, Load) and not self.form.carry_of(expr)):
            return value
        return self.tiles.masked(self.tiles.all_of(*self.inside(expr), *self._in_time(expr)), value, 0.0)

    def _read(self, value: Value, moves: Sequence[tuple[Axis, Expr]]) -> Value:
        if self.tape and value.op == "scan" and value.detail[0] == "prod":
            pull = partial(edges.through_products, self.tiles, running=value)
            self.tape.adjoint.define(value, Edge(value.args[0], pull, pointwise=False))
        return super()._read(value, moves)

    def _gathered(self, value: Value, axis: Axis, positions: Value) -> Value:
        result = super()._gathered(value, axis, positions)
        if self.tape and result.op == "gather" and result.dtype == "float32":
            pull = partial(self._returned, readers=result.axes[result.detail], entries=axis, positions=positions)
            self.tape.adjoint.define(result, Edge(value, pull, pointwise=False))
        return result

    def _returned(self, cotangent: Value, readers: Axis, entries: Axis, positions: Value) -> Value:
        """Each reader's cotangent, moved to the entry that it read."""
        tiles, plain = self.tiles, self.taped(None)
        position = next(expr for expr, value in self._done.items() if value is positions and expr.kind == "int")
        index = next((x for x in position.free if self.places[x].axis == readers), None)
        if index and positions.axes == (readers,):
            is_ring = isinstance(position, Op) and position.name == "mod"
            entry = rewrite.fresh_index(index.extent if is_ring else entries.size, self.places, "entry")
            if reader := edges.reader_of(entry, position, index):
                plain = plain.at(entry, Place(None, entries))
                is_read = plain(build.all_of(integers.within(reader, index.extent)))
                is_read = tiles("and", tiles("lt", tiles.lanes(entries), entry.extent), is_read)
                return tiles("where", is_read, plain._gathered(cotangent, readers, plain(reader)), 0.0)
        return edges.scattered(tiles, cotangent, readers, entries, positions)
