"""Fitting one schedule to the stages of a kernel, whose sizes differ."""

from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled.stages import Shape
from torch_kband.lower.writer import cdiv, tile_size

FULL_ROWS = 64  # of a Hopper tensor core's tile. A shorter side goes to its columns
SPLIT_UNIT = 256  # a share of the terms is a multiple of any step
_WARP_TILE = 2048  # entries that one warp can sum
_ENOUGH_TILES = 100  # to keep a large card busy
_MOST_SPLIT_TILES, _MOST_SMALL_SPLIT_TILES, _SMALL_TILE = 144, 512, 4096


def fitted(schedule: Schedule, rows: int, columns: int, batch: int, terms: list[int], reduces: bool) -> Shape:
    """`terms` has the length of each product. They share the schedule's columns, since each takes its own registers."""
    turned = (rows < FULL_ROWS and rows < columns) != schedule.transposed
    first, second = (columns, rows) if turned else (rows, columns)
    high = min(schedule.rows, tile_size(first))
    wide = min(max(schedule.columns >> (len(terms) - 1).bit_length(), 16), tile_size(second))

    def tiles() -> int:
        return batch * cdiv(first, high) * cdiv(second, wide)

    while wide > 128 and tiles() < _ENOUGH_TILES:
        wide //= 2
    splits, most = schedule.splits, _MOST_SMALL_SPLIT_TILES if high * wide <= _SMALL_TILE else _MOST_SPLIT_TILES
    while splits > 1 and (reduces or splits * tiles() > most or any(x % (splits * SPLIT_UNIT) for x in terms)):
        splits //= 2
    warp_splits = schedule.warp_splits and high * wide * len(terms) <= _WARP_TILE and schedule.warps > 1
    warps = schedule.warps if warp_splits or high * wide * len(terms) > FULL_ROWS * 128 else min(schedule.warps, 4)
    own_rows, own_columns = (wide, high) if turned else (high, wide)
    width = segment_width(schedule) if reduces else own_columns
    return Shape(own_rows, min(own_columns, width), warps, turned, width, splits, warp_splits)


def segment_width(schedule: Schedule) -> int:
    return schedule.span * schedule.columns
