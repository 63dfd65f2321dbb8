"""Scratch memory in which one function leaves tiles for another."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Generic, TypeVar

import torch

from torch_kband.formula.nodes import Expr, Index, Tensor
from torch_kband.lower.frame import Frame, State
from torch_kband.lower.writer import tile_size
from torch_kband.region.graph import TensorSpec
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

Key = TypeVar("Key", bound=Hashable)
Grid = Sequence[tuple[Index, int]]  # indices with their block sizes, the fastest first
_Slot = tuple[Tensor, tuple[Axis | None, ...], str]  # buffer, axes with None for the wide one, dtype


class Shelf(Generic[Key]):
    """One set of tiles for each block of a grid. Along the `wide` index, programs hold any part of a tile."""

    def __init__(self, name: str, grid: Grid, wide: Index | None = None) -> None:
        self._name, self._grid, self._wide = name, grid, wide
        self._kept: dict[Key, Expr | _Slot] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._kept)

    def store(self, frame: Frame, numbers: Mapping[Index, Value], parts: Iterable[tuple[Key, Value | Expr]]) -> None:
        """Every call gives the same keys, and tiles of the same kinds. A tile under several keys is kept once."""
        first, stored = dict[Value, Key](), set[Tensor]()
        for key, part in parts:
            if isinstance(part, Expr):
                self._kept[key] = part
                continue
            if key not in self._kept:
                self._kept[key] = self._kept.get(first.setdefault(part, key)) or self._allotted(frame, key, part)
            kept = self._kept[key]
            if isinstance(kept, tuple) and kept[0] not in stored:
                stored.add(kept[0])
                frame.tiles.store(self._pointer(frame, numbers, *kept[:2]), part, None)

    def load(self, frame: Frame, numbers: Mapping[Index, Value]) -> dict[Key, Value | Expr]:
        parts: dict[Key, Value | Expr] = {}
        for key, kept in self._kept.items():
            if isinstance(kept, tuple):
                tensor, axes, dtype = kept
                parts[key] = named(
                    frame.tiles.load(self._pointer(frame, numbers, tensor, axes), dtype, None), _role(key)
                )
            else:
                parts[key] = kept
        return parts

    def tiles(self, frame: Frame, numbers: Mapping[Index, Value]) -> dict[Key, Value]:
        return {key: part for key, part in self.load(frame, numbers).items() if isinstance(part, Value)}

    def any_set(self, frame: Frame, lanes: Axis) -> Value:
        """1 if one of all the flags on the shelf is 1, else 0."""
        tiles, count = frame.tiles, frame.tiles.value(1)
        for index, size in self._grid:
            count = tiles("mul", count, frame.writer.blocks(index, size))
        pointers = [frame.writer.pointer(kept[0]) for kept in self._kept.values() if isinstance(kept, tuple)]

        def look(first: Value, state: State) -> State:
            slots, found = tiles("add", first, tiles.lanes(lanes)), state["found"]
            for pointer in pointers:
                found = tiles("or", found, tiles.load(tiles("add", pointer, slots), "int32", tiles("lt", slots, count)))
            return {"found": found}

        found = tiles.loop("first", (0, count, lanes.size), {"found": tiles.broadcast(0, (lanes,))}, look, 1)
        return tiles.reduce("max", found["found"], lanes)

    def _wide_axis(self, frame: Frame) -> Axis | None:
        return frame.axis(self._wide) if self._wide in frame.places and self._wide else None

    def _size(self, axis: Axis | None) -> int:
        return axis.size if axis else tile_size(self._wide.extent if self._wide else 1)

    def _allotted(self, frame: Frame, key: Key, part: Value) -> _Slot:
        draft, axes = frame.writer.draft, tuple(None if x == self._wide_axis(frame) else x for x in part.axes)
        elements, name = prod(map(self._size, axes)), f"{self._name}_{_role(key)}"
        if any(buffer.name == name for buffer in draft.buffers):
            name += f"_{len(draft.buffers)}"
        tensor = Tensor(name, TensorSpec.contiguous((elements,), getattr(torch, part.dtype)), is_buffer=True)
        draft.add_buffer(tensor, [*(draft.size_text(*block) for block in reversed(self._grid)), str(elements)])
        return tensor, axes, part.dtype

    def _pointer(
        self, frame: Frame, numbers: Mapping[Index, Value], tensor: Tensor, axes: tuple[Axis | None, ...]
    ) -> Value:
        tiles, writer = frame.tiles, frame.writer
        slot = offsets = zero = tiles.value(0)
        for index, size in reversed(self._grid):
            outer = zero if slot is zero else tiles("mul", slot, writer.blocks(index, size))
            slot = tiles("add", outer, tiles.cast(numbers[index], "int64"))
        for axis in axes:
            position = frame(self._wide) if self._wide and not axis else _along(frame, axis) if axis else zero
            offsets = tiles("add", tiles("mul", offsets, self._size(axis)), position)
        start = tiles("add", writer.pointer(tensor), tiles("mul", named(slot, "slot"), tensor.spec.shape[0]))
        return tiles("add", start, offsets)


def _along(frame: Frame, axis: Axis) -> Value:
    """A frame that holds only a block of the axis takes that block of the tile."""
    for index, place in frame.places.items():
        if place.axis and place.axis != axis and (place.axis.rank, place.axis.name) == (axis.rank, axis.name):
            return frame(index)
    return frame.tiles.lanes(axis)


def _role(key: Hashable) -> str:
    return str(key[0] if isinstance(key, tuple) else key)
