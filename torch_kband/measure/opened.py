"""A region with one step of each loop written out in its place. It is for following values, not for running."""

from dataclasses import dataclass, replace
from typing import Any

from torch_kband.region.graph import Loop, Ref, Region, Step, TensorSpec, renumbered


@dataclass(frozen=True)
class Opened:
    region: Region  # it has the same inputs
    carries: frozenset[int]  # the tensors that a step finds
    updates: frozenset[int]  # and those that it leaves


def opened(region: Region) -> Opened:
    opener = _Opener(region)
    outputs = opener.copy(region, [Ref(number) for number in range(len(region.inputs))])
    flat = replace(region, steps=tuple(opener.steps), outputs=tuple(outputs))
    return Opened(flat, frozenset(opener.carries), frozenset(opener.updates))


class _Opener:
    def __init__(self, region: Region) -> None:
        self.steps: list[Step] = []
        self.carries: set[int] = set()
        self.updates: set[int] = set()
        self._count = len(region.inputs)

    def copy(self, region: Region, inputs: list[Ref]) -> list[Ref]:
        refs = list(inputs)
        for step in region.steps:
            [step] = renumbered([step], refs)
            refs += self._one_step(loop) if (loop := step.loop) else self._add(step)
        return [refs[ref.number] for ref in region.outputs]

    def _one_step(self, loop: Loop) -> list[Ref]:
        specs, count = loop.body.inputs, len(loop.carries)
        carries = [self._view("alias", "default", ref, spec) for ref, spec in zip(loop.carries, specs)]
        rows = [self._view("select", "int", x, spec, dim=0, index=0) for x, spec in zip(loop.sequences, specs[count:])]
        results = self.copy(loop.body, [*carries, *rows, *loop.shared])
        self.carries.update(ref.number for ref in carries)
        self.updates.update(ref.number for ref in results[:count])
        return [
            self._view("expand", "default", x, spec, size=spec.shape) for x, spec in zip(results, loop.step.results)
        ]

    def _view(self, name: str, overload: str, source: Ref, spec: TensorSpec, **others: Any) -> Ref:
        return self._add(Step(name, overload, (("self", source), *others.items()), (spec,)))[0]

    def _add(self, step: Step) -> list[Ref]:
        self.steps.append(step)
        self._count += len(step.results)
        return [Ref(number) for number in range(self._count - len(step.results), self._count)]
