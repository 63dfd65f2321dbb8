"""The function of a stage with products: which tile a program takes, and what it does with the results."""

import math
from collections.abc import Sequence

from torch_kband.formula import build
from torch_kband.formula.nodes import IDENTITY, Const, Index, Named, Output
from torch_kband.formula.products import entries
from torch_kband.lower import elementary
from torch_kband.lower.frame import COLUMN, ROW, Frame, Place, State, fixed_width
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled.blocks import store_block
from torch_kband.lower.tiled.dots import Results, products
from torch_kband.lower.tiled.stages import PEAK, Tiles
from torch_kband.lower.writer import cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_RESULT = Named("result", ())
# What to subtract from scores. An infinite peak would turn its own entries into NaN.
_LEVEL = build.where(build.apply("eq", build.apply("abs", PEAK), Const(math.inf)), build.ZERO, PEAK)


def write_tiles(frame: Frame, stage: Tiles, schedule: Schedule, name: str) -> None:
    writer, shape = frame.writer, stage.shape
    counts = cdiv(stage.row.extent if stage.row else 1, shape.rows), cdiv(stage.column.extent, shape.width)
    count = math.prod(counts) * entries(stage.batch)
    programs = min(schedule.programs or count, count)
    program = writer.spread([(index := Index("program", programs), 1)])[index]

    def work(number: Value, _: State) -> State:
        _Tile(frame, stage, schedule).write(number, counts)
        return {}

    if programs == count:
        work(program, {})
    else:
        flatten = schedule.flatten and shape.width == shape.columns
        writer.tiles.loop("tile", (program, count, programs), {}, work, count / programs, flatten=flatten)
    ending = "reduced along its rows and never stored" if stage.sweeps else "and the work that follows it"
    writer.finish(name, f"A product in tiles, {ending}.", shape.warps, schedule.stages, schedule.max_registers)


class _Tile:
    def __init__(self, frame: Frame, stage: Tiles, schedule: Schedule) -> None:
        self.frame, self.tiles, self.stage, self.schedule = frame, frame.tiles, stage, schedule
        ranks = (COLUMN, ROW) if stage.shape.turned else (ROW, COLUMN)
        self.blocks = 2 if schedule.two_blocks and stage.shape.rows >= 32 and not stage.sweeps else 1
        self.rows = Axis(ranks[0], "r", stage.shape.rows // self.blocks)
        self.columns = Axis(ranks[1], "c", stage.shape.columns)

    def write(self, number: Value, counts: tuple[int, int]) -> None:
        frame, tiles, stage = self.frame, self.tiles, self.stage
        if stage.batch:
            rest, number = tiles("floordiv", number, math.prod(counts)), tiles("mod", number, math.prod(counts))
            for index in reversed(stage.batch):
                frame = frame.at(index, Place(named(tiles("mod", rest, index.extent), index.name)))
                rest = tiles("floordiv", rest, index.extent)
        row, segment = self._grouped(number, *counts)
        frames = [frame]
        if stage.row:
            first = named(tiles("mul", row, stage.shape.rows), "i0")
            starts = (tiles("add", first, number * self.rows.size) for number in range(self.blocks))
            frames = [
                frame.at(stage.row, fixed_width(frame.writer, stage.row, self.rows, x, stage.shape.rows))
                for x in starts
            ]
        start = named(tiles("mul", segment, stage.shape.width), "j0")
        if stage.sweeps:
            self._reduce(frames[0].at(stage.segment, Place(segment)), start)
        else:
            if stage.shape.turned and not self.schedule.programs:
                self._fetch_vectors(self._at_columns(frames[0], self.columns, start))
            for here, results in zip(frames, self._products(frames, start)):
                self._store(here, start, results)

    def _grouped(self, number: Value, rows: int, columns: int) -> tuple[Value, Value]:
        """The block of rows and of columns. Neighbouring tiles go down a group of rows first."""
        tiles, group = self.tiles, min(self.schedule.group, rows)
        if 1 in (rows, columns):
            return (tiles.value(0), number) if rows == 1 else (number, tiles.value(0))
        first = tiles("mul", tiles("floordiv", number, group * columns), group)
        height = tiles("minimum", tiles("sub", rows, first), group) if rows % group else group
        within = tiles("mod", number, group * columns)
        return tiles("add", first, tiles("mod", within, height)), tiles("floordiv", within, height)

    def _fetch_vectors(self, frame: Frame) -> None:
        """Those of the epilogue, such as a bias. A short program should not wait for them at its end."""
        for load in (load for output in self.stage.outputs for load in output.value.loads()):
            if len(frame.axes(load.free)) < 2:
                frame.fetch(load)

    def _at_columns(self, frame: Frame, axis: Axis, start: Value) -> Frame:
        return frame.at(self.stage.column, fixed_width(frame.writer, self.stage.column, axis, start, self.columns.size))

    def _products(self, frames: Sequence[Frame], start: Value) -> list[Results]:
        frames = [self._at_columns(frame, self.columns, start) for frame in frames]
        results = products(frames, self.stage.dots, (self.rows, self.columns), self.schedule)
        if self.stage.row:
            return results
        # The vector was repeated to fill a tile, so all rows are equal.
        return [{x: self.tiles.largest_or_nan(value, self.rows) for x, value in results[0].items()}]

    def _store(self, frame: Frame, start: Value, results: Results) -> None:
        tiles, size = self.tiles, self.columns.size
        frames = [self._at_columns(frame, self.columns, start).knowing(results)]
        if self.schedule.halves and self.stage.row and not self.stage.shape.turned and size >= 32:
            half = Axis(COLUMN, "h", size // 2)
            halves = {x: tiles.halves(value, half) for x, value in results.items()}
            places = (self._at_columns(frame, half, tiles("add", start, n * half.size)) for n in range(2))
            frames = [here.knowing({x: both[n] for x, both in halves.items()}) for n, here in enumerate(places)]
        for here in frames:
            for output in self.stage.outputs:
                store_block(here, output) if self.schedule.descriptors else here.store(output)

    def _reduce(self, frame: Frame, start: Value) -> None:
        tiles, stage, width = self.tiles, self.stage, self.stage.shape.width

        def tile(first: Value, before: State) -> State:
            [results] = self._products([frame], first)
            return self._swept(self._at_columns(frame, self.columns, first).knowing(results), before)

        if min(width, stage.column.extent) <= self.columns.size:
            state = tile(start, {})
        else:
            end = tiles("add", start, width)
            end = tiles("minimum", end, stage.column.extent) if stage.column.extent % width else end
            axes = (self.rows,) if stage.row else ()
            empty = {x.target.tensor.name + "_so_far": tiles.broadcast(IDENTITY[x.op], axes) for x in stage.sweeps}
            trips = min(width, stage.column.extent) / self.columns.size
            flatten = self.schedule.flatten and any(dot.step.extent > 1 for dot in stage.dots)
            state = tiles.loop("c0", (start, end, self.columns.size), empty, tile, trips, flatten=flatten)
        for sweep, value in zip(stage.sweeps, state.values()):
            frame.knowing({_RESULT: value}).store(Output(sweep.target, _RESULT))

    def _swept(self, frame: Frame, before: State) -> State:
        tiles, stage, after = self.tiles, self.stage, dict[str, Value]()
        for sweep in stage.sweeps:
            name, here = sweep.target.tensor.name + "_so_far", frame
            earlier = before.get(name)
            if sweep.peak:
                peak = sweep.peak.tensor.name + "_so_far"
                level = named(frame.knowing({PEAK: after[peak]})(_LEVEL), "level")
                here = frame.knowing({PEAK: level})
                if earlier:
                    earlier = tiles(
                        "mul", earlier, elementary.exp(tiles, tiles("sub", before[peak], level), sweep.rate)
                    )
            terms = here.padded(sweep.term, stage.column, IDENTITY[sweep.op], also=filter(None, [stage.row]))
            if sweep.op == "max":
                own = tiles.largest_or_nan(terms, self.columns)
            else:
                own = tiles.reduce("sum", terms, self.columns)
            after[name] = tiles("add" if sweep.op == "sum" else "maximum_or_nan", earlier, own) if earlier else own
        return after
