"""A marked call with free sizes stays one operator. It runs each loop's kernel, and the calls around these eagerly."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from torch_kband.backend.autograd import Operator, training_operator
from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.forms import Form, values_of
from torch_kband.backend.dynamic.halves import Outline, SizedHalves
from torch_kband.backend.dynamic.recordings import Recordings, Verdict
from torch_kband.backend.dynamic.template import Template
from torch_kband.backend.loops.carve import Core
from torch_kband.backend.loops.parts import Dataflow
from torch_kband.backend.loops.repeats import MIN_STEPS
from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.splice import define_operator
from torch_kband.lift.call import REMAPS
from torch_kband.region.family import FreeSize, Sizes
from torch_kband.region.graph import Gradient, Region
from torch_kband.region.run import Function, differentiable
from torch_kband.region.trace import Untraceable

_TYPICAL_LENGTH, _TYPICAL_BATCH = 1091, 5  # at which cores are chosen, so that the first call's sizes do not matter
_KEPT_SIZES = 1024
_LINEAR = REMAPS | {"_to_copy", "clone"}  # their gradients do not depend on their operands' values


@dataclass(frozen=True)
class _Stage:
    core: Core
    forward: Operator
    for_gradients: Operator  # with its gradients, and not its values


class Staged:
    def __init__(self, recordings: Recordings, device: torch.device) -> None:
        self.is_regular = recordings.verdict(recordings.traced) is Verdict.REGULAR  # in the call being compiled
        is_short = any(size < low for size, low in zip(recordings.traced, recordings.low))
        if recordings.template is None or not (self.is_regular or is_short):
            problem = "its steps are not the same at all lengths, as with a special step or a scale of 1/T"
            raise Kept(Cause.DYNAMIC_SHAPES, f"{problem}; compile with dynamic=False for one kernel a shape")
        self._recordings, self._device = recordings, device
        self._template: Template[Region] = recordings.template
        self._stages: list[_Stage] = []
        self._parts = lru_cache(_KEPT_SIZES)(self._parts_at)
        self.typical = self.flow_at(tuple(_TYPICAL_LENGTH if x else _TYPICAL_BATCH for x in recordings.are_lengths))
        self.traced = recordings.traced if self.is_regular else recordings.high

    def flow_at(self, sizes: Sequence[symbols.Expr]) -> Dataflow:
        return Dataflow(self._template.at(sizes))

    def outline(self, core: Core) -> Outline:
        """Its free sizes are dimensions of its own inputs, such as T - 1 or batch * heads."""
        variables = self._recordings.variables
        general = self.flow_at(variables).between(core.inputs, core.outputs)
        inputs = [Form.of(spec, spec.aligned) for spec in general.inputs]
        dims = [(n, dim, size) for n, form in enumerate(inputs) for dim, size in enumerate(form.shape)]
        free, inverses = list[FreeSize](), {}
        for variable, traced, is_length in zip(variables, self.traced, self._recordings.are_lengths):
            own = [(n, dim, size) for n, dim, size in dims if size.free_symbols == {variable}]
            if not own and str(variable) in repr(general):
                raise Kept(Cause.DYNAMIC_SHAPES, "one of its sizes cannot be read off the loop's inputs")
            inverses[variable] = symbols.expr_of(traced)
            for number, dim, size in sorted(own, key=lambda found: found[2].coeff(variable))[:1]:
                shift, one, first, least = (int(size.subs(variable, x)) for x in (0, 1, traced, MIN_STEPS))
                inverses[variable] = symbols.quotient(symbols.variable(len(free)) - shift, one - shift)
                free.append(FreeSize(number, dim, first, max(least, 2) if is_length else 2 * one - shift))
        forms = tuple(form.replaced(inverses) for form in inputs)

        def region_at(sizes: Sizes) -> Region:
            values = [symbols.number_at(x, values_of(sizes)) for x in inverses.values()]
            region = self.flow_at(values).between(core.inputs, core.outputs)
            is_whole = all(region.inputs[x.input].shape[x.dim] == size for x, size in zip(free, sizes))
            if not is_whole or region.has_empty_tensor:
                raise Untraceable("the function has no such sizes")
            return region

        outputs = tuple(Form.of(spec).replaced(inverses) for spec in general.output_specs)
        return Outline(tuple(free), forms, outputs, general.key, region_at)

    def add(self, core: Core, halves: SizedHalves, operator: Operator, gradient: Gradient | None) -> None:
        """In the order of the loops. `operator` has been made of the halves."""
        lazy, results, device = operator, halves.outline.results, self._device
        if gradient and self._is_only_passed_on(core):

            def unwritten(*inputs: torch.Tensor) -> list[torch.Tensor]:
                return [spec.empty(device) for spec in results.at(results.sizes_of(inputs))]

            blank = define_operator(f"{halves.made[0]} unwritten", len(core.inputs), device, lambda: unwritten, list)
            lazy = training_operator(gradient, blank, halves.made[1])
        self._stages.append(_Stage(core, halves.made[0], lazy))

    def _is_only_passed_on(self, core: Core) -> bool:
        flow, following = self.typical, set(core.outputs)
        for position in flow.live:
            if position not in core.taken and not following.isdisjoint(flow.operands[position]):
                if flow.region.steps[position].name not in _LINEAR:
                    return False
                following.update(flow.results[position])
        return True

    @property
    def taken(self) -> set[int]:
        return {step for stage in self._stages for step in stage.core.taken}

    @property
    def content(self) -> str:
        return " ".join(f"{stage.forward} {stage.for_gradients}" for stage in self._stages)

    def __call__(self, inputs: Sequence[torch.Tensor], for_gradients: bool) -> list[torch.Tensor] | None:
        """None where the function itself has to run. With `for_gradients`, its values may be anything."""
        sizes, device = self._recordings.results.sizes_of(inputs), self._device
        if (parts := self._parts(sizes)) is None:
            return None
        if torch.is_autocast_enabled(device.type):  # the program holds the casts
            with torch.autocast(device.type, enabled=False):
                return self(inputs, for_gradients)
        known = [x if x.dim() else x.to(device, non_blocking=device.type == "cuda") for x in inputs]
        for stage, part in zip(self._stages, parts):
            known += (stage.for_gradients if for_gradients else stage.forward)(*part(known))
        return parts[-1](known)

    def _parts_at(self, sizes: Sizes) -> list[Function] | None:
        """What makes the inputs of each kernel, and then the results, from the inputs and the earlier kernels."""
        if self._recordings.verdict(sizes) is not Verdict.REGULAR:
            return None
        flow, parts = self.flow_at(sizes), []
        known = list(flow.inputs)
        for stage in self._stages:
            parts.append(flow.between(known, stage.core.inputs))
            known += stage.core.outputs
        return [differentiable(part, self._device) for part in (*parts, flow.between(known, flow.region.outputs))]
