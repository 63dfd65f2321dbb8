"""The streamed lowering: a program holds a block of rows and sweeps tiles of columns past it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from torch_kband.formula import build, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import IDENTITY, Const, Expr, Index, Op, Reduce, Scan
from torch_kband.formula.quadratics import with_squares
from torch_kband.lower import elementary, stages
from torch_kband.lower.columns import Blocks, Stretch, needs_survey, write_survey
from torch_kband.lower.early_stop import EarlyStop, find_fading
from torch_kband.lower.frame import CHANNEL, COLUMN, ROW, Frame, Place, State, block_of, fixed_width
from torch_kband.lower.mask import STARVED, Band, find_mask, inside
from torch_kband.lower.operands import OperandBuffers
from torch_kband.lower.pairwise import Pairwise, Running, Sweep, finite_or_zero, recognise
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft, Writer
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.program import Axis, Value

Simplify = Callable[[Expr], Expr]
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


def can_stop(shape: Pairwise, sweeps: Sequence[Sweep]) -> bool:
    mask = find_mask(shape, sweeps, read_inputs=True)
    simplify = partial(inside, band=mask.band, row=shape.row, column=sweeps[0].column)
    return not mask.guards and find_fading(shape, sweeps, simplify) is not None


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
    shape = replace(shape, sweeps=tuple(replace(x, weight=with_squares(x.weight)) for x in shape.sweeps))
    shape = with_loaded_columns(OperandBuffers(draft, shape.batch, name), shape)
    trips = [(sweeps, find_blocks(draft, shape, sweeps, schedule)) for sweeps in passes(shape)]
    stops = [EarlyStop(draft, shape, x) if schedule.early_stop and can_stop(shape, x) else None for x, _ in trips]

    writer = Writer(draft)
    frame, numbers = block_frame(writer, shape, schedule, [blocks for _, blocks in trips])
    for (sweeps, blocks), stop in zip(trips, stops):
        frame = Pass(frame, shape, sweeps, schedule, stop).run(blocks.stretches(frame, numbers), blocks.mask.guards)
    for output in shape.outputs:
        frame.store(output)
    comment = "One block of rows against tiles of columns. The score matrix is never stored."
    writer.finish(name, comment, schedule.warps, schedule.stages, schedule.max_registers)


def block_frame(
    writer: Writer, shape: Pairwise, schedule: Schedule, visits: Iterable[Blocks]
) -> tuple[Frame, dict[Index, Value]]:
    """The frame of a program that holds one block of rows, and its block's number along each index."""
    tiles, row = writer.tiles, shape.row
    rows, batch = [(row, schedule.rows)], [(index, 1) for index in reversed(shape.batch)]
    numbers = writer.spread(
        channel_blocks(shape, schedule.values) + (batch + rows if schedule.heads_first else rows + batch)
    )
    if any(blocks.mask.band.low > -math.inf or blocks.survey for blocks in visits):  # the longest rows start first
        numbers[row] = tiles("sub", tiles("sub", writer.blocks(row, schedule.rows), 1), numbers[row])
    first_row = named(tiles("mul", numbers[row], schedule.rows), f"{row.name[0]}0")
    frame = program_frame(writer, shape, numbers, schedule.values)
    return frame.at(row, block_of(writer, row, Axis(ROW, "r", schedule.rows), first_row)), numbers


def find_blocks(
    draft: KernelDraft, shape: Pairwise, sweeps: Sequence[Sweep], schedule: Schedule, turned: bool = False
) -> Blocks:
    """If `turned`, for a program that holds columns and visits blocks of rows."""
    mask, held, visited = find_mask(shape, sweeps, read_inputs=True), shape.row, sweeps[0].column
    is_surveyed = schedule.survey and needs_survey(mask, held, visited)
    if not is_surveyed:
        mask = find_mask(shape, sweeps, read_inputs=False)
    if turned:
        mask, held, visited = replace(mask, band=Band(-mask.band.high, -mask.band.low)), visited, held
    if not is_surveyed:
        return Blocks(held, visited, schedule.columns, mask, None)
    gains = any(rewrite.assuming(sweep.weight, mask.live) is not sweep.weight for sweep in sweeps)
    sorted_apart = gains and not shape.running_in(sweeps)
    survey = write_survey(draft, replace(shape, row=held), visited, mask, schedule, sorted_apart)
    return Blocks(held, visited, schedule.columns, mask, survey)


def with_loaded_columns(buffers: OperandBuffers, shape: Pairwise) -> Pairwise:
    sweeps = []
    for sweep in shape.sweeps:
        value = sweep.value and shape.channel and buffers.loaded(sweep.value, sweep.column, shape.channel)
        weight = buffers.in_dots(sweep.weight, shape.row, sweep.column, sweep.column)
        sweeps.append(replace(sweep, weight=weight, value=value))
    running = (replace(x, term=buffers.in_dots(x.term, shape.row, x.column, x.column)) for x in shape.running)
    return replace(shape, sweeps=tuple(sweeps), running=tuple(running))


def goes_backwards(running: Sequence[Running]) -> bool:
    if len({each.reverse for each in running}) > 1:
        raise Unsupported("running sums go both ways along a row")
    return any(each.reverse for each in running)


def is_starved(guards: Iterable[Expr]) -> Expr:
    return build.any_of(build.apply("lt", guard, Const(STARVED)) for guard in guards)


def any_starved(frame: Frame, row: Index, guards: Iterable[Expr]) -> Value:
    flags = frame.padded(build.cast(is_starved(guards), "float"), row, 0.0)
    return frame.tiles("lt", 0.0, frame.tiles.reduce("max", flags, frame.axis(row)))


def earlier_sums(
    tiles: Builder, terms: Value, axis: Axis, reverse: bool, pieces: int, onto: Value | None = None
) -> Value:
    """`onto` plus the sum of the terms before each entry of a matrix, as products with a triangle of ones."""
    target = Axis(axis.rank, f"{axis.name}_to", axis.size)
    lanes = tiles.lanes(axis), tiles.lanes(target)
    is_earlier = tiles("lt", *(lanes[::-1] if reverse else lanes))
    ones = named(tiles.cast(tiles("where", is_earlier, 1.0, 0.0), "bfloat16"), "triangle")
    total = onto and tiles.renamed(onto, {axis: target})
    for piece in elementary.bfloat16_pieces(tiles, terms, pieces):
        total = tiles.dot(piece, ones, axis, None, total)
    assert total
    return tiles.relabel(total, terms.axes)


def running_sums(tiles: Builder, terms: Value, axis: Axis, reverse: bool, carry: Value, by_dot: bool) -> Value:
    """An entry's own term is never rounded, since formulas subtract it again."""
    if by_dot:
        return earlier_sums(tiles, terms, axis, reverse, 2, tiles("add", terms, carry))
    return tiles("add", tiles.scan("sum", terms, axis, reverse), carry)


class Pass:
    """One trip over the columns."""

    def __init__(
        self, frame: Frame, shape: Pairwise, sweeps: Sequence[Sweep], schedule: Schedule, stop: EarlyStop | None = None
    ) -> None:
        self.frame, self.tiles, self.sweeps, self.schedule = frame, frame.tiles, sweeps, schedule
        self.row, self.column, self.axis = shape.row, sweeps[0].column, Axis(COLUMN, "c", schedule.columns)
        self.running = shape.running_in(sweeps)
        self.reverse, self._stop = goes_backwards(self.running), stop

    def run(self, stretches: Sequence[Stretch], guards: Sequence[Expr]) -> Frame:
        """The frame that knows the sweeps' results."""
        tiles = self.tiles
        state = start = self._start()
        stretches = stretches[::-1] if self.reverse else stretches
        tests = self._stop.tests(self.frame, stretches) if self._stop else [None] * len(stretches)
        for stretch, is_done in zip(stretches, tests):
            state = self._loop(stretch, state, is_done)
        if guards:  # a row with faint entries only: start again and skip nothing
            starved = named(any_starved(self._knowing(state), self.row, guards), "starved")
            state = {name: tiles("where", starved, start[name], value) for name, value in state.items()}
            stop = tiles("where", starved, self.frame.writer.length(self.column), 0)
            state = self._loop(Stretch(0, stop, self.axis.size, trips=0), state)
        return self._knowing(state)

    def _start(self) -> State:
        parts: list[Running | Sweep] = [*self.running, *self.sweeps]
        axes = {part.result.name: self.frame.axes(part.result.free - {self.column}) for part in parts}
        return {p.result.name: self.tiles.broadcast(IDENTITY[p.op], axes[p.result.name]) for p in parts}

    def _knowing(self, state: State) -> Frame:
        return self.frame.knowing({sweep.result: state[sweep.result.name] for sweep in self.sweeps})

    def _loop(self, stretch: Stretch, state: State, is_done: Callable[[State], Value] | None = None) -> State:
        def tile(frame: Frame, state: State) -> State:
            return self._tile(frame, stretch.simplify, state)[1]

        return stretch.walk(self.frame, self.column, self.axis, self.reverse, state, tile, is_done)

    def _tile(self, frame: Frame, simplify: Simplify, before: State) -> tuple[Frame, State]:
        after = dict(before)
        for running in self.running:
            name = running.result.name
            terms = frame.padded(simplify(running.term), self.column, IDENTITY[running.op], also=running.result.free)
            values, after[name] = self._continue(running, named(terms, "terms"), before[name])
            frame = frame.knowing({running.result: named(values, "prefix")})
        for sweep in self.sweeps:
            name = sweep.result.name
            onto = self._faded(frame, sweep, before, before[name])
            after[name] = named(accumulate(frame, sweep, simplify(sweep.weight), onto), f"next_{name}")
            frame = frame.knowing({sweep.result: after[name]})
        return frame, after

    def _faded(self, frame: Frame, sweep: Sweep, before: State, total: Value) -> Value:
        """A sum of the sweep's earlier weights, at the scale of the maximum so far."""
        if not (sweep.peak and any(sweep.peak is other.result for other in self.sweeps)):
            return total
        old = self.tiles("sub", before[sweep.peak.name], frame(finite_or_zero(sweep.peak)))
        return self.tiles("mul", total, named(elementary.exp(self.tiles, old, sweep.rate), "fade"))

    def _continue(self, running: Running, terms: Value, carry: Value) -> tuple[Value, Value]:
        """A tile's running values, and the carry for the next tile."""
        tiles, axis = self.tiles, self.axis
        if running.op == "prod":
            within = tiles.scan("prod", terms, axis, running.reverse)
            return stages.advance(tiles, "prod", within, axis, running.reverse, carry)
        by_dot = self.schedule.scan_by_dot and len(terms.axes) == 2 and can_scan_by_dot(running)
        values = running_sums(tiles, terms, axis, running.reverse, carry, by_dot)
        return values, tiles("add", carry, tiles.reduce("sum", terms, axis))
