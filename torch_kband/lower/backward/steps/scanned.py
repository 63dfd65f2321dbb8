"""The scanned backward lowering, for steps that treat each entry of the state apart: programs share the time axis.

A state's cotangent follows an affine recurrence even if the state does not, so the way back can always be split.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.backward.steps.route import active_carries
from torch_kband.lower.backward.steps.stepped import SteppedBackward, chunk_length
from torch_kband.lower.backward.steps.transfer import couplings
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.steps.composition import levels
from torch_kband.lower.steps.independence import Walk, power_below
from torch_kband.lower.writer import cdiv

_WIDEST = 256  # entries of the state along mixed indices
_WARPS = 4096  # that keep a GPU busy to the end
_SERIAL_WARPS = 128  # with fewer, a walk along all of time leaves most of a GPU idle
_SHORTEST = 64  # steps of a segment
_MOST_SEGMENTS = 256
_CHEAP_SLOPES = 2


class ScannedBackward(SteppedBackward):
    """Raises `Unsupported` if a step mixes the entries of its state.

    The way out takes all steps in turn. With `hoist` it composes them, so that it splits into `segments` too. With
    `sink` it leaves what the cotangents need to a function of its own.
    """

    name = "scanned"

    def __init__(self, form: Recurrence, wiring: Wiring, arithmetic: Arithmetic) -> None:
        super().__init__(form, wiring, arithmetic)
        if any(walk.widest > _WIDEST for walk in self._walks[False]):
            raise Unsupported("the state is too large to walk along several segments at once")
        usable = {unroll: walks for unroll, walks in self._walks.items() if all(map(self._is_elementwise, walks))}
        if not usable:
            raise Unsupported("a step mixes the entries of its state")
        self._walks = {unroll: usable.get(unroll, next(iter(usable.values()))) for unroll in self._walks}
        self._composes = all(_composes(walk) for walks in usable.values() for walk in walks)

    def _is_elementwise(self, walk: Walk) -> bool:
        try:
            couplings(walk.form, active_carries(walk.form, self.wiring))
        except Unsupported:
            return False
        return True

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        most = min(max(self.time.extent // 8, 2), _MOST_SEGMENTS)
        own = {"segments": tuple(2**n for n in range(1, most.bit_length())), "sink": (False, True)}
        return {**super().choices(), **own, **({"hoist": (False, True)} if self._composes else {})}

    def _guesses(self, walk: Walk, unroll: bool) -> list[Schedule]:
        base = super()._guesses(walk, unroll)[0]
        warps = cdiv(walk.channels, base.values) * base.warps
        wanted = _WARPS if base.columns == base.rows else _WARPS // 2  # each segment then has scratch of its own
        segments = max(power_below(min(wanted // warps, self.time.extent // _SHORTEST, _MOST_SEGMENTS)), 2)
        columns = min(base.columns, chunk_length(self.time.extent // segments, base.rows))
        base = replace(base, segments=segments, columns=columns, stages=3, max_registers=None)
        composed = [replace(base, hoist=True)] if self._composes else []
        serial = [base, replace(base, sink=True)]
        if len(couplings(walk.form, active_carries(walk.form, self.wiring))) > _CHEAP_SLOPES:
            serial.reverse()
        prefers_composed = warps < _SERIAL_WARPS or (composed and len(levels(walk.form)) == 1)
        return [*composed, *serial] if prefers_composed else [*serial, *composed]


def _composes(walk: Walk) -> bool:
    try:
        levels(walk.form)
    except Unsupported:
        return False
    return True
