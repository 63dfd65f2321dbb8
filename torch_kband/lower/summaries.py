"""Each segment of time as one step of the state, so that no program has to read another segment's columns."""

from collections.abc import Iterator, Sequence

import torch

from torch_kband.formula.nodes import Index, Load, Named, Output
from torch_kband.lower.frame import Frame, Place, State
from torch_kband.lower.pairwise import buffered
from torch_kband.lower.walk import Walk
from torch_kband.tile.program import Value

_PART = Named("summary", ())


class Summaries:
    """One function fills them, and a later one joins them."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def fill(self, walk: Walk, segment: Value, span: tuple[Value, Value], trips: float) -> None:
        def step(start: Value, state: State) -> State:
            frame = walk.at_columns(start)
            fades = {name: value for memory in walk.all for name, value in memory.faded(frame, state).items()}
            return walk.take_in(start, state) | fades

        summary = walk.loop(span, walk.empty() | _unfaded(walk), step, trips)
        for name, frame, place in self._places(walk, segment):
            frame.writer.draft.add_stage_buffer(Output(place, _PART))
            frame.knowing({_PART: summary[name]}).store(Output(place, _PART))

    def joined(self, walk: Walk, count: Value) -> State:
        """The state after that many segments."""
        tiles = walk.tiles

        def step(number: Value, state: State) -> State:
            later = {name: frame(place) for name, frame, place in self._places(walk, number)}
            return {name: x for memory in walk.all for name, x in memory.joined(walk.frame, state, later).items()}

        return tiles.loop("earlier", (0, count, 1), walk.empty(), step, self.index.extent / 2)

    def _places(self, walk: Walk, number: Value) -> Iterator[tuple[str, Frame, Load]]:
        base = walk.frame.at(self.index, Place(number))
        layouts: dict[str, tuple[Frame, Sequence[Index]]] = {
            memory.name: memory.layout(base) for memory in walk.all if memory.sweep.op == "sum"
        }
        for name in walk.empty() | _unfaded(walk):
            frame, own = layouts.get(name, (base, ()))
            indices = (*walk.form.shape.batch, self.index, *own)
            yield name, frame, buffered(f"summary_{name}", indices, _PART, torch.float32).target


def _unfaded(walk: Walk) -> State:
    return {name: value for memory in walk.all for name, value in memory.unfaded(walk.frame).items()}
