"""The chunked lowering: a program walks along time, and a state stands for all the columns before the chunk."""

from functools import partial
from typing import Any

from torch_kband.formula.nodes import Expr, Index, Op
from torch_kband.lower import elementary
from torch_kband.lower.factorise import Recurrent
from torch_kband.lower.frame import Frame, State
from torch_kband.lower.memory import chunk_ends
from torch_kband.lower.memory_layouts import memory_kind, state_axes
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import channel_blocks, program_frame, write_stages
from torch_kband.lower.summaries import Summaries
from torch_kband.lower.walk import Walk
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


class _DecayFrame(Frame):
    def __init__(self, frame: Frame, form: Recurrent) -> None:
        super().__init__(frame.writer, frame.places)
        self._times = {form.shape.row, form.column, *chunk_ends(form.column)}

    def _emit(self, expr: Expr) -> Value:
        match expr:
            # Weights that factorise hold a power of a distance only as a decay, which need not be exact.
            case Op("pow", (base, Op("float", (steps,)))) if self.arithmetic.narrow and self._is_distance(steps):
                return elementary.whole_power(self.tiles, self(base), self(steps))
        return super()._emit(expr)

    def _is_distance(self, steps: Expr) -> bool:
        return steps.kind == "int" and len(steps.free & self._times) == 2


def choices(form: Recurrent, narrow: bool) -> dict[str, tuple[Any, ...]]:
    """Beside those that the streamed lowering has too."""
    states = {state_axes(sweep, term) for sweep, terms in form.terms.items() for term in terms}
    switches = {"hoist": _can_hoist(form), "transposed": 2 in states, "scan_by_dot": narrow and 1 in states}
    return {"segments": (1, 2, 4, 6, 8, 16, 32)} | {
        name: (False, True) for name, applies in switches.items() if applies
    }


def _can_hoist(form: Recurrent) -> bool:
    """Segments start at the first row, so no column may lie before it."""
    return form.shift >= 0


def write(draft: KernelDraft, form: Recurrent, schedule: Schedule) -> None:
    write_stages(draft, form.shape)
    size, count, row = schedule.rows, schedule.segments, form.shape.row
    summaries = _write_summaries(draft, form, schedule) if schedule.hoist and count > 1 and _can_hoist(form) else None
    walk, segment = _program(draft, form, schedule, Index("segment", count))
    tiles, writer, chunks = walk.tiles, walk.frame.writer, cdiv(row.extent, size * count)
    first, stop = tiles.value(0), writer.length(row)
    if segment:
        first, stop = (_even if summaries or form.lag is None else _tapering)(writer, row, segment, count, size)
    if summaries:
        filled = writer.length(summaries.index)
        state = summaries.joined(
            walk, tiles("minimum", segment, filled) if segment and form.lag is not None else filled
        )
    else:
        state = _caught_up(walk, first, count)
    walk.loop((first, stop), state, walk.step, chunks)
    comment = "One chunk of time after another. The state holds all earlier columns, so the work is linear in time."
    writer.finish("chunked", comment, schedule.warps, schedule.stages, schedule.max_registers)


def _program(draft: KernelDraft, form: Recurrent, schedule: Schedule, segment: Index) -> tuple[Walk, Value | None]:
    writer, shape = Writer(draft), form.shape
    grid = [*channel_blocks(shape, schedule.values), *([(segment, 1)] if schedule.segments > 1 else [])]
    numbers = writer.spread(grid + [(index, 1) for index in reversed(shape.batch)])
    frame = _DecayFrame(program_frame(writer, shape, numbers, schedule.values), form)
    return Walk(frame, form, schedule.rows, partial(memory_kind, schedule)), numbers.get(segment)


def _write_summaries(draft: KernelDraft, form: Recurrent, schedule: Schedule) -> Summaries:
    size, count = schedule.rows, schedule.segments
    # Under a mask, nothing reads the last segment's.
    along, most = (form.column, count) if form.lag is None else (form.shape.row, count - 1)
    summaries = Summaries(Index("summary", most))
    draft.sizes[summaries.index] = f"min({most}, {draft.size_text(along, size)})"  # a short sequence fills few
    walk, segment = _program(draft, form, schedule, summaries.index)
    assert segment
    span = _even(walk.frame.writer, along, segment, count, size)
    summaries.fill(walk, segment, span, cdiv(along.extent, size * count))
    comment = "What each segment's own columns add to the state, and how much the state fades across them."
    walk.frame.writer.finish("summarise", comment, schedule.warps, schedule.side_stages)
    return summaries


def _caught_up(walk: Walk, first: Value, count: int) -> State:
    """A program takes in the columns before its first row by itself, which costs a fraction of the full step."""
    form, size, state = walk.form, walk.size, walk.empty()
    if form.lag is None:
        return walk.loop(
            (0, walk.frame.writer.length(form.column)), state, walk.take_in, cdiv(form.column.extent, size)
        )
    early = cdiv(max(-walk.shift, 0), size)
    trips = early + cdiv(form.shape.row.extent, size * count) * (count - 1) / 2
    return walk.loop((-early * size, first), state, walk.take_in, trips) if trips else state


def _even(writer: Writer, along: Index, segment: Value, count: int, size: int) -> tuple[Value, Value]:
    tiles = writer.tiles
    span, end = tiles("mul", writer.blocks(along, size * count), size), tiles("mul", writer.blocks(along, size), size)
    first = named(tiles("minimum", tiles("mul", segment, span), end), "first")
    return first, named(tiles("minimum", tiles("add", first, span), writer.length(along)), "stop")


def _tapering(writer: Writer, along: Index, segment: Value, count: int, size: int) -> tuple[Value, Value]:
    """Later segments are shorter, as they have more to catch up on, at half the traffic. Of two, the first gets 2/3."""
    tiles = writer.tiles

    def start(number: Value) -> Value:
        share = tiles("mul", number, tiles("sub", 5 * count, tiles("mul", number, 2)))
        chunks = tiles("floordiv", tiles("mul", tiles.cast(share, "int64"), writer.blocks(along, size)), 3 * count**2)
        return tiles("mul", tiles.cast(chunks, "int32"), size)

    return named(start(segment), "first"), named(start(tiles("add", segment, 1)), "stop")
