"""Tiles that are shaped like carries, kept in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from torch_kband.formula.nodes import Const, Index, Load, Tensor
from torch_kband.formula.recurrence import Carry
from torch_kband.lower.backward.steps.frame import StepFrame, key
from torch_kband.lower.backward.steps.route import Route
from torch_kband.lower.frame import Place, State
from torch_kband.lower.writer import cdiv
from torch_kband.region.graph import TensorSpec, dtype_name
from torch_kband.tile.builder import Operand, named
from torch_kband.tile.program import Value


class KeptStates:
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
        self._buffers: dict[Load, list[str]] = {}  # the place of the first entry, and all of them
        for (indices, dtype), entries in groups.items():
            spec = TensorSpec.contiguous((len(entries), *(index.extent for index in indices)), dtype)
            buffer = Tensor(draft.unused_name(name), spec, True)
            draft.add_buffer(buffer, [str(len(entries)), *map(draft.size_text, indices)])
            self._buffers[Load(buffer, (Const(0), *indices), dtype)] = entries

    def store(self, frame: StepFrame, slot: Operand, state: State, only_if: Value | None = None) -> None:
        for entry, _, pointer, mask in self._addresses(frame, slot):
            frame.tiles.store(pointer, state[entry], frame.tiles.all_of(mask, only_if))

    def load(self, frame: StepFrame, slot: Operand) -> State:
        found = self._addresses(frame, slot)
        return {entry: named(frame.tiles.load(pointer, dtype, mask), entry) for entry, dtype, pointer, mask in found}

    def _addresses(self, frame: StepFrame, slot: Operand) -> Iterator[tuple[str, str, Value, Value | None]]:
        tiles = frame.tiles
        for index, block in self._blocks.items():
            frame = frame.at(block, Place(frame.numbers[index]))
        for first, entries in self._buffers.items():
            pointer, mask = frame.at(self._slots, Place(tiles.value(slot))).address(first)
            dtype = "int1" if first.kind == "bool" else dtype_name(first.precision)
            stride = tiles.cast(frame.writer.stride(first.tensor, 0), "int64")
            for number, entry in enumerate(entries):
                yield entry, dtype, tiles("add", pointer, tiles("mul", stride, number) if number else 0), mask


def _held_in(carry: Carry) -> torch.dtype:
    if carry.after.spec.dtype == torch.int64:
        return torch.int64
    return {"float": torch.float32, "bool": torch.bool, "int": torch.int32}[carry.before.kind]
