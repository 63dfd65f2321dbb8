"""Tiles that are shaped like carries, kept in memory."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from torch_kband.formula.nodes import Const, Index, Load, Named, Output, Tensor
from torch_kband.formula.recurrence import Carry
from torch_kband.lower.backward.steps.frame import StepFrame, key
from torch_kband.lower.backward.steps.route import Route
from torch_kband.lower.frame import Place, State
from torch_kband.lower.writer import cdiv
from torch_kband.region.graph import TensorSpec
from torch_kband.tile.builder import Operand
from torch_kband.tile.program import Value

_KEPT = Named("kept", ())


class Kept:
    """A `State` for each slot. Programs that differ in an index which a carry lacks each have their own copy."""

    def __init__(
        self, route: Route, name: str, slots: Index, like: Mapping[str, Carry] | None = None, by_segment: bool = False
    ) -> None:
        """By default it holds the carries themselves."""
        draft, walk, self._slots = route.draft, route.walk, slots
        sizes = route.lanes | ({route.segment: 1} if by_segment and route.segment.extent > 1 else {})
        self._blocks = {x: Index(f"{x.name}_by{size}", cdiv(x.extent, size)) for x, size in sizes.items()}
        draft.sizes |= {block: draft.size_text(x, sizes[x]) for x, block in self._blocks.items()}
        groups: dict[tuple[tuple[Index, ...], torch.dtype], list[str]] = defaultdict(list)
        for entry, carry in (like or {key(carry): carry for carry in walk.form.carries}).items():
            lacking = (block for x, block in self._blocks.items() if x not in carry.before.free)
            own = (x for x in (*reversed(route.lanes), *walk.mixed) if x in carry.before.free)
            groups[(slots, *lacking, *own), _held_in(carry)].append(entry)
        self._places: dict[str, Load] = {}
        for (indices, dtype), entries in groups.items():
            spec = TensorSpec.contiguous((len(entries), *(index.extent for index in indices)), dtype)
            buffer = Tensor(draft.unused_name(name), spec, True)
            draft.add_buffer(buffer, [str(len(entries)), *map(draft.size_text, indices)])
            self._places |= {entry: Load(buffer, (Const(n), *indices), dtype) for n, entry in enumerate(entries)}

    def store(self, frame: StepFrame, slot: Operand, state: State, only_if: Value | None = None) -> None:
        frame = self._at(frame, slot)
        for entry, place in self._places.items():
            frame.knowing({_KEPT: state[entry]}).store(Output(place, _KEPT), only_if)

    def load(self, frame: StepFrame, slot: Operand) -> State:
        frame = self._at(frame, slot)
        return {entry: frame(place) for entry, place in self._places.items()}

    def _at(self, frame: StepFrame, slot: Operand) -> StepFrame:
        for index, block in self._blocks.items():
            frame = frame.at(block, Place(frame.numbers[index]))
        return frame.at(self._slots, Place(frame.tiles.value(slot)))


def _held_in(carry: Carry) -> torch.dtype:
    if carry.after.spec.dtype == torch.int64:
        return torch.int64
    return {"float": torch.float32, "bool": torch.bool, "int": torch.int32}[carry.before.kind]
