"""Sharing a wide state among programs, so that each one's part fits in its registers.

The gradient of a value channel needs that channel of the state alone. Where weights are linear in their dot products,
the same holds for a feature of the keys or the queries. Any other load gets a share from each part.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Index, Op, Reduce
from torch_kband.lower.backward.chunked.seeds import Seeds
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import CHANNEL, FEATURE, Frame, Place, dot_sides, fixed_width
from torch_kband.lower.pairwise import Pairwise
from torch_kband.tile.program import Value


class Along(Enum):
    FEATURES = auto()
    CHANNELS = auto()

    def extent(self, shape: Pairwise) -> int:
        """The longest, where there are several dot products. The state lacks those of the diagonal alone."""
        if self is Along.CHANNELS:
            return shape.channel.extent if shape.channel else 1
        return max((dot.index.extent for dot in shape.dots), default=1)

    def runs_through(self, tile: Value) -> bool:
        ranks = range(FEATURE, CHANNEL) if self is Along.FEATURES else (CHANNEL,)
        return any(axis.rank in ranks for axis in tile.axes)


@dataclass(frozen=True)
class Part:
    """This program's."""

    along: Along
    index: Index  # over all parts
    number: Value
    width: int

    def place(self, frame: Frame, index: Index) -> Place:
        """Of an index that the frame has whole. One that is shorter than the widest may have no entry in this part."""
        writer, whole = frame.writer, frame.axis(index)
        axis = replace(whole, size=min(self.width, whole.size))
        start = writer.tiles("mul", self.number, self.width)
        return fixed_width(writer, index, axis, start, whole=self.index.extent * self.width)


def columns_divide(shape: Pairwise, seeds: Seeds) -> bool:
    """Whether the reverse walk can. A part knows only its own features, so nothing else may sum along them."""
    others = [
        *(sweep.value for sweep in shape.sweeps),
        *(running.term for running in shape.running),
        *(sweep.weight for sweep in shape.sweeps if not _is_linear(sweep.weight, shape.row, sweep.column)),
        *seeds.results.values(),
    ]
    return not any(expr.depth for expr in others if expr)


def rows_divide(shape: Pairwise, seeds: Seeds, wiring: Wiring) -> bool:
    """Whether the forward walk can, given that the reverse one can. No gradient may read its partial results."""
    loads = (load for value, _ in seeds.outputs for load in value.loads())
    return (
        all(_is_linear(sweep.weight, shape.row, sweep.column) and not sweep.weight.names() for sweep in shape.sweeps)
        and all(cotangent and not cotangent.names() for cotangent in seeds.results.values())
        and not any(load.tensor.is_buffer or load.tensor.name in wiring.gradients for load in loads)
    )


def _is_linear(weight: Expr, row: Index, column: Index) -> bool:
    """In its dot products, with no constant term. The terms of a factorised form do not cover the diagonal."""

    def linear(expr: Expr) -> bool:
        match expr:
            case Reduce("sum") if {row, column} <= expr.free:
                body = rewrite.opened(expr)[1]
                return dot_sides(body, row, column) is not None and not body.depth
            case Op("add" | "sub", parts):
                return all(map(linear, parts))
            case Op("mul", (left, right)) if not left.depth:
                return linear(right)
            case Op("mul" | "div", (left, right)):
                return linear(left) and not right.depth
            case Op("where" | "join", (condition, *branches)):
                return not condition.depth and all(map(linear, branches))
        return expr is build.ZERO

    return linear(weight)
