"""One chunk of steps as tiles, with the few operations that all its work is made of."""

from functools import partial, reduce

from torch_kband.formula.build import ONE
from torch_kband.formula.nodes import Const, Expr, Load
from torch_kband.lower.frame import CHANNEL, COLUMN, FEATURE, ROW, Frame, block_of, fixed_width
from torch_kband.lower.matrix.form import MatrixForm
from torch_kband.lower.precision import Operands
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import tile_size
from torch_kband.tile.program import Axis, Value

MIDDLE = CHANNEL - 1  # the rank of an axis that a product of two square matrices sums along
# Tensor cores cut float32 operands short. This much more makes up for it on average, and leaves exact values alone.
_AGAINST_TRUNCATION = 1 + 0.72 * 2.0**-11


def key_axis(form: MatrixForm) -> Axis:
    return Axis(FEATURE, "d", tile_size(form.key.extent))


def with_keys(frame: Frame, form: MatrixForm) -> Frame:
    return frame.at(form.key, fixed_width(frame.writer, form.key, key_axis(form)))


class Products:
    def __init__(self, frame: Frame, operands: Operands) -> None:
        self.tiles, self.operands = frame.tiles, operands

    def operand(self, value: Value, operands: Operands | None = None) -> Value:
        """As a tensor core takes it."""
        tiles, operands = self.tiles, operands or self.operands
        if operands.precision == "tf32" and not _is_rounded(value):
            return tiles("mul", value, _AGAINST_TRUNCATION)
        return tiles.cast(value, operands.dtype)

    def restored(self, operand: Value) -> Value:
        """An operand in float32, for other uses than a tensor core."""
        if self.operands.precision == "tf32" and len(operand.axes) > 1:
            return self.tiles("mul", operand, 1 / _AGAINST_TRUNCATION)
        return self.tiles.cast(operand, "float32")

    def rest(self, value: Value) -> Value:
        """What rounding to bfloat16 takes from the value, as a second operand."""
        cast = self.tiles.cast
        return cast(self.tiles("sub", value, cast(cast(value, "bfloat16"), "float32")), "bfloat16")

    def kept(self, value: Value) -> Value:
        """As it is left for another function: a matrix is rounded once and for all."""
        return self.operand(value) if len(value.axes) > 1 else value

    def product(
        self, left: Value, right: Value, axis: Axis, onto: Value | None = None, operands: Operands | None = None
    ) -> Value:
        tiles, operands = self.tiles, operands or self.operands
        if len({*left.axes, *right.axes}) == 3:
            return tiles.dot(
                self.operand(left, operands), self.operand(right, operands), axis, operands.precision, onto
            )
        total = tiles.reduce("sum", tiles("mul", tiles.cast(left, "float32"), tiles.cast(right, "float32")), axis)
        return tiles("add", onto, total) if onto else total

    def times(self, value: Value, *factors: Value | None) -> Value:
        for factor in filter(None, factors):
            value = self.tiles("mul", self.tiles.cast(value, "float32") if value.dtype != "float32" else value, factor)
        return value

    def exceeds(self, bound: float, *values: Value, already: Value | None) -> Value:
        """1 if all their magnitudes together reach the bound or are NaN, else what was found `already`, or 0."""
        tiles = self.tiles
        total = reduce(partial(tiles, "add"), (tiles("abs", value) for value in values))
        for axis in reversed(total.axes):
            total = tiles.reduce("sum", total, axis)
        return tiles("where", tiles("lt", total, bound), already or 0, 1)


def _is_rounded(value: Value) -> bool:
    while value.op == "relabel":
        value = value.args[0]
    if value.op == "cast":
        return "float16" in value.args[0].dtype
    # A tile that another function left was rounded there.
    return value.op == "load" or (value.op == "mul" and value.args[1].detail == _AGAINST_TRUNCATION)


class Chunk(Products):
    """A chunk that is not `careful` may take short cuts, if it notes its doubts."""

    def __init__(
        self, frame: Frame, form: MatrixForm, schedule: Schedule, operands: Operands, start: Value, careful: bool
    ) -> None:
        super().__init__(frame, operands)
        self.form, self.schedule, self.careful = form, schedule, careful
        self.rows, self.columns = Axis(ROW, "r", schedule.rows), Axis(COLUMN, "c", schedule.rows)
        self.keys, self.levels = frame.axis(form.key), schedule.rows.bit_length() - 1
        self.frame = frame.at(form.time, block_of(frame.writer, form.time, self.rows, start))
        self.is_coarse = operands.dtype == "bfloat16"
        # Each is 1 or 0, where it can arise at all.
        self.doubt: Value | None = None  # a short cut failed, so the chunk has to be done carefully
        self.unstable: Value | None = None  # large terms would cancel, so the steps have to be taken one by one

    def stepwise(self, expr: Expr, fill: float = 0.0) -> Value:
        """Steps past the end hold `fill`."""
        return self.frame.padded(expr, self.form.time, fill)

    def factor(self, expr: Expr) -> Value | None:
        return None if expr is ONE else self.frame(expr) if isinstance(expr, Const) else self.stepwise(expr)

    def keyed(self, expr: Expr, fill: float = 0.0) -> Value:
        """A tile over steps and keys, which holds `fill` past the end of either."""
        key, tile = self.form.key, self.frame.padded(expr, self.form.time, fill, also=[self.form.key])
        is_filled = isinstance(expr, Load) and key in expr.free and fill == 0
        return tile if is_filled else self.tiles.masked(self.frame.places[key].valid, tile, fill)

    def as_columns(self, value: Value) -> Value:
        return self.tiles.renamed(value, {self.rows: self.columns})

    def pairs(self, queries: Value, keys: Value, operands: Operands | None = None) -> Value:
        return self.product(queries, self.as_columns(self.operand(keys, operands)), self.keys, operands=operands)

    def earlier(self, inclusive: bool) -> Value:
        """Whether the column's step comes before the row's."""
        return self.tiles("le" if inclusive else "lt", self.tiles.lanes(self.columns), self.tiles.lanes(self.rows))

    def across_halves(self, level: Value | int) -> Value:
        """Whether the row and the column lie in different halves of one block of 2 << level steps."""
        tiles = self.tiles
        apart = tiles("xor", tiles.lanes(self.rows), tiles.lanes(self.columns))
        return tiles("eq", tiles("shift_right", apart, level), 1)

    def last(self, value: Value) -> Value:
        tiles = self.tiles
        is_last = tiles("eq", tiles.lanes(self.rows), self.rows.size - 1)
        return tiles.reduce("sum", tiles("where", is_last, value, 0.0), self.rows)

    def running_sum(self, value: Value, reverse: bool = False) -> Value:
        """On tensor cores, to 16 bits of each term."""
        tiles, halves = self.tiles, Operands("bfloat16")
        high = tiles.cast(value, "bfloat16")
        ones = tiles("where", self.earlier(inclusive=not reverse), float(not reverse), float(reverse))
        total = self.product(ones, self.as_columns(self.rest(value)), self.columns, operands=halves)
        return self.product(ones, self.as_columns(high), self.columns, total, halves)
