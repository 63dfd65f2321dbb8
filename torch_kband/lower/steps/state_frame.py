"""A frame for the step of a recurrence: its carries are tiles on chip, which it reads at any positions."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf, prod

import torch

from torch_kband.formula import build, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import IDENTITY, Expr, Fold, Index, Load, Op, Output, Reduce, Scan, Tensor
from torch_kband.formula.recurrence import Carry
from torch_kband.lower import elementary
from torch_kband.lower.frame import Frame, Place, Same, block_of, dot_sides, fixed_width
from torch_kband.lower.steps.independence import MAX_STATE, Walk, padded_size
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

# The order of axes within a tile. Each kind leaves room for several.
LANE, MIXED, TERM, TIME = 0, 100, 200, 300
SMALLEST_DOT = 16


def lane_sizes(walk: Walk, lanes: int) -> dict[Index, int]:
    """How many values of each independent index a program takes, those that gain most from sharing first."""
    accesses = [*walk.step_loads, *(output.target for output in walk.form.outputs)]

    def cost(index: Index) -> tuple[int, int, int]:
        own = [access for access in accesses if index in access.free]
        strides = (n for x in own for position, n in zip(x.indices, x.tensor.spec.strides) if index in position.free)
        unshared = sum(walk.width(x) for x in own if walk.width(x) > 1)
        return unshared, -sum(stride == 1 for stride in strides), -index.extent

    sizes = {}
    for index in sorted(walk.independent, key=cost):
        sizes[index] = min(lanes, padded_size(index.extent))
        if lanes == SMALLEST_DOT and has_matrix(walk):
            sizes[index] = lanes  # the rows of a matrix product, however few there are
        lanes //= sizes[index]
    return sizes


def has_matrix(walk: Walk) -> bool:
    """Whether a step reads something from memory that has two indices on chip, as the weights of a product do."""
    return any(len(load.free - {*walk.independent, walk.form.time}) > 1 for load in walk.step_loads)


class StateFrame(Frame):
    """Making one lays out the grid: a program for each block of the indices in `lanes`."""

    room = MAX_STATE  # entries of the terms that a sum takes at a time

    def __init__(self, draft: KernelDraft, walk: Walk, lanes: Mapping[Index, int], terms: int) -> None:
        draft.learn_sizes(*walk.targets, *walk.step_loads)
        writer, places = Writer(draft), {}
        self.numbers = writer.spread(list(lanes.items()))
        for rank, (index, size) in enumerate(reversed(list(lanes.items())), LANE):
            start, axis = writer.tiles("mul", self.numbers[index], size), Axis(rank, f"{index.name}_lane", size)
            places[index] = block_of(writer, index, axis, start) if size > 1 else Place(start)
        for rank, index in enumerate(walk.mixed, MIXED):
            places[index] = fixed_width(writer, index, Axis(rank, index.name, padded_size(index.extent)))
        super().__init__(writer, places)
        self.walk, self.form = walk, walk.form
        self.terms = terms  # a sum over a matrix in memory takes this many at a time
        self.state: dict[Tensor, Value] = {}

    def holding(self: Same, state: Mapping[Tensor, Value]) -> Same:
        frame = self.knowing({})
        assert isinstance(frame, StateFrame)
        frame.state = dict(state)
        return frame

    def as_state(self, carry: Carry, expr: Expr) -> Value:
        """A tile along all the carry's axes, in the type that holds it."""
        dtype = {"float": "float32", "bool": "int1", "int": "int32"}[carry.before.kind]
        value = self.tiles.cast(self(expr), "int64" if carry.after.spec.dtype == torch.int64 else dtype)
        return self.along(value, self.axes(carry.before.free))

    def along(self, value: Value, axes: Iterable[Axis]) -> Value:
        return self.tiles.broadcast(value, tuple(sorted({*value.axes, *axes})))

    def store_once(self, output: Output, only_if: Value | None = None) -> None:
        """Programs that differ in an index which the output lacks all compute it, and the first stores it."""
        lacking = (index for index in self.walk.independent if index not in output.target.free)
        self.store(output, self.tiles.all_of(only_if, *(self.tiles("eq", self.numbers[x], 0) for x in lacking)))

    def pick(self, value: Value, axis: Axis, position: Value) -> Value:
        """The entries at a position along the axis. The others may hold anything."""
        tiles = self.tiles
        chosen = tiles("eq", tiles.lanes(axis), position)
        if value.dtype == "int1":
            return tiles("eq", self.pick(tiles.cast(value, "int32"), axis, position), 1)
        return tiles.reduce("sum", tiles("where", chosen, value, 0.0 if "float" in value.dtype else 0), axis)

    def _emit(self, expr: Expr) -> Value:
        if isinstance(expr, Load) and (carry := self.form.carry_of(expr)):
            pairs = zip(carry.before.indices, expr.indices)
            moves = [(self.axis(x), position) for x, position in pairs if isinstance(x, Index) and x in self.walk.mixed]
            return self._read(self.state[expr.tensor], moves)
        if isinstance(expr, Scan):
            return self._running(expr)
        if isinstance(expr, Op) and expr.name == "exp" and (value := self._decay(expr.args[0])):
            return value
        if isinstance(expr, Op) and expr.name == "tanh" and self.arithmetic.narrow and self.form.reads_state(expr):
            return elementary.prompt_tanh(self.tiles, self(expr.args[0]))
        return super()._emit(expr)

    def _decay(self, exponent: Expr) -> Value | None:
        """exp(rate * x) with one product a step, if the rate is the same at every step."""
        tiles, (factor, rest) = self.tiles, build.constant_factor(exponent)
        match rest:
            case Op("mul", sides):
                steady = [self.form.time not in side.free and not self.form.reads_state(side) for side in sides]
                if sum(steady) == 1:
                    rate, other = map(self, sides if steady[0] else sides[::-1])
                    scaled = tiles("mul", factor * elementary.LOG2_E, rate)
                    finite = tiles("lt", tiles("abs", rate), inf)  # then it stays so, since x may be 0
                    return tiles(
                        "exp2", tiles("mul", tiles("where", finite, tiles("saturated", scaled), scaled), other)
                    )
        return None

    def _read(self, value: Value, moves: Sequence[tuple[Axis, Expr]]) -> Value:
        """The tile with each of these axes read at a position."""
        tiles, names, rest = self.tiles, {}, []
        kept = set(value.axes) - {axis for axis, _ in moves}
        for number, (axis, position) in enumerate(moves):
            place = self.places[position] if isinstance(position, Index) else Place()
            if place.axis and not place.start and place.axis.size == axis.size and place.axis not in kept:
                names[axis] = place.axis
                kept.add(place.axis)
            else:
                names[axis] = Axis(axis.rank, f"{axis.name}_source{number}", axis.size)
                rest.append((names[axis], self(position)))
        value = tiles.renamed(value, names)
        for axis, positions in sorted(rest, key=lambda move: len(move[1].axes)):
            value = self._gathered(value, axis, positions)
        return value

    def _gathered(self, value: Value, axis: Axis, positions: Value) -> Value:
        tiles, new = self.tiles, [other for other in positions.axes if other not in value.axes]
        if len(new) != 1:
            if value.elements * prod(other.size for other in new) > 4 * MAX_STATE:
                raise Unsupported("a step rearranges too large a state")
            return self.pick(value, axis, positions)
        if value.dtype == "int1":
            return tiles("eq", self._gathered(tiles.cast(value, "int32"), axis, positions), 1)
        # Lanes that a mask or a choice discards may point anywhere.
        inside = tiles.cast(tiles("minimum", tiles("maximum", positions, 0), axis.size - 1), "int32")
        source = Axis(new[0].rank, new[0].name, axis.size)
        value = tiles.renamed(value, {axis: source})
        axes = tuple(new[0] if other == source else other for other in value.axes)
        return tiles.make("gather", (value, tiles.broadcast(inside, axes)), axes, value.dtype, axes.index(new[0]))

    def _opened(self, fold: Fold, size: int, start: Value | None = None) -> tuple["StateFrame", Index, Expr]:
        """The body with its index along an axis: where possible, the one along which the state lies already."""
        for load, carry in ((x, y) for x in fold.body.loads() if (y := self.form.carry_of(x)) and not start):
            for own, position in zip(carry.before.indices, load.indices):
                if position is not fold.index or not isinstance(own, Index) or own in fold.free:
                    continue
                if own.extent == fold.index.extent and self.axis(own).size == size:
                    return self, *rewrite.opened(fold, own)
        index = rewrite.fresh_index(fold.index.extent, self.places)
        axis = Axis(TERM + len(self.places), "term", size)
        place = fixed_width(self.writer, index, axis, start) if size > 1 else Place(start)
        return self.at(index, place), *rewrite.opened(fold, index)

    def _filled(self, expr: Expr, index: Index, fill: float) -> Value:
        value, place = self(expr), self.places[index]
        if fill or not isinstance(expr, Load) or self.form.carry_of(expr) or index not in expr.free:
            value = self.tiles.masked(place.valid, value, fill)
        return self.along(value, self.axes([index]))

    def _running(self, scan: Scan) -> Value:
        size = padded_size(scan.index.extent)
        if self.form.time in scan.position.free or size > MAX_STATE:
            raise Unsupported("a step reads a running sum along time, or along a very long axis")
        frame, index, body = self._opened(scan, size)
        axis = frame.axis(index)
        running = self.tiles.scan(scan.op, frame._filled(body, index, IDENTITY[scan.op]), axis, scan.reverse)
        return self._read(running, [(axis, scan.position)])

    def _reduce(self, fold: Reduce) -> Value:
        """In one piece if that fits on chip, else in a loop over blocks of terms."""
        tiles, extent = self.tiles, fold.index.extent
        tiled = [index for index, place in self.places.items() if place.axis and index in fold.free]
        with_time = {self.form.time} & set(self.places) if self.form.reads_state(fold) else set()
        axes, size = self.axes({*tiled, *with_time}), padded_size(extent)
        matrices = len(axes) == len(tiled) == 2 and min(axis.size for axis in axes) >= SMALLEST_DOT
        by_dot = matrices and fold.op == "sum" and dot_sides(rewrite.opened(fold)[1], *tiled) is not None
        size = max(size, SMALLEST_DOT) if by_dot else size
        beside = max(axis.size for axis in axes) if by_dot else prod(axis.size for axis in axes)
        most = max(self.room // beside, SMALLEST_DOT if by_dot else 1)
        loads = (load for load in fold.body.loads() if not self.form.carry_of(load))
        if any(fold.index in load.free and not load.free.isdisjoint(tiled) for load in loads):
            most = min(most, self.terms)

        def part(size: int, start: Value | None) -> Value:
            frame, index, body = self._opened(fold, size, start)
            if size == 1:
                return frame(body)
            if by_dot and (sides := dot_sides(body, *tiled)):
                left, right = (frame._filled(side, index, 0.0) for side in sides)
                if len(left.axes) == len(right.axes) == 2:
                    operands = self.arithmetic.operands(*sides)
                    return named(self.contract(left, right, frame.axis(index), operands), "dots")
            terms, axis = frame._filled(body, index, IDENTITY[fold.op]), frame.axis(index)
            return tiles.reduce("sum", terms, axis) if fold.op == "sum" else self.largest(terms, axis)

        def add_block(start: Value, state: dict[str, Value]) -> dict[str, Value]:
            return {
                "partial": tiles("add" if fold.op == "sum" else "maximum_or_nan", *state.values(), part(most, start))
            }

        if size <= most:
            return part(size, None)
        empty = {"partial": tiles.broadcast(IDENTITY[fold.op], axes)}
        return tiles.loop("first_term", (0, extent, most), empty, add_block, cdiv(extent, most))["partial"]
