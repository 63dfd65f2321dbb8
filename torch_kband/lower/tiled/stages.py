"""The stages of a tiled kernel. Each becomes one function."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch_kband.formula import build
from torch_kband.formula.nodes import Expr, Formula, Index, Load, Named, Output
from torch_kband.lower.precision import Operands

PEAK = Named("peak", ())


@dataclass(frozen=True)
class Dot:
    """`result` is the sum over `index` of left * right * scale. The scale is the same within each `step`."""

    result: Named
    index: Index
    left: Expr  # with the row
    right: Expr  # with the column
    operands: Operands
    scale: Expr = build.ONE
    terms: int = 16  # of one step
    warp: Index | None = None  # summed over too, with one warp for each of its values

    @property
    def step(self) -> Index:
        return Index("step", -(-self.index.extent // self.terms))

    def changed(self, change: Callable[[Expr], Expr]) -> "Dot":
        return replace(self, left=change(self.left), right=change(self.right))


@dataclass(frozen=True)
class Sweep:
    """The sum or maximum of a term over one segment of the columns.

    A term that reads `PEAK` has the factor exp(rate * (s - PEAK)), where `peak` is the target of the maximum of s.
    """

    op: str
    target: Load
    term: Expr
    peak: Load | None = None
    rate: float = 1.0


@dataclass(frozen=True)
class Shape:
    """A schedule, fitted to one stage."""

    rows: int = 16
    columns: int = 16
    warps: int = 4
    turned: bool = False  # the columns are the first axis of the tensor cores' tile
    width: int = 16  # columns that one program takes
    splits: int = 1
    warp_splits: bool = False


@dataclass(frozen=True)
class Tiles:
    """Products in tiles of rows and columns, and what is stored of them. A product with a vector has no row."""

    batch: tuple[Index, ...]
    row: Index | None
    column: Index
    dots: tuple[Dot, ...]
    outputs: Formula
    sweeps: tuple[Sweep, ...]
    segment: Index  # which `width` of columns a program has
    shape: Shape
    slab: Index | None = None  # it is launched once for each, in turn with the other stages of that slab


@dataclass(frozen=True)
class Map:
    """Pointwise work, and reductions without a product."""

    output: Output
    slab: Index | None = None


Stage = Tiles | Map
