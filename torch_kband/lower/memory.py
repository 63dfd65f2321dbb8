"""The state of the chunked lowering.

Decays are measured from the last column taken into the state, and a term with further exponents for rows or columns
carries the state's largest exponent apart. So no exponential is larger than one that eager computes too.
"""

import math

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Expr, Index, Named
from torch_kband.lower import elementary
from torch_kband.lower.factorise import Term
from torch_kband.lower.frame import Frame, Place, State, dot_sides
from torch_kband.lower.pairwise import Sweep, finite_or_zero
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value


def chunk_ends(column: Index) -> tuple[Index, Index]:
    """The last column before a chunk, and the last one in it."""
    return Index("before", column.extent), Index("last", column.extent)


class Memory:
    """What one term of a sweep keeps of the columns seen so far."""

    def __init__(self, name: str, level: str, sweep: Sweep, term: Term, row: Index, size: int) -> None:
        self.name, self.sweep, self.term, self.row, self.column, self.size = name, sweep, term, row, sweep.column, size
        # The largest exponent in the state, which is kept out of it.
        decays, is_rescaled = {term.gap, term.log_step} != {build.ZERO}, term.row_log is not build.ZERO
        needed = term.column_log is not build.ZERO or sweep.op == "max" or (decays and is_rescaled)
        self.level = level if needed else None
        self.before, self.last = chunk_ends(self.column)
        self._log_name, self._factor_name = f"{name}_log_fade", f"{name}_fade"
        self.clamps_ends = any(self.column in load.free for load in (*term.gap.loads(), *term.ratio.loads()))

    def _features(self, frame: Frame) -> tuple[Frame, Index, Expr, Expr]:
        """The frame with the dot product's index, that index, and the product's two sides."""
        assert self.term.dot is not None
        index, frame = frame.with_features(self.term.dot.index.extent)
        sides = dot_sides(rewrite.opened(self.term.dot, index)[1], self.row, self.column)
        assert sides is not None
        return frame, index, *sides

    def _with_ends(self, frame: Frame) -> Frame:
        """Place the chunk's ends, from which decays are measured."""
        tiles, chunk = frame.tiles, frame.places[self.column]
        for index, offset in ((self.before, chunk.offset - 1), (self.last, chunk.offset + self.size - 1)):
            place = Place(chunk.start, offset=offset)
            if self.clamps_ends:
                position = tiles("maximum", frame.at(index, place)(index), 0)
                final = tiles("sub", frame.writer.length(self.column), 1)
                place = Place(named(tiles("minimum", position, final), index.name))
            frame = frame.at(index, place)
        return frame if self.term.log_step is build.ZERO else frame.knowing(self._step_sums(frame))

    def _step_sums(self, frame: Frame) -> dict[Expr, Value]:
        """Each is summed for itself, never as a difference of two, which a step of -inf would turn into NaN."""
        tiles, column, axis = frame.tiles, self.column, frame.axis(self.column)
        steps = frame.padded(self.term.log_step, column, 0.0)
        following = build.all_of(integers.within(integers.shifted(column, 1), column.extent))
        next_step = rewrite.substitute(self.term.log_step, {column: integers.shifted(column, 1)})
        next_steps = frame.padded(build.where(following, next_step, build.ZERO), column, 0.0)
        next_steps = tiles("where", tiles("lt", tiles.lanes(axis), self.size - 1), next_steps, 0.0)
        so_far = tiles.scan("sum", steps, axis, reverse=False)
        reads = self.row in frame.places
        return {
            self._steps(self.row, self.before): tiles.relabel(so_far, (frame.axis(self.row),)) if reads else so_far,
            self._steps(self.last, column): tiles.scan("sum", next_steps, axis, reverse=True),
            self._steps(self.last, self.before): tiles.reduce("sum", steps, axis),
        }

    def _steps(self, later: Index, earlier: Index) -> Expr:
        return build.ZERO if self.term.log_step is build.ZERO else Named("steps", (later, earlier))

    def _gap(self, later: Index, earlier: Index) -> Expr:
        gap = rewrite.substitute(self.term.gap, {self.row: later, self.column: earlier})
        return build.add(gap, self._steps(later, earlier))

    def _product(self, later: Index, earlier: Index) -> Expr:
        """The part of the decay that is no exponential."""
        ends: dict[Index, Expr] = {self.row: later, self.column: earlier}
        ratio = rewrite.substitute(self.term.ratio, ends)
        if not self.term.power:
            return ratio
        base, steps = self.term.power  # the constant in the steps belongs to the row
        steps = rewrite.substitute(steps, ends) if later is self.row else build.sub(later, earlier)
        return build.mul(ratio, build.apply("pow", base, build.cast(steps, "float")))

    def empty(self, frame: Frame) -> State:
        state = {self.level: frame.tiles.value(-math.inf)} if self.level else {}
        if self.sweep.op == "sum":
            frame, indices = self.layout(frame)
            state[self.name] = frame.tiles.broadcast(0.0, frame.axes(indices))
        return state

    def layout(self, frame: Frame) -> tuple[Frame, list[Index]]:
        """The indices along the axes of a sum's state, and a frame that places them."""
        indices = [index for index in (self.sweep.value or build.ONE).free - {self.column} if frame.places[index].axis]
        if not self.term.dot:
            return frame, indices
        frame, feature, _, _ = self._features(frame)
        return frame, [feature, *indices]

    def read(self, frame: Frame, state: State) -> Value:
        """What the earlier columns give the chunk's rows."""
        term, tiles, level = self.term, frame.tiles, Named("level", ())
        frame = self._with_ends(frame)
        exponent = build.add(self._gap(self.row, self.before), term.row_log)
        if self.level:
            frame, exponent = (
                frame.knowing({level: self._as_unit(frame, state[self.level])}),
                build.add(exponent, level),
            )
        if self.sweep.op == "max":
            return frame(build.where(term.row_live, exponent, build.MINUS_INFINITY))
        value = state[self.name]
        if term.dot:
            frame, feature, left, right = self._features(frame)
            operands = frame.arithmetic.operands(left, right, self.sweep.value or right, unbounded=True)
            value = self._looked_up(frame, frame.padded(left, feature, 0.0), value, frame.axis(feature), operands)
        value = tiles(
            "mul", value, frame(build.mul(term.row, build.exp(exponent), self._product(self.row, self.before)))
        )
        return value if term.row_live is build.TRUE else tiles("where", frame(term.row_live), value, 0.0)

    def updated(self, frame: Frame, state: State) -> State:
        """The state with the chunk's columns taken in."""
        term, tiles, column, axis = self.term, frame.tiles, self.column, frame.axis(self.column)
        frame, after = self._with_ends(frame), {}
        fade, exponent = self._gap(self.last, self.before), build.add(self._gap(self.last, column), term.column_log)
        if self.level:
            old, new = Named("old", ()), Named("new", ())
            frame, fade = frame.knowing({old: state[self.level]}), build.add(fade, old)
            logs = frame.padded(build.where(term.column_live, exponent, build.MINUS_INFINITY), column, -math.inf)
            after = self._raised(frame, state, frame(fade), logs, axis)
            units = {old: state[self.level], new: after[self.level]}
            frame = frame.knowing({name: self._as_unit(frame, level) for name, level in units.items()})
            fade, exponent = build.sub(fade, finite_or_zero(new)), build.sub(exponent, finite_or_zero(new))
        if self.sweep.op == "max":
            return after

        def live(expr: Expr) -> Expr:
            return build.where(term.column_live, expr, build.ZERO)

        faded = build.mul(build.exp(fade), self._product(self.last, self.before))
        kept = tiles("mul", state[self.name], frame(faded))
        scale = build.mul(term.column, build.exp(exponent), self._product(self.last, column))
        values = frame.padded(live(build.mul(self.sweep.value or build.ONE, scale)), column, 0.0)
        if not term.dot:
            return after | {self.name: tiles("add", kept, tiles.reduce("sum", values, axis))}
        frame, feature, _, right = self._features(frame)
        keys = tiles.masked(frame.places[feature].valid, frame.padded(live(right), column, 0.0), 0.0)
        plain = self.sweep.value is not None and scale is build.ONE
        operands = frame.arithmetic.operands(right, self.sweep.value or right, unbounded=not plain)
        return after | {self.name: self._written(frame, keys, values, axis, operands, kept)}

    def unfaded(self, frame: Frame) -> State:
        """The decay across no columns, as an exponent and a factor. Those that never change are left out."""
        ends, value = (self.last, self.before), frame.tiles.value
        log = {} if self._gap(*ends) is build.ZERO else {self._log_name: value(0.0)}
        return log | ({} if self._product(*ends) is build.ONE else {self._factor_name: value(1.0)})

    def faded(self, frame: Frame, so_far: State) -> State:
        """That decay, continued across the chunk."""
        frame, ends = self._with_ends(frame), (self.last, self.before)
        steps = {self._log_name: ("add", self._gap(*ends)), self._factor_name: ("mul", self._product(*ends))}
        return {name: frame.tiles(op, so_far[name], frame(x)) for name, (op, x) in steps.items() if name in so_far}

    def joined(self, frame: Frame, state: State, later: State) -> State:
        """The state after further columns. `later` holds the decay across them, and the state that they alone give."""
        tiles, after = frame.tiles, {}
        log, factor, added = later.get(self._log_name), later.get(self._factor_name, 1.0), later.get(self.name)
        if self.level:
            log = tiles("add", state[self.level], log or 0.0)
            after[self.level] = top = tiles("maximum", log, later[self.level])
            unit = tiles("where", tiles("eq", top, -math.inf), 0.0, top)
            log = tiles("sub", log, unit)
            added = added and tiles("mul", added, elementary.exp(tiles, tiles("sub", later[self.level], unit)))
        if added:
            fade = tiles("mul", elementary.exp(tiles, log) if log else 1.0, factor)
            # Before the first live column, a decay that grows may overflow where eager computes none.
            kept = tiles("where", tiles("eq", state[self.name], 0.0), 0.0, tiles("mul", state[self.name], fade))
            after[self.name] = tiles("add", kept, added)
        return after

    def _looked_up(self, frame: Frame, queries: Value, state: Value, axis: Axis, operands: Operands) -> Value:
        return frame.contract(queries, state, axis, operands)

    def _written(self, frame: Frame, keys: Value, values: Value, axis: Axis, operands: Operands, onto: Value) -> Value:
        return frame.contract(keys, values, axis, operands, onto)

    def _raised(self, frame: Frame, state: State, faded: Value, logs: Value, axis: Axis) -> State:
        """The level after the chunk."""
        assert self.level
        return {self.level: frame.tiles("maximum", faded, frame.tiles.reduce("max", logs, axis))}

    def _as_unit(self, frame: Frame, level: Value) -> Value:
        """A level, as what the state is measured in."""
        return level
