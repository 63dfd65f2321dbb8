"""Other ways to lay the chunked lowering's state on the tensor cores. The search chooses among them."""

from torch_kband.formula.nodes import Index
from torch_kband.lower.factorise import Term
from torch_kband.lower.frame import CHANNEL, Frame, Place, fixed_width
from torch_kband.lower.memory import Memory
from torch_kband.lower.pairwise import Sweep
from torch_kband.lower.precision import Operands
from torch_kband.lower.schedule import Schedule
from torch_kband.tile.program import Axis, Value


def state_axes(sweep: Sweep, term: Term) -> int:
    """2 for keys by values, 1 for keys alone, and 0 for a state that no dot product reads."""
    return 0 if sweep.op != "sum" or term.dot is None else 2 if sweep.value else 1


def memory_kind(schedule: Schedule, sweep: Sweep, term: Term) -> type[Memory]:
    match state_axes(sweep, term):
        case 1 if schedule.scan_by_dot:
            return WideMemory
        case 2 if schedule.transposed:
            return TurnedMemory
    return Memory


class WideMemory(Memory):
    """A vector, such as a normaliser's, in equal copies side by side, which is what tensor cores can take."""

    _COPY, _COPIES = Index("copy", 16), Axis(CHANNEL + 1, "copy", 16)

    def layout(self, frame: Frame) -> tuple[Frame, list[Index]]:
        frame, indices = super().layout(frame)
        return frame.at(self._COPY, Place(axis=self._COPIES)), [*indices, self._COPY]

    def _looked_up(self, frame: Frame, queries: Value, state: Value, axis: Axis, operands: Operands) -> Value:
        """Half of the copies carry what rounding takes from the others, as a normaliser's terms may nearly cancel."""
        tiles, half = frame.tiles, self._COPIES.size // 2
        high = tiles("leading_half", state)
        pieces = tiles("where", tiles("lt", tiles.lanes(self._COPIES), half), high, tiles("sub", state, high))
        return tiles(
            "mul", tiles.reduce("sum", frame.contract(queries, pieces, axis, operands), self._COPIES), 1 / half
        )

    def _written(self, frame: Frame, keys: Value, values: Value, axis: Axis, operands: Operands, onto: Value) -> Value:
        return frame.contract(keys, frame.tiles.broadcast(values, (axis, self._COPIES)), axis, operands, onto)


class TurnedMemory(Memory):
    """Value channels are the state's rows. So values that decay stay in registers, and keys have one layout only."""

    def layout(self, frame: Frame) -> tuple[Frame, list[Index]]:
        frame, (feature, *others) = super().layout(frame)
        place = fixed_width(frame.writer, feature, _last(frame.axis(feature)))
        return frame.at(feature, place), [*others, feature]

    def _looked_up(self, frame: Frame, queries: Value, state: Value, axis: Axis, operands: Operands) -> Value:
        return frame.contract(frame.tiles.renamed(queries, {axis: _last(axis)}), state, _last(axis), operands)

    def _written(self, frame: Frame, keys: Value, values: Value, axis: Axis, operands: Operands, onto: Value) -> Value:
        features = keys.axes[-1]
        return frame.contract(frame.tiles.renamed(keys, {features: _last(features)}), values, axis, operands, onto)


def _last(axis: Axis) -> Axis:
    return Axis(CHANNEL + 1, f"{axis.name}_last", axis.size)
