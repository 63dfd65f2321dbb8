"""The streamed lowering: a program holds a block of rows and sweeps tiles of columns past it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from torch_kband.formula import build, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import IDENTITY, Const, Expr, Fold, Index, Load, Op, Reduce, Scan
from torch_kband.lower import elementary, stages
from torch_kband.lower.columns import Stretch, Survey, band_stretches, needs_survey, write_survey
from torch_kband.lower.frame import CHANNEL, COLUMN, ROW, Frame, Place, State, block_of, dot_sides, fixed_width
from torch_kband.lower.mask import STARVED, Mask, find_mask, where_live
from torch_kband.lower.pairwise import Pairwise, Running, Sweep, buffered, finite_or_zero, recognise
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft, Writer
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_TAME = {"add", "sub", "mul", "abs", "maximum", "minimum", "sigmoid", "tanh", "sin", "cos", "erf"}


def passes(shape: Pairwise) -> list[list[Sweep]]:
    """The sweeps that can share one trip over the columns, in the order of those trips."""

    def trip(sweep: Sweep) -> tuple[int, str]:
        return sweep.level, sweep.column.name

    return [list(group) for _, group in groupby(sorted(shape.sweeps, key=trip), trip)]


def can_scan_by_dot(running: Running) -> bool:
    """A product with zeros would turn an infinite term into NaN, so the terms must be finite when the dots are."""

    def tame(expr: Expr) -> bool:
        match expr:
            case Const(value):
                return bool(abs(value) < 1e4)
            case Op("where" | "join", (_, then, otherwise)):
                return tame(then) and tame(otherwise)
            case Op("log1p", (Op("exp", (Op("mul", (Const(factor), Op("abs") as size)),)),)):
                return factor < 0 and tame(size)
            case Op(name, args):
                return name in _TAME and all(map(tame, args))
        return isinstance(expr, Reduce)

    return running.op == "sum" and tame(running.term)


def write_stages(draft: KernelDraft, shape: Pairwise) -> None:
    draft.learn_sizes(*(output.target for output in shape.outputs))
    draft.learn_sizes(*(build.mul(sweep.weight, sweep.value or build.ONE) for sweep in shape.sweeps))
    for stage in shape.stages:
        if isinstance(stage.value, Scan):
            stages.write_scan(draft, stage)
        else:  # a reduction down the columns: itself pairwise, with rows and columns exchanged
            name = stage.target.tensor.name
            draft.add_stage_buffer(stage)
            inner = KernelDraft(draft.arithmetic, draft.functions, draft.launches, draft.buffers, draft.cost)
            write(inner, recognise((stage,), f"{name}_"), Schedule("streamed", stages=2), f"fill_{name}")


def program_frame(writer: Writer, shape: Pairwise, numbers: dict[Index, Value], values: int) -> Frame:
    """The frame of a program's batch entry and channels."""
    places = {index: Place(numbers[index]) for index in shape.batch}
    if channel := shape.channel:
        start = named(writer.tiles("mul", numbers[channel], values), "e0") if channel in numbers else None
        places[channel] = fixed_width(writer, channel, Axis(CHANNEL, "e", values), start)
    return Frame(writer, places)


def channel_blocks(shape: Pairwise, values: int) -> list[tuple[Index, int]]:
    return [(shape.channel, values)] if shape.channel and shape.channel.extent > values else []


def accumulate(frame: Frame, sweep: Sweep, weight: Expr, onto: Value) -> Value:
    """`onto`, combined with the sweep's terms in the frame's tile of columns."""
    tiles, column, axis = frame.tiles, sweep.column, frame.axis(sweep.column)
    weights = frame.padded(weight, column, IDENTITY[sweep.op], also=sweep.weight.free)
    named(weights, "scores" if sweep.op == "max" else "weights")
    if sweep.keeps_nan:
        return tiles("maximum_or_nan", onto, frame.largest(weights, axis))
    if sweep.value is None:
        return tiles("add" if sweep.op == "sum" else "maximum", onto, tiles.reduce(sweep.op, weights, axis))
    at_most_one = sweep.peak is not None and isinstance(sweep.weight, Op) and sweep.weight.name == "exp"
    operands = frame.arithmetic.operands(sweep.value, unbounded=not at_most_one)
    return frame.contract(weights, frame.padded(sweep.value, column, 0.0), axis, operands, onto)


def write(draft: KernelDraft, shape: Pairwise, schedule: Schedule, name: str = "streamed") -> None:
    write_stages(draft, shape)
    shape = _with_loaded_columns(draft, shape, name)
    trips = [(sweeps, *_find_blocks(draft, shape, sweeps, schedule)) for sweeps in passes(shape)]

    writer, row = Writer(draft), shape.row
    tiles, rows, batch = writer.tiles, [(row, schedule.rows)], [(index, 1) for index in reversed(shape.batch)]
    numbers = writer.spread(
        channel_blocks(shape, schedule.values) + (batch + rows if schedule.heads_first else rows + batch)
    )
    block = numbers[row]
    if any(mask.band.low > -math.inf or survey for _, mask, survey in trips):  # the longest rows start first
        block = tiles("sub", tiles("sub", writer.blocks(row, schedule.rows), 1), block)
    first_row = named(tiles("mul", block, schedule.rows), "i0")
    frame = program_frame(writer, shape, numbers, schedule.values)
    frame = frame.at(row, block_of(writer, row, Axis(ROW, "r", schedule.rows), first_row))

    for sweeps, mask, survey in trips:
        trip = _Pass(frame, shape, sweeps, schedule)
        if survey:
            stretches = survey.stretches(frame, block, schedule.columns)
        else:
            stretches = band_stretches(frame, row, sweeps[0].column, mask.band, schedule.columns)
        frame = trip.run(stretches, mask.guards)
    for output in shape.outputs:
        frame.store(output)
    comment = "One block of rows against tiles of columns. The score matrix is never stored."
    writer.finish(name, comment, schedule.warps, schedule.stages, schedule.max_registers)


def _find_blocks(
    draft: KernelDraft, shape: Pairwise, sweeps: list[Sweep], schedule: Schedule
) -> tuple[Mask, Survey | None]:
    mask, column = find_mask(shape, sweeps, read_inputs=True), sweeps[0].column
    if not (schedule.survey and needs_survey(mask, shape.row, column)):
        return find_mask(shape, sweeps, read_inputs=False), None
    gains = any(where_live(sweep.weight, mask.live) is not sweep.weight for sweep in sweeps)
    return mask, write_survey(draft, shape, column, mask, schedule, gains and not shape.running_in(sweeps))


def _with_loaded_columns(draft: KernelDraft, shape: Pairwise, name: str) -> Pairwise:
    """Operands computed from the columns alone go to buffers, since every block of rows would compute them again."""
    buffers: dict[Expr, Load] = {}

    def loaded(operand: Expr, column: Index, feature: Index) -> Expr:
        indices = (*(index for index in shape.batch if index in operand.free), column, feature)
        if isinstance(operand, Load) or operand.names() or operand.depth or operand.free != set(indices):
            return operand
        if operand not in buffers:
            dtype = getattr(torch, draft.arithmetic.operands(operand).dtype)
            stage = buffered(f"{name}_operand{len(buffers)}", indices, operand, dtype)
            stages.write_map(draft, stage)
            buffers[operand] = stage.target
        return buffers[operand]

    def in_dots(expr: Expr, column: Index) -> Expr:
        def rule(node: Expr, _: Callable[[Expr], Expr]) -> Expr | None:
            if isinstance(node, Reduce) and node.op == "sum" and {shape.row, column} <= node.free:
                feature, body = rewrite.opened(node)
                if sides := dot_sides(body, shape.row, column):
                    return rewrite.reduce("sum", feature, build.mul(sides[0], loaded(sides[1], column, feature)))
            return node if isinstance(node, Fold) else None

        return rewrite.transform(expr, rule)

    sweeps = []
    for sweep in shape.sweeps:
        value = sweep.value and shape.channel and loaded(sweep.value, sweep.column, shape.channel)
        sweeps.append(replace(sweep, weight=in_dots(sweep.weight, sweep.column), value=value))
    running = tuple(replace(each, term=in_dots(each.term, each.column)) for each in shape.running)
    return replace(shape, sweeps=tuple(sweeps), running=running)


class _Pass:
    """One trip over the columns."""

    def __init__(self, frame: Frame, shape: Pairwise, sweeps: Sequence[Sweep], schedule: Schedule) -> None:
        self.frame, self.tiles, self.sweeps, self.schedule = frame, frame.tiles, sweeps, schedule
        self.row, self.column, self.axis = shape.row, sweeps[0].column, Axis(COLUMN, "c", schedule.columns)
        self.running = shape.running_in(sweeps)
        if len({running.reverse for running in self.running}) > 1:
            raise Unsupported("running sums go both ways along a row")
        self.reverse = any(running.reverse for running in self.running)

    def run(self, stretches: Sequence[Stretch], guards: Sequence[Expr]) -> Frame:
        """The frame that knows the sweeps' results."""
        tiles = self.tiles
        parts: list[Running | Sweep] = [*self.running, *self.sweeps]
        axes = {part.result.name: self.frame.axes(part.result.free - {self.column}) for part in parts}
        state = start = {p.result.name: tiles.broadcast(IDENTITY[p.op], axes[p.result.name]) for p in parts}
        for stretch in reversed(stretches) if self.reverse else stretches:
            state = self._loop(stretch, state)
        if guards:  # a row with faint entries only: start again and skip nothing
            starved = named(self._starved(self._knowing(state), guards), "starved")
            state = {name: tiles("where", starved, start[name], value) for name, value in state.items()}
            stop = tiles("where", starved, self.frame.writer.length(self.column), 0)
            state = self._loop(Stretch(0, stop, self.axis.size, trips=0), state)
        return self._knowing(state)

    def _knowing(self, state: State) -> Frame:
        return self.frame.knowing({sweep.result: state[sweep.result.name] for sweep in self.sweeps})

    def _starved(self, frame: Frame, guards: Sequence[Expr]) -> Value:
        low = build.any_of(build.apply("lt", guard, Const(STARVED)) for guard in guards)
        flags = frame.padded(build.cast(low, "float"), self.row, 0.0)
        return self.tiles("lt", 0.0, self.tiles.reduce("max", flags, frame.axis(self.row)))

    def _loop(self, stretch: Stretch, state: State) -> State:
        tiles, start, stop, step = self.tiles, stretch.start, stretch.stop, stretch.step

        def body(counter: Value, state: State) -> State:
            if self.reverse:
                counter = named(tiles("sub", mirror, counter), "j0_reversed")
            place = block_of(self.frame.writer, self.column, self.axis, stretch.first_column(counter), stretch.whole)
            return self._tile(self.frame.at(self.column, place), stretch.simplify, state)

        mirror = tiles("add", start, tiles("mul", tiles("floordiv", tiles("sub", stop, 1), step), step))
        return tiles.loop("j0" if step > 1 else "slot", (start, stop, step), state, body, stretch.trips)

    def _tile(self, frame: Frame, simplify: Callable[[Expr], Expr], before: State) -> State:
        after = dict(before)
        for running in self.running:
            name = running.result.name
            terms = frame.padded(simplify(running.term), self.column, IDENTITY[running.op], also=running.result.free)
            values, after[name] = self._continue(running, named(terms, "terms"), before[name])
            frame = frame.knowing({running.result: named(values, "prefix")})
        growing = {sweep.result for sweep in self.sweeps}
        for sweep in self.sweeps:
            name, onto = sweep.result.name, before[sweep.result.name]
            if sweep.peak and sweep.peak in growing:
                old = self.tiles("sub", before[sweep.peak.name], frame(finite_or_zero(sweep.peak)))
                onto = self.tiles("mul", onto, named(elementary.exp(self.tiles, old, sweep.rate), "fade"))
            after[name] = named(accumulate(frame, sweep, simplify(sweep.weight), onto), f"next_{name}")
            frame = frame.knowing({sweep.result: after[name]})
        return after

    def _continue(self, running: Running, terms: Value, carry: Value) -> tuple[Value, Value]:
        """A tile's running values, and the carry for the next tile."""
        tiles, axis = self.tiles, self.axis
        if running.op == "prod":
            within = tiles.scan("prod", terms, axis, running.reverse)
            return stages.advance(tiles, "prod", within, axis, running.reverse, carry)
        if self.schedule.scan_by_dot and len(terms.axes) == 2 and can_scan_by_dot(running):
            target = Axis(COLUMN + 1, "c_to", axis.size)
            reaches = tiles("ge" if running.reverse else "le", tiles.lanes(axis), tiles.lanes(target))
            ones = named(tiles.cast(tiles("where", reaches, 1.0, 0.0), "bfloat16"), "triangle")
            high = tiles.cast(terms, "bfloat16")  # two halves keep 16 bits of each term
            low = tiles.cast(tiles("sub", terms, tiles.cast(high, "float32")), "bfloat16")
            within = tiles.relabel(tiles.dot(high, ones, axis, None, tiles.dot(low, ones, axis, None)), terms.axes)
        else:
            within = tiles.scan("sum", terms, axis, running.reverse)
        return tiles("add", within, carry), tiles("add", carry, tiles.reduce("sum", terms, axis))
