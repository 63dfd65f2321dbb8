"""Checking that a twin has the gradients of the function it stands for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from torch_kband.backend.ops.reads import Unfollowable
from torch_kband.backend.ops.rehearsal import differs
from torch_kband.backend.ops.rounding import Flat, beyond_rounding
from torch_kband.kernel.runner import copy_into
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.cotangents import cotangents
from torch_kband.measure.defined import Ties
from torch_kband.measure.draws import HARD, Drawer
from torch_kband.measure.footprint import available_bytes
from torch_kband.measure.gradient_plans import plan_for
from torch_kband.measure.gradient_reference import GradientReference
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.region.activity import gradient_of
from torch_kband.region.graph import Gradient, TensorSpec
from torch_kband.region.resize import resized
from torch_kband.region.rolling import rolled
from torch_kband.region.trace import Untraceable

_ROOM = 0.5  # of the free memory, for the true gradients
_SHORT = 128  # steps. A length keeps its remainder, for an original that needs whole chunks


@dataclass(frozen=True)
class TwinGradients:
    twin: Flat
    original: Flat
    specs: Sequence[TensorSpec]
    devices: Sequence[torch.device]
    active: Sequence[int]  # the inputs that need gradients

    @cached_property
    def _gradient(self) -> Gradient | None:
        try:
            return gradient_of(rolled(self.twin, self.specs, self.devices, gradients=True), self.active)
        except Untraceable as error:
            raise differs(f"its gradients cannot be followed, because {error}") from None

    @cached_property
    def _shortened(self) -> "TwinGradients | None":
        if not (self._gradient and (forward := self._gradient.forward).loops):
            return None
        if (length := forward.loops[0].length) < 3 * _SHORT:
            return None
        short = resized(forward, {length: _SHORT + length % _SHORT}, self.devices[0])
        return replace(self, specs=short.inputs) if short else None

    def tells(self, drawer: Drawer, draw: Draw, inputs: list[torch.Tensor]) -> bool:
        """Whether these inputs could have shown a difference. Raises `Kept` if they do.

        Autograd takes seconds on a long loop. So the draw that remembers longest is taken whole, and of the others
        the first steps, if the two agree there.
        """
        longest = Draw.WEAK if Draw.WEAK in drawer.variations() else Draw.FRESH
        if draw is not longest and (short := self._shortened):
            with suppress(Unfollowable, Exception):  # the original may work at one length only
                if short._tells(drawer, draw, list(map(_first_steps, inputs, short.specs))):
                    return True
        return self._tells(drawer, draw, inputs)

    def _tells(self, drawer: Drawer, draw: Draw, inputs: list[torch.Tensor]) -> bool:
        # Autograd is not to save anything through the hooks of a checkpoint around the compiled function.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            if (gradient := self._gradient) is None:
                self._of(self.original, inputs, {})
                return True
            if not (plan := plan_for(gradient, _ROOM * available_bytes(drawer.device), drawer.device)):
                raise differs("its true gradients do not fit in memory")
            seeds = cotangents(gradient.region, draw, drawer.device)
            plan.restrict(seeds)
            given = dict(zip(gradient.given, seeds))
            first = self._of(self.original, inputs, given)
            try:
                reference = GradientReference(
                    plan, [*inputs, *seeds], drawer.roles, lambda *_: None, draw, Ties.AS_TORCH
                )
            except Unusable:
                return False

            def compare(function: Flat) -> None:
                found = first if function is self.original else self._of(function, inputs, given)
                for number in sorted(set(self.active).difference(gradient.wanted)):
                    if found[number].any():
                        raise differs(f"input {number} gets a gradient from the original alone")
                for position, number in enumerate(gradient.wanted):
                    subject = f"the gradient of input {number}"
                    _judge(reference, position, found[number].to(drawer.device), draw, subject)

            beyond_rounding(compare, self.original, gradient.forward.output_specs)
        return not reference.dropped

    def _of(
        self, original: Flat, inputs: list[torch.Tensor], seeds: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        leaves = [x.to(self.devices[n]).detach().requires_grad_(n in self.active) for n, x in enumerate(inputs)]
        with torch.enable_grad():
            outputs = original(*leaves)
        if odd := [number for number, x in enumerate(outputs) if x.requires_grad != (number in seeds)]:
            raise differs(f"result {odd[0]} has gradients in only one of the two")
        if not seeds:
            return {}
        ends, wanted = [outputs[number] for number in seeds], [leaves[number] for number in self.active]
        try:
            moved = [seed.to(end.device) for seed, end in zip(seeds.values(), ends)]
            return dict(zip(self.active, torch.autograd.grad(ends, wanted, moved, materialize_grads=True)))
        except RuntimeError as error:
            raise differs(f"the original's backward pass raises {type(error).__name__}: {error}") from None


def _first_steps(whole: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    part = spec.empty(whole.device)
    copy_into(part, whole[tuple(map(slice, spec.shape))])
    return part


def _judge(reference: GradientReference, position: int, found: torch.Tensor, draw: Draw, subject: str) -> None:
    is_finite = found.isfinite()
    if draw in HARD and not is_finite.all():
        return  # a closed form may overflow where the loop does not
    if draw not in HARD and (is_finite & ~reference.truths[position].isfinite()).any():
        raise differs(f"on {draw.value}, {subject} is finite in the original alone")
    if expected := reference.expected.get(position):
        try:
            expected.check(found)
        except Fault as fault:
            raise differs(f"on {draw.value}, {subject} of the original {fault}") from None
