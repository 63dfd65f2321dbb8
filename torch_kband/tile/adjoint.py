"""Reverse-mode differentiation of a stretch of tile operations.

A cotangent keeps its masks apart until it is summed: what a mask hides may be infinite, and 0 times that is NaN.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch_kband.formula.errors import Unsupported
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Axis, Loop, Value

Masks = tuple[Value, ...]
_FLAT = frozenset({"stop", "load", "floor", "ceil", "trunc", "rint"})
_LN_2 = math.log(2)


@dataclass(frozen=True)
class Edge:
    """The way from a value's cotangent to that of one of its sources."""

    source: Value
    pull: Callable[[Value], Value] = lambda cotangent: cotangent
    masks: Callable[[], Masks] = tuple  # outside these, nothing arrives
    # If so, the result is summed over the axes that the source lacks. If not, `pull` gets a whole tile with its masks
    # applied, and gives one along the source's axes.
    pointwise: bool = True


class Adjoint:
    def __init__(self, tiles: Builder) -> None:
        self.tiles = tiles
        self._defined: dict[Value, Sequence[Edge]] = {}

    def define(self, value: Value, *edges: Edge) -> None:
        """Differentiate the value by these edges, whatever operations made it. The first definition holds."""
        if all(edge.source is not value for edge in edges):
            self._defined.setdefault(value, edges)

    def pull(
        self, seeds: Iterable[tuple[Value, Value, Masks]], leaves: Collection[Value]
    ) -> Iterator[tuple[Value, Value]]:
        """Each leaf that the seeds' cotangents reach, with its own as a whole tile, as soon as that is complete."""
        edges: dict[Value, list[Edge]] = {}

        def is_active(value: Value) -> bool:
            if value not in edges:
                edges[value] = []
                if value not in leaves:
                    edges[value] = [edge for edge in self._edges(value) if is_active(edge.source)]
            return value in leaves or bool(edges[value])

        arrived: dict[Value, list[tuple[Masks, Value]]] = {}
        for value, cotangent, masks in seeds:
            if is_active(value):
                axes = tuple(sorted({*value.axes, *cotangent.axes, *(axis for x in masks for axis in x.axes)}))
                arrived.setdefault(value, []).append(self._summed(masks, cotangent, axes, value.axes))
        awaited = Counter(edge.source for own in edges.values() for edge in own)
        ready = [value for value in arrived if not awaited[value]]
        while ready:
            value = ready.pop()
            masks, cotangent = self._merged(arrived.pop(value))
            if value in leaves:
                yield value, self._whole(masks, cotangent, value.axes)
            for edge in edges[value]:
                if edge.pointwise:
                    part = self._summed((*masks, *edge.masks()), edge.pull(cotangent), value.axes, edge.source.axes)
                else:
                    part = (edge.masks(), edge.pull(self._whole(masks, cotangent, value.axes)))
                arrived.setdefault(edge.source, []).append(part)
                awaited[edge.source] -= 1
            done = dict.fromkeys(edge.source for edge in edges[value] if not awaited[edge.source])
            ready += sorted(done, key=lambda source: source in leaves)

    def _whole(self, masks: Masks, cotangent: Value, axes: tuple[Axis, ...]) -> Value:
        return self.tiles.broadcast(self.tiles.masked(self.tiles.all_of(*masks), cotangent, 0.0), axes)

    def _summed(
        self, masks: Masks, cotangent: Value, axes: tuple[Axis, ...], kept: tuple[Axis, ...]
    ) -> tuple[Masks, Value]:
        gone = [axis for axis in axes if axis not in kept]
        if gone:
            inner = tuple(mask for mask in masks if not set(mask.axes) <= set(kept))
            masks, cotangent = tuple(mask for mask in masks if mask not in inner), self._whole(inner, cotangent, axes)
        for axis in reversed(gone):
            cotangent = self._total(cotangent, axis)
        return tuple(dict.fromkeys(masks)), cotangent

    def _total(self, cotangent: Value, axis: Axis) -> Value:
        return self.tiles.reduce("sum", cotangent, axis)

    def _product(self, cotangent: Value, operand: Value, axis: Axis, dot: Value) -> Value:
        """As the forward product rounds, except that float16 lacks the range for cotangents."""
        dtype, precision = ("float32", "tf32") if operand.dtype == "float16" else (operand.dtype, dot.detail)
        return self.tiles.dot(self.tiles.cast(cotangent, dtype), self.tiles.cast(operand, dtype), axis, precision)

    def _merged(self, parts: list[tuple[Masks, Value]]) -> tuple[Masks, Value]:
        tiles, total = self.tiles, None
        shared = tuple(mask for mask in parts[0][0] if all(mask in masks for masks, _ in parts))
        for masks, part in parts:
            part = tiles.masked(tiles.all_of(*(mask for mask in masks if mask not in shared)), part, 0.0)
            total = tiles("add", total, part) if total else part
        assert total is not None
        return shared, total

    def _edges(self, value: Value) -> Sequence[Edge]:
        if value in self._defined:
            return self._defined[value]
        if "float" not in value.dtype or value.op in _FLAT:
            return ()
        args = [arg.args[0] if arg.op in ("expand", "transpose") else arg for arg in value.args]
        return self._arithmetic(value, args) or self._structural(value, args) or self._refused(value, args)

    def _arithmetic(self, value: Value, args: list[Value]) -> Sequence[Edge] | None:
        tiles = self.tiles

        def share(g: Value, own: Value, other: Value) -> Value:
            return tiles("mul", g, tiles("where", tiles("eq", own, other), 0.5, 1.0))

        match value.op, args:
            case "add", [a, b]:
                return Edge(a), Edge(b)
            case "sub", [a, b]:
                return Edge(a), Edge(b, lambda g: tiles("sub", 0.0, g))
            case "mul", [a, b]:
                return Edge(a, lambda g: tiles("mul", g, b)), Edge(b, lambda g: tiles("mul", g, a))
            case "div" | "div_rn" | "fast_dividef", [a, b]:
                quotient = Edge(a, lambda g: tiles(value.op, g, b))
                return quotient, Edge(b, lambda g: tiles("sub", 0.0, tiles("mul", quotient.pull(g), value)))
            case "exp2", [x]:
                return (Edge(x, lambda g: tiles("mul", _LN_2, tiles("mul", g, value))),)
            case "log2", [x]:
                return (Edge(x, lambda g: tiles("div", g, tiles("mul", _LN_2, x))),)
            case "abs", [x]:
                signed = lambda g: tiles("where", tiles("lt", x, 0.0), tiles("sub", 0.0, g), g)  # noqa: E731
                return (Edge(x, signed, lambda: (tiles("not", tiles("eq", x, 0.0)),)),)
            case "maximum" | "minimum" | "maximum_or_nan" | "minimum_or_nan", [a, b]:
                first = Edge(a, lambda g: share(g, a, b), lambda: (tiles("eq", value, a),))
                return first, Edge(b, lambda g: share(g, b, a), lambda: (tiles("eq", value, b),))
            case "where", [condition, a, b]:
                return Edge(a, masks=lambda: (condition,)), Edge(b, masks=lambda: (tiles("not", condition),))
            case "cast", [x]:
                return (Edge(x, lambda g: tiles.cast(g, "float64" if x.dtype == "float64" else "float32")),)
            case "broadcast" | "full" | "saturated", [x]:
                return (Edge(x),)
        return None

    def _structural(self, value: Value, args: list[Value]) -> Sequence[Edge] | None:
        tiles = self.tiles
        match value.op, value.detail, args:
            case "relabel", _, [x]:
                return (Edge(x, lambda g: tiles.relabel(g, x.axes), pointwise=False),)
            case "permute", order, [x]:
                names = {axis: x.axes[position] for axis, position in zip(value.axes, order)}
                return (Edge(x, lambda g: tiles.renamed(g, names), pointwise=False),)
            case "reduce", ("sum", _), [x]:
                return (Edge(x),)
            case "reduce", ("max", dim), [x]:

                def shared(g: Value) -> Value:
                    ties = tiles.reduce("sum", tiles("where", tiles("eq", x, value), 1.0, 0.0), x.axes[dim])
                    return tiles("div", g, ties)

                return (Edge(x, shared, lambda: (tiles("eq", x, value),)),)
            case "scan", ("sum", dim, reverse), [x]:
                return (Edge(x, lambda g: tiles.scan("sum", g, x.axes[dim], not reverse), pointwise=False),)
            case "dot", _, [left, right, *onto]:
                first, second = value.axes
                to_left = Edge(left, lambda g: self._product(g, right, second, value), pointwise=False)
                to_right = Edge(right, lambda g: self._product(g, left, first, value), pointwise=False)
                return to_right, to_left, *map(Edge, onto)
        return None

    @staticmethod
    def _refused(value: Value, args: list[Value]) -> Sequence[Edge]:
        """Edges that raise if a gradient should take them. An inner loop's result comes from all its carries."""
        loops = (x for x in value.block.statements if isinstance(x, Loop)) if value.op == "carried" else ()
        for loop in (loop for loop in loops if any(carry.final is value for carry in loop.carries)):
            args = [source for carry in loop.carries for source in (carry.initial, carry.following)]

        def refuse(_: Value) -> Value:
            raise Unsupported(f"there is no derivative of {'an inner loop' if value.op == 'carried' else value.op}")

        return [Edge(arg, refuse) for arg in args]
