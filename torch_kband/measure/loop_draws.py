"""Inputs on which to check a loop. Many recurrences diverge on normal values, so each draw has calmer versions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import exp, prod

import torch

from torch_kband.measure.catalogue import Draw
from torch_kband.measure.draws import HARD, Drawer, fitted, is_unbounded, is_varied
from torch_kband.measure.loop_roles import find_loop_roles
from torch_kband.measure.own_draws import OwnDrawer
from torch_kband.measure.roles import GATES, MASKS, Kind, Role
from torch_kband.region.graph import Region
from torch_kband.region.time_axes import growth

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Temper:
    """How ordinary values are changed to keep a recurrence stable."""

    name: str = ""
    feedback: float = 1.0  # scales keys and strengths
    size: float = 1.0  # scales data and plain gates
    positive: bool = False


@dataclass(frozen=True)
class Edge:
    """How far the extreme values of a draw go."""

    name: str
    logit: float  # scales logits and the initial state
    memory: int  # the most steps over which weak decay remembers
    log_resets: tuple[float, float]
    plain_resets: tuple[float, float]


TEMPERS = (
    Temper(),
    Temper("less feedback", 1 / 2),
    Temper("positive values", 1 / 4, positive=True),
    Temper("small values", 1 / 16, 1 / 16),
    Temper("small positive values", 1 / 16, 1 / 16, positive=True),
)
EDGES = (
    Edge("", 1.0, 2**31, (1e30, torch.inf), (0.0, -0.7)),
    Edge("milder", 1 / 2, 256, (1e30, 1e30), (0.0, 0.0)),
    Edge("much milder", 1 / 4, 64, (100.0, 100.0), (0.0, 0.0)),
    Edge("mildest", 1 / 8, 16, (30.0, 30.0), (0.0, 0.0)),
)

_LOGITS = {Draw.WEAK: 9.0, Draw.STATE: 9.0, Draw.STRONG: -9.0, Draw.EXTREME: -20.0, Draw.FLIPPED: 20.0}
_STRONG_RATES, _EXTREME_RATE = (1.4, 2.0), 20.0
_RESET_LOGIT = 30.0
_GROWTH = 0.2  # the logarithm of a gate at which a chunked kernel takes its steps one by one
_STEPS_A_RESET = 128  # so that some chunks have one, and others none
_STATE_SIZE = 8.0
_SHORTEST_KEY = 0.6  # keys of length 1 would hide a normalisation that a kernel leaves out


def drawer_for(region: Region, real: Sequence[torch.Tensor] | None, device: torch.device) -> Drawer:
    return (LoopDrawer if region.loops else OwnDrawer if region.own_kernel else Drawer)(region, real, device)


class LoopDrawer(Drawer):
    temper, edge = TEMPERS[0], EDGES[0]

    @cached_property
    def _time_dims(self) -> list[int | None]:
        dims = dict(growth(self.region).keys())
        return [dims.get(number) for number in range(len(self.region.inputs))]

    @cached_property
    def _length(self) -> int:
        return max(loop.length for loop in self.region.loops)

    def _find_roles(self) -> list[Role]:
        return find_loop_roles(self.region, self.real, self._time_dims)

    def variations(self) -> list[Draw]:
        kinds = {role.kind for role in self.roles}
        gated = not kinds.isdisjoint(GATES)
        applies = {
            **dict.fromkeys((Draw.WEAK, Draw.STRONG, Draw.EXTREME), gated),
            Draw.FLIPPED: Kind.GATE_LOGIT in kinds,
            Draw.RESETS: gated or Kind.MASK in kinds,
            Draw.GROWING: Kind.KEY in kinds and not kinds.isdisjoint((Kind.GATE, Kind.LOG_GATE)),
            Draw.STATE: Kind.STATE in kinds,
            Draw.MASKS: not kinds.isdisjoint(MASKS),
        }
        return [draw for draw in applies if applies[draw]]

    def _values(self, draw: Draw, number: int, real: torch.Tensor | None, safe: range | None) -> torch.Tensor:
        spec, role, time = self.region.inputs[number], self.roles[number], self._time_dims[number]
        shape = tuple(1 if stride == 0 else size for size, stride in zip(spec.shape, spec.strides))
        time = time if time is not None and shape[time] > 1 else None
        if role.kind is Kind.MASK and draw is Draw.RESETS and time is not None:
            return self._rare(shape, time) ^ self._halves(shape, time)
        if role.kind in (*MASKS, Kind.INDEX) or (draw in HARD and is_unbounded(role)):
            return super()._values(draw, number, real, safe)
        real = None if real is None or draw is Draw.SYNTHETIC else fitted(real.float(), shape)
        values = self._ordinary(shape, role, time, real)
        if role.kind in GATES:
            return self._gate_values(draw, values, role, time) * (self.temper.size if role.kind is Kind.GATE else 1)
        if role.kind is Kind.STATE and draw is Draw.STATE:
            values = values * (_STATE_SIZE * self.edge.logit / values.double().square().mean().sqrt()).float()
        values = values * (self.temper.feedback if role.kind in (Kind.KEY, Kind.STRENGTH) else self.temper.size)
        return values.abs() if self.temper.positive else values

    def _ordinary(self, shape: Shape, role: Role, time: int | None, real: torch.Tensor | None) -> torch.Tensor:
        if real is not None and time is not None and is_varied(real):
            # Whole steps, and the same ones of every input: keys stay unit, and factors that belong together do so.
            generator = torch.Generator().manual_seed(shape[time])
            return real.index_select(
                time, torch.randint(shape[time], (shape[time],), generator=generator).to(real.device)
            )
        if real is not None and time is None and self._stays(real):
            return real
        if role.kind in GATES:
            return self._gate(Draw.FRESH, shape, role)
        if role.kind is Kind.STRENGTH or prod(shape) == 1:
            return 0.1 + 0.9 * self._uniform(shape)
        values = self._normal(shape)
        if role.kind is not Kind.KEY:
            return values
        dim = max((dim for dim, size in enumerate(shape) if dim != time and size > 1), default=0)
        norms = values.norm(dim=dim, keepdim=True)
        return values / norms * (_SHORTEST_KEY + (1 - _SHORTEST_KEY) * self._uniform(norms.shape))

    def _stays(self, real: torch.Tensor) -> bool:
        """Shuffling a matrix, or drawing a step size anew, would lose what keeps the recurrence stable."""
        return is_varied(real) or (self.temper != TEMPERS[0] and bool(real.any() and real.isfinite().all()))

    def _gate_values(self, draw: Draw, ordinary: torch.Tensor, role: Role, time: int | None) -> torch.Tensor:
        shape, edge = tuple(ordinary.shape), self.edge
        if draw is Draw.GROWING and role.kind is not Kind.GATE_LOGIT:
            growing = exp(_GROWTH) if role.kind is Kind.GATE else -role.sign * _GROWTH
            return ordinary.masked_fill(self._rare(shape, time), growing)
        if draw not in (*_LOGITS, Draw.RESETS):
            return ordinary
        if role.kind is Kind.GATE_LOGIT:
            values = _LOGITS.get(draw, 0.0) * edge.logit + self._normal(shape)
            resets = (-edge.log_resets[1], _RESET_LOGIT * edge.logit)
        else:
            if draw in (Draw.EXTREME, Draw.FLIPPED):
                rate = _EXTREME_RATE - self._uniform(shape)
            elif draw is Draw.STRONG:
                rate = _STRONG_RATES[0] + (_STRONG_RATES[1] - _STRONG_RATES[0]) * self._uniform(shape)
            else:  # under weak decay the first token still counts at the last, or at the next reset
                memory = min(self._length, edge.memory, _STEPS_A_RESET if draw is Draw.RESETS else self._length)
                rate = 2 / memory * self._uniform(shape)
            values = (-rate).exp() if role.kind is Kind.GATE else role.sign * rate
            logs = (role.sign * edge.log_resets[0], role.sign * edge.log_resets[1])
            resets = edge.plain_resets if role.kind is Kind.GATE else logs
        if draw is Draw.RESETS:
            places = self._rare(shape, time)
            by_turns = places.flatten().cumsum(0).view(shape) if time is None else places.cumsum(time)
            return values.where(~places, torch.where(by_turns % 2 == 0, *resets))
        if draw in (Draw.EXTREME, Draw.FLIPPED):
            # The other channels still remember, so the state shows in the path that a kernel takes for these.
            lanes = tuple(1 if dim == time else size for dim, size in enumerate(shape))
            chosen = self._uniform(lanes)
            return values.where(chosen <= chosen.median(), ordinary)
        return values

    def _rare(self, shape: Shape, time: int | None) -> torch.Tensor:
        """Some whole steps, of which two are the same everywhere, and some single channels."""
        if time is None:
            chosen = self._uniform(shape)
            return (chosen < 1 / 4) | (chosen == chosen.min())
        share = max(1 / _STEPS_A_RESET, min(2 / shape[time], 1 / 8)) / 2
        steps = self._uniform(shape[: time + 1] + (1,) * (len(shape) - time - 1)) < share
        for step in (shape[time] // 2 + 1, 2 * shape[time] // 3 + 1):
            steps.select(time, min(step, shape[time] - 1)).fill_(True)
        return steps | (self._uniform(shape) < share / prod(shape[time + 1 :]))

    def _halves(self, shape: Shape, time: int) -> torch.Tensor:
        """Which value of a mask resets is not known, so each is the rare one for half of the steps."""
        later = torch.arange(shape[time], device=self.device) >= shape[time] // 2
        lanes = self._uniform(shape[:time] + (1,) * (len(shape) - time)) < 1 / 2
        return later.reshape(-1, *(1,) * (len(shape) - time - 1)) ^ lanes
