"""The scratch buffers of a tiled kernel. An expression is stored once, whatever its indices are called."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_kband.formula import rewrite
from torch_kband.formula.nodes import Expr, Index, Load, Tensor
from torch_kband.lower.writer import KernelDraft, cdiv
from torch_kband.region.graph import TensorSpec

_ROW_UNIT = 16  # rows that start at multiples of it get wide loads, and suit the copy engine


class Buffers:
    def __init__(self, draft: KernelDraft) -> None:
        self._draft = draft
        self._known: dict[tuple[Expr, torch.dtype], Expr] = {}

    def new(self, stem: str, indices: Sequence[Index], dtype: torch.dtype = torch.float32) -> Load:
        shape = tuple(index.extent for index in indices)
        padded = (*shape[:-1], cdiv(shape[-1], _ROW_UNIT) * _ROW_UNIT) if shape else ()
        spec = replace(TensorSpec.contiguous(padded, dtype), shape=shape)
        tensor = Tensor(self._draft.unused_name(stem), spec, is_buffer=True)
        self._draft.add_buffer(tensor, [*map(str, padded)])
        return Load(tensor, tuple(indices), dtype)

    def holding(self, value: Expr, dtype: torch.dtype, slab: Index | None) -> Expr | None:
        names = _plain_names(value, slab)
        known = self._known.get((rewrite.substitute(value, names), dtype))
        return known and rewrite.substitute(known, {plain: own for own, plain in names.items()})

    def note(self, value: Expr, place: Load, slab: Index | None) -> None:
        names = _plain_names(value, slab)
        self._known[rewrite.substitute(value, names), place.precision] = rewrite.substitute(place, names)


def _plain_names(value: Expr, slab: Index | None) -> dict[Index, Index]:
    """The slab keeps its own, since each turn overwrites the buffer and no later stage may read it."""
    indices = (node for node in value.walk() if isinstance(node, Index) and node in value.free - {slab})
    return {index: Index(f"c{number}", index.extent) for number, index in enumerate(indices)}
