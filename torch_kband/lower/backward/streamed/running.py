"""Running sums along a row, and their cotangents.

A term's cotangent, its slope, is the sum of the running sum's cotangents from its column on. That is the row's total
less what has gone by, so one walk in the sum's own direction gives both.
"""

import math
from dataclasses import dataclass

from torch_kband.formula import build, integers
from torch_kband.formula.nodes import Expr, Index, Load, Named
from torch_kband.lower.backward.streamed.flow import CotangentFlow
from torch_kband.lower.backward.streamed.task import Task, store
from torch_kband.lower.frame import ROW, Frame, Place, State
from torch_kband.lower.mask import Band
from torch_kband.lower.streamed import Simplify, can_scan_by_dot, earlier_sums, goes_backwards, running_sums
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.program import Value

_RESIDUE = 2.0**-21


def start(frame: Frame, flow: CotangentFlow) -> State:
    """What is left of a total has 64 bits, so that nothing is left once its last term has gone by."""
    zeros = frame.tiles.broadcast(0.0, (frame.axis(flow.row),))
    totals = {slope.name: frame.tiles.cast(zeros, "float64") for slope in flow.arriving}
    return {running.result.name: zeros for running in flow.running} | totals


def step(frame: Frame, flow: CotangentFlow, simplify: Simplify, before: State, by_dot: bool) -> tuple[Frame, State]:
    """The frame that knows a tile's running sums and slopes, and the state after that tile."""
    tiles, axis, reverse, after = frame.tiles, frame.axis(flow.column), goes_backwards(flow.running), dict(before)
    for running in flow.running:
        name, terms = running.result.name, frame.padded(simplify(running.term), flow.column, 0.0, also=[flow.row])
        values = running_sums(tiles, terms, axis, reverse, before[name], by_dot and can_scan_by_dot(running))
        frame = frame.knowing({running.result: named(values, "prefix")})
        after[name] = tiles("add", before[name], tiles.reduce("sum", terms, axis))
    for slope, cotangent in flow.arriving.items():
        left, terms = before[slope.name], frame.padded(simplify(cotangent), flow.column, 0.0, also=[flow.row])
        after[slope.name] = tiles("sub", left, tiles.cast(tiles.reduce("sum", terms, axis), left.dtype))
        if by_dot and axis.rank == ROW:  # a turned tile's sum would have to cross warps. Three pieces are exact
            remaining = tiles("sub", left, earlier_sums(tiles, terms, axis, reverse, pieces=3))
        else:
            beyond = _without_residue(tiles, after[slope.name], before.get(total_of(slope)))
            remaining = running_sums(tiles, terms, axis, not reverse, beyond, by_dot)
        frame = frame.knowing({slope: named(remaining, "remaining")})
    return frame, after


def total_of(slope: Named) -> str:
    return f"{slope.name}_total"


def _without_residue(tiles: Builder, left: Value, total: Value | None) -> Value:
    """Two trips may round a term differently, and the difference would reach every later column of the row."""
    left = tiles.cast(left, "float32")
    if total is None:
        return left
    return tiles("where", tiles("lt", tiles("abs", left), tiles("mul", _RESIDUE, tiles("abs", total))), 0.0, left)


@dataclass
class Checkpoints:
    """Each row's state where it enters each of a fixed number of segments of the columns.

    A program that holds columns starts from there, and goes through the blocks between.
    """

    flow: CotangentFlow
    segment: Index
    block: int  # columns that such a program holds
    states: dict[str, Load]
    totals: dict[str, Load]

    @classmethod
    def of(cls, task: Task, flow: CotangentFlow, segments: int, block: int) -> "Checkpoints":
        segment, carried = Index("segment", segments), [*(each.result for each in flow.running), *flow.arriving]
        states = {x.name: task.buffer(f"{x.name}_at", segment, flow.row) for x in carried}
        return cls(flow, segment, block, states, {x.name: task.buffer(total_of(x), flow.row) for x in flow.arriving})

    def _blocks(self, frame: Frame) -> Value:
        """In a segment."""
        blocks, count = frame.writer.blocks(self.flow.column, self.block), self.segment.extent
        return named(frame.tiles("floordiv", frame.tiles("add", blocks, count - 1), count), "segment_blocks")

    def save(self, frame: Frame, state: State) -> None:
        """On entering a tile whose width divides `block`."""
        tiles, column = frame.tiles, self.flow.column
        first, width = frame.places[column].start, tiles("mul", self._blocks(frame), self.block)
        assert first
        if goes_backwards(self.flow.running):
            end = tiles("add", first, frame.axis(column).size)
            enters = tiles(
                "or", tiles("eq", tiles("mod", end, width), 0), tiles("ge", end, frame.writer.length(column))
            )
        else:
            enters = tiles("eq", tiles("mod", first, width), 0)
        frame = frame.at(self.segment, Place(tiles("floordiv", first, width)))
        for name, target in self.states.items():
            store(frame, target, state[name], enters)

    def restore(
        self, frame: Frame, flow: CotangentFlow, number: Value, band: Band, starved: Expr, by_dot: bool
    ) -> State:
        """The state of a tile of rows on entering the block of columns with that number. The band is column - row."""
        tiles, row, column, reverse = frame.tiles, flow.row, flow.column, goes_backwards(flow.running)
        blocks, length, axis = self._blocks(frame), frame.writer.length(column), frame.axis(column)
        segment, before = tiles("floordiv", number, blocks), tiles("mod", number, blocks)
        edge = tiles("mul", tiles("mul", tiles("add", segment, int(reverse)), blocks), self.block)
        if reverse:
            edge, before = (
                tiles("sub", tiles("minimum", edge, length), 1),
                tiles("sub", tiles("sub", blocks, 1), before),
            )
        # A row saved nothing at an edge outside its band. It has then not begun, or has nothing more to give.
        ends = ((column, row, band.low), (row, column, -band.high))
        in_band = build.all_of(integers.at_least(a, b, int(margin)) for a, b, margin in ends if margin > -math.inf)
        at = frame.at(self.segment, Place(segment)).at(column, Place(edge))
        state = {
            name: at(build.where(build.any_of([in_band, starved]), saved, self.totals.get(name, build.ZERO)))
            for name, saved in self.states.items()
        }

        def catch_up(counter: Value, state: State) -> State:
            earlier = tiles("add" if reverse else "sub", number, tiles("sub", before, counter))
            first = tiles("mul", earlier, self.block)
            place = Place(first, axis, tiles("lt", tiles("add", first, tiles.lanes(axis)), length))
            return step(frame.at(column, place), flow, lambda expr: expr, state, by_dot)[1]

        trips = max(column.extent / self.block / self.segment.extent - 1, 0) / 2
        return tiles.loop("earlier", (0, before, 1), state, catch_up, trips)
