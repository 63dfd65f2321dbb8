"""Differentiating whatever a frame emits: its stores become seeds, and its loads get the cotangents."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import partial

from torch_kband.formula import build, derivatives
from torch_kband.formula.nodes import Expr, Load, Op, Output
from torch_kband.lower.backward.collector import COTANGENT, Apart, Collector
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import Frame, Same
from torch_kband.tile.adjoint import Adjoint, Edge, Masks
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Value


class Tape:
    """One stretch of a function, such as the work on a chunk."""

    def __init__(self, tiles: Builder, wiring: Wiring, collector: Collector, kind: type[Adjoint] = Adjoint) -> None:
        self.wiring, self.collector, self.adjoint = wiring, collector, kind(tiles)
        self.seeds: list[tuple[Value, Value, Masks]] = []
        self.loads: dict[Value, tuple[Frame, Load]] = {}  # of the tensors that the collector wants

    def seed(self, value: Value, cotangent: Value, *masks: Value | None) -> None:
        self.seeds.append((value, cotangent, tuple(filter(None, masks))))

    def pull(self, leaves: Collection[Value]) -> dict[Value, Value]:
        """The cotangents of these values alone. One that no seed reaches is missing."""
        return dict(self.adjoint.pull(self.seeds, dict.fromkeys(leaves)))

    def cotangents(self, leaves: Iterable[Value] = ()) -> Iterator[tuple[Value, Value]]:
        """Of the loads and these values, each as soon as it is complete."""
        return self.adjoint.pull(self.seeds, dict.fromkeys([*self.loads, *leaves]))

    def flush(self, apart: Apart, tag: Hashable = None, leaves: Collection[Value] = ()) -> dict[Value, Value]:
        """Hands the loads' cotangents to the collector, and returns those of the leaves."""
        found, seen = {}, Counter[Load]()
        for value, cotangent in self.cotangents(leaves):
            if value in leaves:
                found[value] = cotangent
            else:
                frame, load = self.loads[value]
                seen[load] += 1
                self.collector.store(frame, load, cotangent, apart, (tag, seen[load]))
        return found


class Taping(Frame):
    """Without a tape it is a plain frame. A subclass of `Frame` gets it as its first base."""

    tape: Tape | None = None

    def taped(self: Same, tape: Tape | None) -> Same:
        frame = self.knowing({})
        assert isinstance(frame, Taping)
        frame.tape = tape
        return frame

    def store(self, output: Output, only_if: Value | None = None) -> None:
        """A forward output is not stored. On a tape, its cotangent is a seed."""
        tape = self.tape
        if tape is None or output.target.tensor.is_buffer or output.value is COTANGENT:
            super().store(output, only_if)
        elif cotangent := tape.wiring.cotangent(output.target):
            tape.seed(self(output.value), self(cotangent), self._address(cotangent)[1], only_if)

    def _load(self, load: Load) -> Value:
        value = super()._load(load)
        if self.tape and self.tape.collector.wants(load.tensor):
            self.tape.loads.setdefault(value.args[0] if value.op == "cast" else value, (self, load))
        return value

    def _emit(self, expr: Expr) -> Value:
        value = super()._emit(expr)
        if self.tape and isinstance(expr, Op) and expr.kind == "float":
            parts = derivatives.partials(expr, COTANGENT)
            edges = (
                Edge(self(arg), partial(self._partial, expr, part), partial(self._masks, expr, live))
                for arg, live, part in parts
            )
            self.tape.adjoint.define(value, *edges)
        return value

    def _partial(self, node: Op, part: Expr, cotangent: Value) -> Value:
        known = {expr: self(expr) for expr in (node, *node.args)}
        return self.taped(None).knowing({**known, COTANGENT: cotangent})(part)

    def _masks(self, node: Op, live: Expr) -> Masks:
        """Lanes past the end of an index may hold anything too."""
        valid = (place.valid for index, place in self.places.items() if index in node.free)
        return tuple(filter(None, (*valid, None if live is build.TRUE else self(live))))
