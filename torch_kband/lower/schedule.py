"""The choices that turn one formula into many kernels, and what a search needs to know of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch_kband.kernel.plan import Kernel
from torch_kband.region.graph import Region

ALL_REGISTERS = 255  # as a limit. With none, the assembler may give a large function very few


@dataclass(frozen=True)
class Schedule:
    lowering: str  # "streamed", "chunked", "stepped", "scanned" or "tiled"
    rows: int = 64  # rows a tile; the chunk length of the chunked lowering
    columns: int = 64  # columns a tile
    values: int = 64  # value channels a program, or features of a state in parts; the others go to more programs
    segments: int = 1  # programs that share the time axis of the chunked lowering
    warps: int = 4
    stages: int = 3
    max_registers: int | None = None
    heads_first: bool = False  # neighbouring programs differ in batch or head rather than in row block
    survey: bool = False  # find the blocks that the mask empties with a kernel of their own
    early_stop: bool = False  # a block of rows leaves out the columns whose weights have decayed to 0
    scan_by_dot: bool = False  # running sums along a tile as products with a triangle of ones
    exact_dots: bool = False  # float32 products on the float32 units rather than as three TF32 products
    hoist: bool = False  # work that does not read the state goes to a kernel that is parallel over time
    sink: bool = False  # so does work that the state does not need
    side_warps: int = 4  # of those kernels
    side_rows: int = 64  # the tiles of a backward kernel's second kind of function
    side_columns: int = 64
    side_stages: int = 2
    side_registers: int | None = None
    apart: bool = False  # gradients that could share a function get one each, so that fewer tiles are live at once
    two_trips: bool = False  # a backward kernel recomputes the rows' results before it starts on their gradients
    transposed: bool = False  # the state's value channels are the rows of every product
    unroll: bool = False  # each entry along a short axis of the state is a value of its own
    terms: int = 64  # of a product, that a tile takes in one step
    splits: int = 1  # programs that share those terms, where there are too few tiles to fill the card
    warp_splits: bool = False  # so do the warps of one program
    span: int = 1  # tiles of columns that one program reduces in turn
    group: int = 8  # blocks of rows that go through the columns together, so that L2 holds their operands
    programs: int = 0  # persistent ones, which share out the tiles; with 0, each tile has its own
    flatten: bool = False  # a persistent program loads its next tile's operands during this one's epilogue
    descriptors: bool = False  # the copy engine (TMA) loads and stores whole tiles
    halves: bool = False  # the epilogue takes half a tile at a time
    two_blocks: bool = False  # each step multiplies the upper and the lower rows in turn, which takes fewer registers
    fp8_dots: bool = False  # 8-bit floats go to the tensor cores as they are
    assembly: bool = False  # PTX turns four stored bytes at a time into bfloat16. The interpreter cannot run it
    reordered: bool = False  # products and sums are taken in the order that costs the least


@dataclass(frozen=True)
class Work:
    """What one call of a kernel costs, counted from its formula and schedule."""

    memory_bytes: float  # each input read and each output written once
    cache_bytes: float  # every tile load and store, re-reads included
    product_flops: float
    pointwise_flops: float


class Space(Protocol):
    """The kernels that the compiler can derive for one region."""

    def starts(self) -> list[Schedule]:
        """First guesses, the most promising first. Every lowering that applies has at least one."""

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        """For each field of `Schedule` that matters to this lowering of this formula, its values in order."""

    def build(self, schedule: Schedule) -> Kernel: ...

    def work(self, schedule: Schedule) -> Work: ...


class RegionSpace(Space, Protocol):
    region: Region

    def inner_schedules(self, schedule: Schedule) -> list[Schedule]: ...

    def build_alike(self, schedule: Schedule, inner: list[Schedule]) -> Kernel: ...

    @property
    def length(self) -> int:
        """Of the axis that kernels walk along."""

    def stretched(self, length: int) -> dict[int, int]:
        """For each size that is a length, what it would be if that axis had this one."""
