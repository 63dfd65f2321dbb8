"""A first schedule of the streamed backward functions, and its shrinking for wide heads."""

from dataclasses import replace
from typing import Any

from torch_kband.formula.nodes import Reduce
from torch_kband.lower.pairwise import Pairwise
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import tile_size

FIRST = Schedule("streamed", heads_first=True, side_stages=3, segments=64)
# Shared memory for the tiles in flight, and for the block that stays.
_VISITED_BYTES, _HELD_BYTES = 100 * 1024, 64 * 1024
_WIDE = 256  # features of all dot products, past which their sums fill a program's registers


def fitted(schedule: Schedule, shape: Pairwise, narrow: bool) -> Schedule:
    """Fewer stages and smaller tiles, until they are likely to fit."""
    exprs = [*(sweep.weight for sweep in shape.sweeps), *(running.term for running in shape.running)]
    dots = {node for expr in exprs for node in expr.walk() if isinstance(node, Reduce)}
    extents = [dot.index.extent for dot in dots] + [
        shape.channel.extent for x in shape.sweeps if x.value and shape.channel
    ]
    features = sum(map(tile_size, extents))
    width = features * (2 if narrow else 8)  # a float32 operand is kept as two TF32 parts
    fields: dict[str, Any] = {"apart": features > _WIDE}
    if features > _WIDE // 2:
        fields |= {"max_registers": None, "side_registers": None}
    for side in ("", "side_"):
        held, visited, stages, warps = (getattr(schedule, side + x) for x in ("rows", "columns", "stages", "warps"))
        while visited * width * stages > _VISITED_BYTES and (visited > 16 or stages > 1):
            visited, stages = (visited, stages - 1) if stages > 2 or visited == 16 else (visited // 2, stages)
        while held * width > _HELD_BYTES and held > 16:
            held //= 2
        fitting = {"rows": held, "columns": visited, "stages": stages, "warps": warps if held > 64 else 4}
        fields |= {side + name: value for name, value in fitting.items()}
    return replace(schedule, **fields)
