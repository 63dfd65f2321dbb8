"""Several steps in one turn of the loop.

With few channels a step waits for memory, not for arithmetic. So each input is loaded for a block of steps at once,
which Triton copies ahead into shared memory, and every step picks its row out of registers.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch_kband.formula import integers
from torch_kband.formula.nodes import Const, Expr, Index, Load, Named, Output
from torch_kband.lower.frame import Place, block_of, fixed_width
from torch_kband.lower.steps.independence import padded_size
from torch_kband.lower.steps.state_frame import TIME, StateFrame
from torch_kband.tile.program import Axis, Value


@dataclass(frozen=True)
class Neighbours:
    """Loads of entries that lie side by side, as one load along an index."""

    load: Load
    index: Index
    position: int


def neighbours(accesses: Iterable[Load]) -> dict[Load, Neighbours]:
    groups: dict[tuple[Load, int], dict[int, Load]] = defaultdict(dict)
    for load in accesses:
        for dim, (position, stride) in enumerate(zip(load.indices, load.tensor.spec.strides)):
            if isinstance(position, Const) and stride == 1 and load.tensor.spec.shape[dim] > 1:
                groups[_with_position(load, dim, Const(0)), dim][position.value] = load
    found: dict[Load, Neighbours] = {}
    for (common, dim), loads in groups.items():
        first, index = min(loads), Index("entry", max(loads) - min(loads) + 1)
        if 1 < index.extent <= 2 * len(loads):
            whole = _with_position(common, dim, integers.shifted(index, first))
            found |= {load: Neighbours(whole, index, number - first) for number, load in loads.items()}
    return found


def _with_position(load: Load, dim: int, position: Expr) -> Load:
    return Load(load.tensor, (*load.indices[:dim], position, *load.indices[dim + 1 :]), load.precision)


def is_contiguous(access: Load, index: Index) -> bool:
    return [n for position, n in zip(access.indices, access.tensor.spec.strides) if index in position.free] == [1]


class Block:
    """`steps` steps from `start` on, all of them before the end unless time `may_end` among them."""

    def __init__(
        self,
        frame: StateFrame,
        start: Value,
        steps: int,
        beside: Mapping[Load, Neighbours],
        also: Sequence[Load] = (),
        may_end: bool = False,
    ) -> None:
        self.axis, self.beside = Axis(TIME, "step", steps), beside
        place = block_of(frame.writer, frame.form.time, self.axis, start) if may_end else Place(start, self.axis)
        self.frame = frame.at(frame.form.time, place)
        self._tiles: dict[Load, tuple[Value, Axis | None]] = {}
        form, placed = frame.form, set(self.frame.places)
        loads = (*frame.walk.step_loads, *also)
        varying = (load for load in loads if form.time in load.free and not form.reads_state(load))
        self.loads = [load for load in varying if load.free <= placed]

    def rows(self, step: int) -> dict[Expr, Value]:
        """What that step loads."""
        tiles, rows = self.frame.tiles, dict[Expr, Value]()
        for load in self.loads:
            tile, entries = self._tile(load)
            positions = {self.axis: step} | ({entries: self.beside[load].position} if entries else {})
            stored = tile.args[0] if tile.op == "cast" else tile
            rows[load] = tiles.cast(tiles.entry(stored, positions), tile.dtype)
        return rows

    def _tile(self, load: Load) -> tuple[Value, Axis | None]:
        if load not in self.beside:
            return self.frame(load), None
        whole, index = self.beside[load].load, self.beside[load].index
        if whole not in self._tiles:
            axis = Axis(TIME + 1, index.name, padded_size(index.extent))
            self._tiles[whole] = self.frame.at(index, fixed_width(self.frame.writer, index, axis))(whole), axis
        return self._tiles[whole]

    def stores_whole(self, output: Output) -> bool:
        """Where time is the output's contiguous axis, the rows of single steps would be scattered."""
        target, time = output.target, self.frame.form.time
        return (
            is_contiguous(target, time) and output.value.kind == "float" and bool(self.frame.axes(target.free - {time}))
        )

    def store(self, target: Load, rows: Sequence[Value]) -> None:
        frame, name = self.frame, Named("rows", ())
        axes = frame.axes(target.free - {frame.form.time})
        tile = frame.tiles.stacked([frame.along(row, axes) for row in rows], self.axis)
        frame.knowing({name: tile}).store_once(Output(target, name))
