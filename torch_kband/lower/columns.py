"""Which blocks of columns a block of rows visits: a band in closed form, any other mask from a survey."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Load, Named, Output
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, State, block_of
from torch_kband.lower.mask import Band, Mask, find_mask, inside
from torch_kband.lower.pairwise import Pairwise, Sweep, buffered
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import Operand, named
from torch_kband.tile.program import Axis, Value

# A weight that halves at every column is 0 after 150 of them.
_LEGS, _FIRST_LEG = 5, 192


@dataclass(frozen=True)
class Stretch:
    """Blocks that one loop visits. Its counter runs from `start` to `stop`."""

    start: Operand
    stop: Operand
    step: int
    trips: float
    whole: bool = False  # no block passes the last column
    simplify: Callable[[Expr], Expr] = lambda expr: expr
    first_column: Callable[[Value], Value] = lambda counter: counter

    def walk(
        self,
        frame: Frame,
        index: Index,
        axis: Axis,
        reverse: bool,
        state: State,
        tile: Callable[[Frame, State], State],
        is_done: Callable[[State], Value] | None = None,
    ) -> State:
        """`is_done` is asked between legs that grow, since the loads of a loop that may end early are not pipelined."""
        tiles, start, stop, step = frame.tiles, self.start, self.stop, self.step

        def body(counter: Value, state: State) -> State:
            if reverse:
                counter = named(tiles("sub", mirror, counter), "j0_reversed")
            place = block_of(frame.writer, index, axis, self.first_column(counter), self.whole)
            return tile(frame.at(index, place), state)

        def boundary(number: Value) -> Value:
            """From the counter, since a carried bound would be lost: see `kernel/loop_bounds.py`."""
            reach = tiles("mul", tiles("mul", number, number), cdiv(_FIRST_LEG, axis.size) * step)
            return tiles("minimum", tiles("add", start, reach), stop)

        def leg(number: Value, state: State) -> State:
            assert is_done
            first = named(boundary(number), "leg_start")
            end = named(
                tiles("where", tiles("lt", number, _LEGS - 1), boundary(tiles("add", number, 1)), stop), "leg_end"
            )
            span = (first, tiles("where", is_done(state), first, end), step)
            return tiles.loop(name, span, state, body, self.trips / _LEGS)

        mirror = tiles("add", start, tiles("mul", tiles("floordiv", tiles("sub", stop, 1), step), step))
        name = f"{index.name[0]}0" if step > 1 else "slot"
        if is_done is None:
            return tiles.loop(name, (start, stop, step), state, body, self.trips)
        return tiles.loop("leg", (0, _LEGS, 1), state, leg, _LEGS)


def band_stretches(frame: Frame, row: Index, column: Index, band: Band, size: int) -> list[Stretch]:
    """From left to right: blocks that the band's far edge cuts, blocks inside it, blocks that its near edge cuts."""
    tiles, length, rows = frame.tiles, frame.writer.length(column), frame.axis(row).size
    first_row = frame.places[row].start
    assert first_row is not None

    def column_at(offset: float) -> Operand:
        """The column at this offset from the block's first row, kept within the matrix."""
        if math.isinf(offset):
            return length if offset > 0 else 0
        position = tiles("add" if offset >= 0 else "sub", first_row, abs(int(offset)))
        return tiles("minimum", tiles("maximum", position, 0) if offset < 0 else position, length)

    def round_down(position: Operand) -> Value:
        return tiles("mul", tiles("floordiv", position, size), size)

    last = named(tiles.value(column_at(rows - band.low)), "last")
    inner_stop = named(round_down(column_at(1 - band.low)), "inner_stop")
    reach = min(band.high - band.low, column.extent / (1 if band == Band() else 2)) / size
    edge = 0 if band == Band() else cdiv(rows, size)
    simplify = partial(inside, band=band, row=row, column=column)
    if math.isinf(band.high):
        return [Stretch(0, inner_stop, size, reach, True, simplify), Stretch(inner_stop, last, size, edge)]
    first = named(round_down(column_at(-band.high)), "first")
    inner_start = named(round_down(tiles("add", column_at(rows - 1 - band.high), size - 1)), "inner_start")
    return [
        Stretch(first, tiles("minimum", inner_start, last), size, edge),
        Stretch(inner_start, inner_stop, size, max(reach - edge, 0), True, simplify),
        Stretch(tiles("maximum", inner_start, inner_stop), last, size, edge),
    ]


def needs_survey(mask: Mask, row: Index, column: Index) -> bool:
    """Whether the mask can empty blocks inside its band."""
    return column in inside(mask.live, mask.band, row, column).free


def masks_to_survey(shape: Pairwise, trips: Iterable[Sequence[Sweep]]) -> list[Expr]:
    masks = ((find_mask(shape, sweeps, read_inputs=True), sweeps[0].column) for sweeps in trips)
    return [mask.live for mask, column in masks if needs_survey(mask, shape.row, column)]


def survey_pays(shape: Pairwise, masks: Sequence[Expr]) -> bool:
    """It does when programs share it, or when it reads a vector."""
    return bool(masks) and not any(live.reads_data and {*shape.batch, shape.row} <= live.free for live in masks)


@dataclass(frozen=True)
class Survey:
    """For each block of rows, lists of the column blocks to visit: [0] those the mask cuts, [1] those it leaves whole.

    A list's first slot holds its length.
    """

    lists: Load
    live: Expr
    sorted_apart: bool  # False if all blocks are in list 0

    def entry(self, kind: int, slot: Expr) -> Load:
        return Load(self.lists.tensor, (*self.lists.indices[:-2], Const(kind), slot), torch.int32)

    def stretches(self, frame: Frame, row_block: Value, size: int) -> list[Stretch]:
        block, _, slot = (index for index in self.lists.indices[-3:] if isinstance(index, Index))
        frame, tiles = frame.at(block, Place(row_block)), frame.tiles

        def stretch(kind: int) -> Stretch:
            def first_column(counter: Value) -> Value:
                return named(tiles("mul", frame.at(slot, Place(counter))(self.entry(kind, slot)), size), "j0")

            stop = tiles("add", frame(self.entry(kind, Const(0))), 1)
            simplify = partial(rewrite.assuming, condition=self.live if kind else build.TRUE)
            return Stretch(1, stop, 1, slot.extent / 4, bool(kind), simplify, first_column)

        return [stretch(1), stretch(0)] if self.sorted_apart else [stretch(0)]


@dataclass(frozen=True)
class Blocks:
    """What a program that holds a block of one index visits of the other."""

    held: Index
    visited: Index
    size: int
    mask: Mask
    survey: Survey | None

    def stretches(self, frame: Frame, numbers: Mapping[Index, Value]) -> list[Stretch]:
        if self.survey:
            return self.survey.stretches(frame, numbers[self.held], self.size)
        return band_stretches(frame, self.held, self.visited, self.mask.band, self.size)


def write_survey(
    draft: KernelDraft, shape: Pairwise, column: Index, mask: Mask, schedule: Schedule, sorted_apart: bool
) -> Survey:
    """A function that lists the live blocks. It runs in every call, because a mask's contents can change."""
    writer, row, size = Writer(draft), shape.row, schedule.columns
    tiles, name = writer.tiles, f"blocks{len(draft.buffers)}"
    batch = [index for index in shape.batch if index in mask.live.free]
    block, slot = Index("block", cdiv(row.extent, schedule.rows)), Index("slot", cdiv(column.extent, size) + 1)
    lists = buffered(name, (*batch, block, Index("kind", 2), slot), build.ZERO, torch.int32).target
    survey = Survey(lists, mask.live, sorted_apart)

    numbers = writer.spread([(row, schedule.rows), *((index, 1) for index in reversed(batch))])
    rows = block_of(writer, row, Axis(ROW, "r", schedule.rows), tiles("mul", numbers[row], schedule.rows))
    frame = Frame(writer, {**{index: Place(numbers[index]) for index in batch}, row: rows, block: Place(numbers[row])})
    columns, number = Axis(COLUMN, "c", size), Named("number", ())

    def count(condition: Value | None) -> Value:
        assert condition is not None
        flags = tiles.broadcast(tiles.cast(condition, "int32"), (frame.axis(row), columns))
        return tiles.reduce("sum", tiles.reduce("sum", flags, columns), frame.axis(row))

    def visit(start: Value, lengths: dict[str, Value]) -> dict[str, Value]:
        place = block_of(writer, column, columns, start)
        live = named(count(tiles.all_of(frame.at(column, place)(mask.live), rows.valid, place.valid)), "live")
        found = {"cut": tiles("lt", 0, live)}
        if sorted_apart:
            found["whole"] = tiles("eq", live, count(rows.valid))
            found["cut"] = tiles("and", found["cut"], tiles("not", found["whole"]))
        for kind, key in enumerate(found):
            lengths[key] = tiles("add", lengths[key], tiles.cast(found[key], "int32"))
            at = frame.at(slot, Place(lengths[key])).knowing({number: tiles("floordiv", start, size)})
            at.store(Output(survey.entry(kind, slot), number), only_if=found[key])
        return lengths

    stretches = band_stretches(frame, row, column, mask.band, size)
    lengths = dict.fromkeys(("cut", "whole")[: 1 + sorted_apart], tiles.value(0))
    span, trips = (stretches[0].start, stretches[-1].stop, size), sum(stretch.trips for stretch in stretches)
    for kind, length in enumerate(tiles.loop("j0", span, lengths, visit, trips, prefetch=True).values()):
        frame.knowing({number: length}).store(Output(survey.entry(kind, Const(0)), number))

    sizes = [*map(draft.size_text, batch), draft.size_text(row, schedule.rows)]
    draft.add_buffer(lists.tensor, [*sizes, "2", f"{draft.size_text(column, size)} + 1"])
    writer.finish(f"survey_{name}", "List the blocks of columns that the mask leaves live.", warps=8)
    return survey
