"""The cases of a backward kernel: the draws of the forward region, each with cotangents."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from torch_kband.measure.cases import Case, Cases, tie_orders, unusable_if_eager_raises
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.cotangents import cotangent_draws, cotangents
from torch_kband.measure.draws import HARD, Drawer
from torch_kband.measure.gradient_plans import BySlices, Whole, plan_for
from torch_kband.measure.gradient_reference import GradientReference
from torch_kband.measure.loop_cases import LoopCases
from torch_kband.measure.protocol import GateError, Task
from torch_kband.measure.roles import GATES
from torch_kband.region.graph import Region

_FORGETTING = (Draw.STRONG, Draw.EXTREME, Draw.FLIPPED, Draw.RESETS)
_USUAL_SHARE = 1 / 4  # of a gradient's size on fresh inputs is its least scale, where a draw makes it vanish
_VANISHED = 2.0**-16
# A loop of more steps gets only these draws, if a shorter one of several chunks can take them all.
_SEVERAL_CHUNKS, _LONG, _VERY_LONG = 256, 2048, 8192
_WHEN_LONG = (Draw.REAL, Draw.WEAK, Draw.EXTREME, Draw.RESETS)
_WHEN_VERY_LONG = (Draw.WEAK, Draw.RESETS)


class GradientCases(Cases):
    def __init__(self, task: Task, memory_limit: int | None) -> None:
        self._regions = {region.forward: region for region in (*task.other_lengths, task.region)}
        self._plans: dict[Region, Whole] = {}
        self._rooms: dict[Region, float] = {}  # the bytes that each plan was made for
        self._fresh: dict[Region, dict[int, torch.Tensor]] = {}  # the sizes of the gates' gradients
        self._sizes: dict[int, float] = {}  # the RMS of each gradient, on the first draw
        self._unjudged: dict[int, str] | None = None  # the gradients that no draw has told of yet, and why
        self._lazy: dict[tuple[Drawer, Draw], bool] = {}
        forward, others = task.region.forward, tuple(region.forward for region in task.other_lengths)
        real = None if task.real_inputs is None else task.real_inputs[: len(forward.inputs)]
        super().__init__(replace(task, region=forward, real_inputs=real, other_lengths=others), memory_limit)
        if self._full in self._too_large:
            raise GateError("the true gradients do not fit in memory, whole or in parts")

    def every(self) -> Iterator[Case]:
        names = set()
        for case in super().every():
            names.add(case.name)
            yield case
        drawer = self._for_every_draw()
        draws = cotangent_draws(self._checked(drawer.region))
        if drawer is not self._full:
            draws += [Draw.SYNTHETIC] * (drawer.real is not None) + drawer.variations()
        draws = [draw for draw in draws if self._with_shapes(draw.value, drawer) not in names]
        yield from self._new(drawer, draws, [])
        for number, reason in (self._unjudged or {}).items():
            raise GateError(f"no draw of inputs can verify the gradient out{number}: {reason}")

    def _for_every_draw(self) -> Drawer:
        full, fitting = self._full, [drawer for drawer in self._others if drawer not in self._too_large]
        lengths = {drawer: _length(drawer.region, full.region) for drawer in fitting}
        shorter = [drawer for drawer in fitting if _SEVERAL_CHUNKS <= lengths[drawer] <= _LONG]
        is_costly = _steps(full) > _LONG or isinstance(self._plans[full.region], BySlices)
        return max(shorter, key=lengths.__getitem__) if shorter and is_costly else full

    def _new(self, drawer: Drawer, draws: list[Draw], seen: list[Case]) -> Iterator[Case]:
        if _steps(drawer) > _LONG and drawer is not self._for_every_draw():
            draws = [draw for draw in draws if draw in (_WHEN_VERY_LONG if _steps(drawer) > _VERY_LONG else _WHEN_LONG)]
        # Not the first cases at a length, which were built before: those must tell which draws can verify a kernel.
        self._lazy = {(drawer, draw): not self._unjudged for draw in draws} | self._lazy
        return super()._new(drawer, draws, seen)

    def _calibrated(self, drawer: Drawer, draw: Draw) -> Case | None:
        self._lazy[drawer, draw] = False
        self._built.pop((drawer, draw), None)
        return self._case(drawer, draw, keep=False)

    def _checked(self, region: Region) -> Region:
        return self._regions[region]

    def _fits(self, region: Region) -> bool:
        return self._replan(region, self._bytes_for_truth(region))

    def _replan(self, region: Region, room: float) -> bool:
        gradient = self._checked(region).gradient
        assert gradient
        if plan := plan_for(gradient, room, self._device):
            self._plans[region], self._rooms[region] = plan, room
        return plan is not None

    def _judged(self, drawer: Drawer, draw: Draw, inputs: list[torch.Tensor], name: str) -> Case:
        forward, name = drawer.region, self._with_shapes(name, drawer)
        if draw in cotangent_draws(self._checked(forward)):  # so that the last token's cotangent reaches the first
            inputs = drawer.draw(Draw.WEAK if Draw.WEAK in drawer.variations() else Draw.FRESH)
        while True:
            with suppress(torch.OutOfMemoryError):
                return self._planned(drawer, draw, inputs, name)
            # Other processes have taken memory since the plan was made.
            if not self._replan(forward, min(self._rooms[forward] / 2, self._bytes_for_truth(forward))):
                raise GateError(f"the true gradients for {name} do not fit in memory")

    def _planned(self, drawer: Drawer, draw: Draw, inputs: list[torch.Tensor], name: str) -> Case:
        region, plan = self._checked(drawer.region), self._plans[drawer.region]
        seeds = cotangents(region, draw, self._device)
        plan.restrict(seeds)
        inputs, usual = [*inputs, *seeds], partial(self._usual, drawer.region, draw)
        first, *others = (
            partial(GradientReference, plan, inputs, drawer.roles, usual, draw, ties)
            for ties in tie_orders(drawer.region)
        )
        lazy = self._lazy.setdefault((drawer, draw), False)
        with unusable_if_eager_raises():
            reference = first(lazy)
        self._note(drawer, draw, plan, reference)
        as_right = tuple(partial(lambda make: make().expected, make) for make in others)
        instead = partial(self._calibrated, drawer, draw) if lazy else None
        return Case(name, region, inputs, reference.expected, as_right, instead)

    def _note(self, drawer: Drawer, draw: Draw, plan: Whole, reference: GradientReference) -> None:
        truths = {number: reference.truths[number] for number in reference.expected}
        if draw is Draw.FRESH:
            gates = [number for number in truths if drawer.roles[plan.gradient.wanted[number]].kind in GATES]
            self._fresh[drawer.region] = {n: truths[n].float().nan_to_num(0, 0, 0).abs() for n in gates}
        if drawer is self._full and draw not in (Draw.REAL, *HARD):
            self._sizes = {n: _rms(x) for n, x in truths.items() if n not in self._sizes} | self._sizes
            before = reference.dropped if self._unjudged is None else self._unjudged
            self._unjudged = {number: reason for number, reason in before.items() if number in reference.dropped}

    def _usual(self, forward: Region, draw: Draw, number: int, truth: torch.Tensor) -> torch.Tensor | None:
        """A chunked kernel finds a gate's gradient as a difference, whose terms remain when the state is forgotten."""
        if draw in _FORGETTING and number in self._fresh.get(forward, {}):
            return _USUAL_SHARE * self._fresh[forward][number]
        size = self._sizes.get(number, 0.0)
        has_vanished = draw not in HARD and _rms(truth) < _VANISHED * size
        return truth.new_full((), _USUAL_SHARE * size, dtype=torch.float32) if has_vanished else None


class LoopGradientCases(GradientCases, LoopCases):
    pass


def _steps(drawer: Drawer) -> int:
    return max((loop.length for loop in drawer.region.loops), default=0)


def _length(region: Region, full: Region) -> int:
    """The least of its sizes that differ."""
    shapes = zip((spec.shape for spec in region.inputs), (spec.shape for spec in full.inputs))
    return min((size for pair in shapes for size, usual in zip(*pair) if size != usual), default=0)


def _rms(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())
