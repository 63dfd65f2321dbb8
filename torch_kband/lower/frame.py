"""Expressions as tiles. A frame says where each index stands, and the rest follows from the expression."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import TypeVar

import torch

from torch_kband.formula import integers, rewrite
from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import IDENTITY, Affine, Const, Expr, Index, Load, Op, Output, Reduce
from torch_kband.lower import elementary
from torch_kband.lower.precision import Operands
from torch_kband.lower.writer import Writer, tile_size
from torch_kband.region.graph import dtype_name
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

State = dict[str, Value]  # what a loop carries, by name
Same = TypeVar("Same", bound="Frame")

# The order of axes within a tile.
ROW, COLUMN, FEATURE, CHANNEL = 0, 1, 2, 99
MAX_FEATURES = 512
_NEVER_WIDER = ("bit_and", "bit_or", "bit_xor")  # than their operands
_INT32_LIMIT = 2**30  # leaves room for the lanes past the end of an index


@dataclass(frozen=True)
class Place:
    """An index's value in this program: start + offset, plus 0, 1, 2, ... along the axis."""

    start: Value | None = None
    axis: Axis | None = None
    valid: Value | None = None  # false for the lanes outside the index's range
    offset: int = 0


def block_of(writer: Writer, index: Index, axis: Axis, start: Value, whole: bool = False) -> Place:
    """A block that starts at a multiple of its size. Triton drops its mask if the size divides the length."""
    tiles, length = writer.tiles, writer.length(index)
    inside = tiles("lt", named(tiles("add", start, tiles.lanes(axis)), index.name), length)
    valid = tiles("or", inside, named(tiles("eq", tiles("mod", length, axis.size), 0), f"{index.name}_even"))
    return Place(start, axis, None if whole else named(valid, f"{index.name}_valid"))


def fixed_width(writer: Writer, index: Index, axis: Axis, start: Value | None = None, whole: int = 0) -> Place:
    """A block of an index whose extent is part of the kernel, such as a head size. It may be part of a `whole` one."""
    tiles = writer.tiles
    inside = tiles("lt", tiles("add", start or 0, tiles.lanes(axis)), index.extent)
    return Place(start, axis, inside if index.extent % (whole or axis.size) else None)


def dot_sides(body: Expr, first: Index, second: Index) -> tuple[Expr, Expr] | None:
    """The body as a product of a side without `second` and a side without `first`."""
    parts = rewrite.factors(body, lambda part: {first, second} <= part.free)
    if any({first, second} <= part.free for part in parts):
        return None
    left = rewrite.product(part for part in parts if second not in part.free)
    return left, rewrite.product(part for part in parts if second in part.free)


class Frame:
    def __init__(
        self, writer: Writer, places: Mapping[Index, Place], given: Mapping[Expr, Value] | None = None
    ) -> None:
        self.writer, self.tiles, self.arithmetic = writer, writer.tiles, writer.draft.arithmetic
        self.places = dict(places)
        self._given = dict(given or {})
        self._done = dict(self._given)

    def at(self: Same, index: Index, place: Place) -> Same:
        frame = self.knowing({})
        frame.places[index] = place
        return frame

    def knowing(self: Same, values: Mapping[Expr, Value]) -> Same:
        frame = copy(self)
        frame.places, frame._given = dict(self.places), {**self._given, **values}
        frame._done = dict(frame._given)
        return frame

    def with_features(self, extent: int) -> tuple[Index, "Frame"]:
        """A new index that lies whole along a new axis."""
        if extent > MAX_FEATURES:
            raise Unsupported(f"a dot product of {extent} terms is longer than the limit of {MAX_FEATURES}")
        index = rewrite.fresh_index(extent, self.places, "d")
        nesting = sum(FEATURE <= axis.rank < CHANNEL for axis in self.axes(self.places))
        axis = Axis(FEATURE + nesting, "d", tile_size(extent))
        return index, self.at(index, fixed_width(self.writer, index, axis))

    def axis(self, index: Index) -> Axis:
        axis = self.places[index].axis
        assert axis is not None
        return axis

    def axes(self, indices: Iterable[Index]) -> tuple[Axis, ...]:
        return tuple(sorted(axis for index in indices if (axis := self.places[index].axis)))

    def __call__(self, expr: Expr) -> Value:
        if expr not in self._done:
            self._done[expr] = self._emit(expr)
        return self._done[expr]

    def padded(self, expr: Expr, index: Index, fill: float, also: Iterable[Index] = ()) -> Value:
        """A tile along the index, and `also` those, that holds `fill` past the index's end."""
        value = self(expr)
        if not (isinstance(expr, Load) and index in expr.free and fill == 0):
            value = self.tiles.masked(self.places[index].valid, value, fill)
        return self.tiles.broadcast(value, self.axes({*expr.free, index, *also}))

    def contract(self, left: Value, right: Value, axis: Axis, operands: Operands, onto: Value | None = None) -> Value:
        """The sum along the axis of left * right, on tensor cores if both are matrices."""
        tiles = self.tiles
        if len({*left.axes, *right.axes}) == 3:
            left, right = tiles.cast(left, operands.dtype), tiles.cast(right, operands.dtype)
            return tiles.dot(left, right, axis, operands.precision, onto)
        total = tiles.reduce("sum", tiles("mul", left, right), axis)
        return tiles("add", onto, total) if onto else total

    def largest(self, value: Value, axis: Axis) -> Value:
        """The maximum along the axis, or NaN if there is one. Triton's own drops it."""
        tiles = self.tiles
        nan_or_zero = tiles.reduce("sum", tiles("where", tiles("eq", value, value), 0.0, value), axis)
        return tiles("add", tiles.reduce("max", value, axis), nan_or_zero)

    def store(self, output: Output, only_if: Value | None = None) -> None:
        value = self.tiles.cast(self(output.value), stored_type(output.target))
        pointer, mask = self._address(output.target)
        self.tiles.store(pointer, value, self.tiles.all_of(mask, only_if))

    def _emit(self, expr: Expr) -> Value:
        tiles = self.tiles
        match expr:
            case Const(value):
                return tiles.value(value)
            case Index() | Affine():
                return self._integer_sum(*self._positions(expr), _is_wide(expr))
            case Load():
                return self._load(expr)
            case Reduce():
                return self._reduce(expr)
            case Op("nonnegative", (value,)):
                terms, offset = self._positions(value)
                more = self._integer_sum({x: n for x, n in terms.items() if n > 0}, max(offset, 0), _is_wide(value))
                less = self._integer_sum({x: -n for x, n in terms.items() if n < 0}, max(-offset, 0), _is_wide(value))
                return tiles("ge", more, less)
            case Op("and" | "or" as name, (first, *others)):
                result = self(first)
                for other in others:
                    result = tiles(name, result, self(other))
                return result
            case Op("float" | "int" as name, (value,)):
                return tiles.cast(self(value), "float32" if name == "float" else "int64")
            case Op("floordiv" | "mod" as name, (value, Const(divisor))) if bounds(value)[0] < 0:
                # Triton rounds towards zero.
                rest = tiles("mod", tiles("add", tiles("mod", self(value), divisor), divisor), divisor)
                return rest if name == "mod" else tiles("floordiv", tiles("sub", self(value), rest), divisor)
            case Op("stop", (value,)):
                return tiles.stop(self(value))
            case Op("where" | "join", args):
                return tiles("where", *map(self, args))
            case Op(name, args) if expr.kind == "float":
                return elementary.function(tiles, name, [self(arg) for arg in args], self.arithmetic.narrow)
            case Op(name, args):
                stays_narrow = name in _NEVER_WIDER or (name == "shift_right" and bounds(args[1])[1] < 32)
                wide = expr.kind == "int" and _is_wide(expr) and not stays_narrow
                return tiles(
                    name.removeprefix("bit_"), *(tiles.cast(self(arg), "int64") if wide else self(arg) for arg in args)
                )
        raise Unsupported("a running sum runs across the rows of the score matrix, or inside a dot product")

    def start_of(self, position: Expr) -> Value:
        """A position's value in the first lane of every axis."""
        terms, offset = self._linear(position)
        return self._integer_sum({x: n for x, n in terms.items() if not x.axes}, offset, wide=False)

    def _linear(self, expr: Expr) -> tuple[dict[Value, int], int]:
        """An integer expression as a sum of multiples of starts, lanes and other values."""
        parts, offset = integers.linear_parts(expr)
        terms: dict[Value, int] = {}
        for part, factor in parts.items():
            if isinstance(part, Index):
                place = self.places[part]
                offset += factor * place.offset
                values = [place.start, self.tiles.lanes(place.axis) if place.axis else None]
            else:
                values = [self(part)]
            for value in filter(None, values):
                terms[value] = terms.get(value, 0) + factor
        return {value: factor for value, factor in terms.items() if factor}, offset

    def _positions(self, expr: Expr) -> tuple[dict[Value, int], int]:
        """`_linear`, with each block's start added to its lanes. Starts that cancel leave a loop-invariant value."""
        terms, offset = self._linear(expr)
        for place in self.places.values():
            lanes = self.tiles.lanes(place.axis) if place.axis else None
            if place.start and lanes in terms and terms.get(place.start) == terms[lanes]:
                del terms[place.start]
                terms[self.tiles("add", place.start, lanes)] = terms.pop(lanes)
        return terms, offset

    def _integer_sum(self, terms: Mapping[Value, int], offset: int, wide: bool) -> Value:
        tiles, total = self.tiles, self.tiles.value(0)
        for value, factor in sorted(terms.items(), key=lambda term: (term[1] < 0, len(term[0].axes))):
            multiple = tiles("mul", tiles.cast(value, "int64") if wide else value, abs(factor))
            total = tiles("add" if factor > 0 else "sub", total, multiple)
        return tiles("add" if offset >= 0 else "sub", total, abs(offset))

    def _address(self, access: Load) -> tuple[Value, Value | None]:
        """Pointers and their mask. Scalar offsets have 64 bits; those within a tile only if they need them."""
        tiles, tensor = self.tiles, access.tensor
        self.writer.draft.learn_sizes(access)
        scalars, vectors, reach = [], [], 0
        for dim, index in enumerate(access.indices):
            terms, offset = self._linear(index)
            stride = self.writer.stride(tensor, dim)
            across = {value: factor for value, factor in terms.items() if value.axes}
            start = self._integer_sum({x: n for x, n in terms.items() if not x.axes}, offset, wide=False)
            if offset or len(across) < len(terms):
                scalars.append(tiles("mul", tiles.cast(start, "int64"), stride))
            if across:
                vectors.append((across, stride))
                spans = (x.elements if x.op == "arange" else tensor.spec.shape[dim] for x in across)
                reach += tensor.spec.strides[dim] * sum(span * abs(n) for span, n in zip(spans, across.values()))
        pointer, within_tile = self.writer.pointer(tensor), tiles.value(0)
        for scalar in sorted(scalars, key=lambda scalar: scalar.block.depth):
            pointer = tiles("add", pointer, scalar)
            pointer.label = f"{tensor.name}_start"
        for across, stride in vectors:
            step = tiles("mul", self._integer_sum(across, 0, reach >= _INT32_LIMIT), stride)
            within_tile = tiles("add", within_tile, step)
        within_tile.label = f"{tensor.name}_offsets"
        in_range = (c for index, size in zip(access.indices, tensor.spec.shape) for c in integers.within(index, size))
        valid = (place.valid for index, place in self.places.items() if index in access.free)
        return tiles("add", pointer, within_tile), tiles.all_of(*valid, *map(self, in_range))

    def _load(self, load: Load) -> Value:
        return self.widened(self.fetch(load), load)

    def fetch(self, load: Load) -> Value:
        """As stored. Nothing waits for it until it is used."""
        pointer, mask = self._address(load)
        value = self.tiles.load(pointer, stored_type(load), mask)
        indices = (index.name for position in load.indices for index in sorted(position.free, key=lambda x: x.name))
        named(
            value, "_".join([load.tensor.name, *(name for name in indices if not name[1:].isdigit() or name[0] != "b")])
        )
        if value.hint == load.tensor.name:
            value.hint += "_value"
        return value

    def widened(self, value: Value, load: Load) -> Value:
        """A stored tile, in the type that it is computed with."""
        if load.kind == "bool" or value.dtype == "int64":
            return value
        return self.tiles.cast(value, "float32" if load.kind == "float" else "int32")

    def _reduce(self, fold: Reduce) -> Value:
        """On tensor cores if it is a matrix product, else along a new axis, else one term at a time."""
        tiled = [index for index, place in self.places.items() if place.axis and index in fold.free]
        if len(tiled) < 2:
            index, frame = self.with_features(fold.index.extent)
            body = frame.padded(rewrite.opened(fold, index)[1], index, IDENTITY[fold.op])
            axis = frame.axis(index)
            return self.tiles.reduce("sum", body, axis) if fold.op == "sum" else self.largest(body, axis)
        if fold.op == "sum" and dot_sides(rewrite.opened(fold)[1], *tiled):
            index, frame = self.with_features(fold.index.extent)
            sides = dot_sides(rewrite.opened(fold, index)[1], *tiled) or ()
            left, right = (frame.padded(side, index, 0.0) for side in sides)
            return named(self.contract(left, right, frame.axis(index), self.arithmetic.operands(*sides)), "dots")
        index, term = rewrite.opened(fold, rewrite.fresh_index(fold.index.extent, self.places))

        def step(counter: Value, state: dict[str, Value]) -> dict[str, Value]:
            value = self.at(index, Place(counter))(term)
            return {"partial": self.tiles("add" if fold.op == "sum" else "maximum_or_nan", state["partial"], value)}

        start = {"partial": self.tiles.broadcast(IDENTITY[fold.op], self.axes(tiled))}
        return self.tiles.loop("term", (0, index.extent, 1), start, step, index.extent)["partial"]


def _is_wide(expr: Expr) -> bool:
    return max(map(abs, bounds(expr))) >= _INT32_LIMIT


def stored_type(access: Load) -> str:
    dtype = access.tensor.spec.dtype
    return "int1" if dtype == torch.bool else dtype_name(dtype)
