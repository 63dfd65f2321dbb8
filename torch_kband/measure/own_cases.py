"""The cases for relatives of the user's own kernel. The truth is what that kernel gives."""

from collections.abc import Sequence
from functools import cached_property

import torch

from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.runner import Runner
from torch_kband.measure.arena import Arena
from torch_kband.measure.cases import Case, Cases
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.draws import HARD, Drawer
from torch_kband.measure.own_configs import first_working
from torch_kband.measure.protocol import GateError
from torch_kband.measure.reference import Reference, nudged
from torch_kband.measure.tolerance import Expected, ExpectedIntegers, Fault, Unusable, limits_for
from torch_kband.region.graph import Region


class OwnCases(Cases):
    @cached_property
    def _runner(self) -> Runner:
        region = self._full.region
        return first_working(region, lambda kernel: Runner(kernel, region, self._device))

    def _fits(self, region: Region) -> bool:
        return True  # the truth takes no more memory than a trial

    def _judged(self, drawer: Drawer, draw: Draw, inputs: list[torch.Tensor], name: str) -> Case:
        region, reference = drawer.region, Reference()
        truths = self._results(inputs)
        moved = self._results(nudged(region, inputs, drawer.roles)) if draw in HARD else None
        for number, truth in enumerate(truths):
            if not truth.is_floating_point():
                reference[number] = ExpectedIntegers(truth)
                continue
            limits = limits_for(region, truth.dtype)
            reference[number] = expected = Expected(truth, truth.dtype, limits, strict=draw is Draw.REAL)
            if moved:
                expected.calibrate_hard(truth, moved[number], 0.0)
            else:
                expected.bound = limits.floor  # nothing shows that a wider one is needed
        return Case(name, region, inputs, reference)

    def _results(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        try:
            arena = Arena(self._runner, inputs)
            arena.launch()
            arena.check_bounds()
            arena.check_written()
        except torch.OutOfMemoryError:
            raise GateError("the GPU ran out of memory on the op's own kernel") from None
        except (Fault, KernelError) as error:
            raise Unusable(f"the op's own kernel fails: {error}") from None
        return arena.outputs
