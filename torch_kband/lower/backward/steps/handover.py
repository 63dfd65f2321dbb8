"""From the cotangents of a step's loads to the collector, in as few stores and sums as their layout allows."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

from torch_kband.formula.nodes import Index, Load
from torch_kband.lower.backward.collector import Apart
from torch_kband.lower.backward.steps.frame import StepFrame
from torch_kband.lower.frame import Frame, Place, fixed_width
from torch_kband.lower.steps.block import Block, Neighbours, is_contiguous, neighbours
from torch_kband.lower.steps.independence import padded_size
from torch_kband.lower.steps.state_frame import SMALLEST_DOT, TIME
from torch_kband.tile.program import Axis, Value

# A load, the index that gathers its neighbours if it has any, and the axes of its other indices.
Group = tuple[Load, Index | None, frozenset[tuple[Index, Axis | None]]]
_ROWS = Axis(TIME - 2, "row", SMALLEST_DOT)


class Handover:
    """For one step, or for those of one block, which `close` must follow."""

    def __init__(self, apart: Apart, tag: Hashable) -> None:
        self._apart, self._tag = apart, tag
        self._rows: dict[Group, dict[int, Value]] = defaultdict(dict)  # by step

    def take(self, step: StepFrame, leaves: Collection[Value] = ()) -> dict[Value, Value]:
        """Returns the cotangents of the leaves."""
        tiles, tape, time = step.tiles, step.record, step.form.time
        found = dict(tape.cotangents(leaves))
        reached = [(frame, load, found[value]) for value, (frame, load) in tape.loads.items() if value in found]
        beside = neighbours(load for _, load, _ in reached)
        rows = {beside[load].load if load in beside else load for load in step.rows}
        for group, (frame, entries) in _grouped(reached, beside).items():
            (load, index, _), tile = group, next(iter(entries.values()))
            is_spread = len(tile.axes) > len(frame.axes(load.free - {index}))
            if index:
                zero = tiles.make("full", (tiles.value(0.0),), tile.axes, "float32")  # a bare number cannot be joined
                tile = tiles.stacked([entries.get(n, zero) for n in range(_axis(index).size)], _axis(index))
            if is_spread or (load in rows and tile.axes and is_contiguous(load, time)):
                self._rows[group][step.places[time].offset] = tile
            else:
                self._store(step, frame, group, tile)
        return {value: cotangent for value, cotangent in found.items() if value in leaves}

    def close(self, step: StepFrame) -> None:
        """Stores what was held back for the whole block of this step."""
        tiles, block = step.tiles, step.block
        for group, by_step in self._rows.items():
            assert block is not None
            (load, index, _), rows = group, [by_step[n] for n in range(block.axis.size)]
            frame: Frame = block.frame
            own = (*step.axes(load.free - {index}), *([_axis(index)] if index else []))
            lanes = [axis for axis in rows[0].axes if axis not in own]
            if lanes and index and min(lanes[0].size, index.extent) >= _ROWS.size >= len(rows):
                frame, tile = _summed_by_dot(block, load, rows, lanes[0])
            else:
                tile = tiles.stacked(rows, block.axis)
                tile = tiles.reduce("sum", tile, lanes[0]) if lanes else tile
            self._store(step, frame, group, tile)

    def _store(self, step: StepFrame, frame: Frame, group: Group, tile: Value) -> None:
        load, index, axes = group
        frame = frame.at(index, fixed_width(frame.writer, index, _axis(index))) if index else frame
        step.record.collector.store(frame, load, tile, self._apart, (self._tag, axes))


def _grouped(
    reached: Iterable[tuple[Frame, Load, Value]], beside: Mapping[Load, Neighbours]
) -> dict[Group, tuple[Frame, dict[int, Value]]]:
    """Each group's cotangents, by their position among the neighbours."""
    groups: dict[Group, tuple[Frame, dict[int, Value]]] = {}
    for frame, load, cotangent in reached:
        axes, near = frozenset((x, frame.places[x].axis) for x in load.free), beside.get(load)
        group: Group = (near.load, near.index, axes) if near else (load, None, axes)
        entries, position = groups.setdefault(group, (frame, {}))[1], near.position if near else 0
        entries[position] = frame.tiles("add", entries[position], cotangent) if position in entries else cotangent
    return groups


def _axis(index: Index) -> Axis:
    return Axis(TIME - 1, index.name, padded_size(index.extent))


def _summed_by_dot(block: Block, load: Load, rows: list[Value], lanes: Axis) -> tuple[Frame, Value]:
    """Between threads a sum takes five shuffles for each entry, and a product with ones far less."""
    frame, tiles, time = block.frame, block.frame.tiles, block.frame.form.time
    ones, operands = tiles.broadcast(1.0, (lanes, _ROWS)), frame.arithmetic.operands(load, unbounded=True)
    numbers, start, tile = tiles.lanes(_ROWS), frame.places[time].start, tiles.value(0.0)
    assert start is not None
    for number, row in enumerate(rows):
        tile = tiles("where", tiles("eq", numbers, number), frame.contract(ones, row, lanes, operands), tile)
    inside = tiles("lt", tiles("add", start, numbers), frame.writer.length(time))
    return frame.at(time, Place(start, _ROWS, tiles.all_of(inside, tiles("lt", numbers, len(rows))))), tile
