"""First guesses among the chunked backward schedules."""

from dataclasses import dataclass, replace
from math import prod

from torch_kband.lower.backward.chunked.parts import Along
from torch_kband.lower.factorise import Recurrent
from torch_kband.lower.pairwise import Pairwise
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import tile_size

# `segments` is the forward walk's. With `two_trips`, or where it has to, that walk ends before the reverse one starts.
# The last two of each kind suit a large state best.
_TOGETHER = (
    Schedule("chunked", rows=64, warps=4, stages=3, apart=True),
    Schedule("chunked", rows=64, warps=4, stages=4),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=2),
    Schedule("chunked", rows=128, warps=8, stages=3),
    Schedule("chunked", rows=128, warps=8, stages=3, segments=2, apart=True, two_trips=True),
)
_IN_TURN = (
    Schedule("chunked", rows=64, warps=4, stages=3, segments=4),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=4, apart=True),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=2, apart=True),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=2),
    Schedule("chunked", rows=128, warps=8, stages=3, segments=2, apart=True),
)
# For heads wider than a part. With two stages, two programs fit on an SM.
_PART = 64
_TOGETHER_IN_PARTS = (
    Schedule("chunked", values=_PART, stages=4, apart=True),
    Schedule("chunked", values=_PART, stages=4, side_stages=2, apart=True, two_trips=True),
)
_IN_TURN_IN_PARTS = (
    Schedule("chunked", values=_PART, stages=2, side_stages=2, segments=2, apart=True),
    Schedule("chunked", values=_PART // 2, stages=3, side_stages=2, apart=True),
)
_HEADS = 64  # in the whole batch, that these suit. Fewer get up to 4 times the segments
_LOADED_BYTES = 200 * 1024  # of shared memory, for the chunks in flight
_STATE_PER_WARP = 2048


@dataclass(frozen=True)
class Widths:
    """Of tiles."""

    features: int  # of all dot products together
    values: int
    widest: int  # a part this wide is the whole state
    itemsize: int

    @classmethod
    def of(cls, form: Recurrent) -> "Widths":
        shape, dots = form.shape, {term.dot for terms in form.terms.values() for term in terms if term.dot}
        operands = [*dots, *(sweep.value for sweep in shape.sweeps if sweep.value)]
        tiles = (load for operand in operands for load in operand.loads() if len(load.free - set(shape.batch)) > 1)
        return cls(
            features=sum(tile_size(dot.index.extent) for dot in dots),
            values=tile_size(Along.CHANNELS.extent(shape)),
            widest=tile_size(max(along.extent(shape) for along in Along)),
            itemsize=max((load.tensor.spec.dtype.itemsize for load in tiles), default=2),
        )


def first_guesses(shape: Pairwise, widths: Widths, in_turn: bool, in_parts: bool, narrow: bool) -> list[Schedule]:
    starts = list(_IN_TURN if in_turn else _TOGETHER)
    if any(sweep.op == "max" for sweep in shape.sweeps):  # its ties are further tiles, which would spill
        starts = [replace(starts[0], rows=32), replace(starts[0], apart=True), *starts[:-2]]
    starts = [replace(start, values=max(widths.widest, _PART), side_stages=start.stages) for start in starts]
    if in_parts and widths.widest > _PART:
        starts = [*(_IN_TURN_IN_PARTS if in_turn else _TOGETHER_IN_PARTS), *starts[-2:]]
    more = max(_HEADS // tile_size(prod(index.extent for index in shape.batch)), 1)
    return list(dict.fromkeys(_shrunk(replace(x, segments=x.segments * more), widths, narrow) for x in starts))


def _shrunk(schedule: Schedule, widths: Widths, narrow: bool) -> Schedule:
    """More warps, fewer stages and shorter chunks, until they are likely to fit."""
    loaded, entries = 2 * (widths.features + widths.values), widths.features * widths.values
    if schedule.values < widths.widest:  # a job loads one tile in part, and two of the other side
        other = max(widths.features, widths.values)
        loaded, entries = schedule.values + 2 * other, min(schedule.values * other, entries)
    state = (2 if narrow else 16) * entries  # with its copies as an operand
    rows, stages = schedule.rows, schedule.stages
    while rows * widths.itemsize * loaded * stages + state > _LOADED_BYTES and rows > 16:
        rows, stages = (rows, stages - 1) if stages > 2 else (rows // 2, stages)
    warps, side_stages = 8 if rows > 64 or entries > 4 * _STATE_PER_WARP else 4, min(schedule.side_stages, stages)
    return replace(schedule, rows=rows, stages=stages, warps=warps, side_warps=warps, side_stages=side_stages)
