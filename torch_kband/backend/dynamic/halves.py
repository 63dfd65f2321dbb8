"""The operators of a region that has free sizes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch

from torch_kband.backend.autograd import Operator
from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.forms import Form, Results, is_laid_out_as
from torch_kband.backend.ledger import Attempt, Ledger
from torch_kband.backend.shares import Share
from torch_kband.backend.splice import define_operator, run_eagerly
from torch_kband.region.family import Family, FreeSize, Sizes
from torch_kband.region.graph import Gradient, Region
from torch_kband.region.trace import Untraceable

_KEPT_REGIONS = 128
_ADDRESS = re.compile(r" at 0x\w+")  # of a function, which differs from process to process


@dataclass(frozen=True)
class Outline:
    """A region with expressions for its sizes. Equal outlines are equal functions."""

    free: tuple[FreeSize, ...]
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    content: str
    region_at: Callable[[Sizes], Region] = field(compare=False, repr=False)  # raises `Untraceable`
    rules: tuple[str, ...] = ()  # as for `Family`

    def __post_init__(self) -> None:
        object.__setattr__(self, "region_at", lru_cache(_KEPT_REGIONS)(self.region_at))

    @property
    def results(self) -> Results:
        return Results(tuple((size.input, size.dim) for size in self.free), self.outputs)

    @property
    def traced(self) -> Region:
        return self.region_at(tuple(size.traced for size in self.free))

    def family(self) -> Family:
        def laid_out_as_promised(sizes: Sizes) -> Region | None:
            try:
                region = self.region_at(sizes)
            except Untraceable:
                return None
            promised = (form.at(sizes) for form in self.outputs)
            return region if all(map(is_laid_out_as, region.output_specs, promised)) else None

        return Family(self.free, laid_out_as_promised, self.rules)

    def backward(self, gradient: Gradient) -> "Outline":
        specs = zip(gradient.region.output_specs, gradient.wanted)
        return Outline(
            self.free,
            (*self.inputs, *(self.outputs[number] for number in gradient.given)),
            tuple(Form.like(spec, self.inputs[number].shape) for spec, number in specs),
            f"{self.content} {gradient.wanted} {gradient.given}",
            lambda sizes: replace(gradient, forward=self.region_at(sizes)).region,
            self.rules,
        )


@dataclass(frozen=True)
class SizedHalves:
    ledger: Ledger
    device: torch.device
    outline: Outline  # of the forward region
    real_inputs: Callable[[], Sequence[torch.Tensor] | None]
    share: Callable[[], Share]
    made: list[Operator] = field(default_factory=list)  # the forward operator, then the backward one

    def kernel(self, attempt: Attempt, region: Region) -> Operator:
        outline = self._outline(region)
        request = self.ledger.request(attempt, region, self.device, self.real_inputs, self.share)
        if symbols.compiles_so_far() and not request.settings.thorough:  # a step is waiting, so one kernel is tried
            request = replace(request, settings=replace(request.settings, budget_seconds=0.0))
        sized = self.ledger.sized_kernel(attempt, request, outline, outline.family())
        return self._operator(outline, f"{sized.family.key} {sized.digest}", sized.runner)

    def plain(self, region: Region) -> Operator:
        outline = self._outline(region)
        return self._operator(outline, f"{outline.family().key} eager", lambda fallback: fallback)

    def _outline(self, region: Region) -> Outline:
        return self.outline.backward(region.gradient) if region.gradient else self.outline

    def _operator(self, outline: Outline, digest: str, runner: Callable[..., Callable[..., object]]) -> Operator:
        results, devices = outline.results, [self.device] * len(outline.outputs)

        def fallback(*inputs: torch.Tensor) -> list[torch.Tensor]:
            sizes = results.sizes_of(inputs)
            return run_eagerly(outline.region_at(sizes), inputs, results.at(sizes))

        untraced = replace(outline, free=tuple(replace(size, traced=0) for size in outline.free))
        content, count = f"{_ADDRESS.sub('', repr(untraced))} {digest}", len(outline.inputs)
        self.made.append(
            define_operator(content, count, self.device, lambda: runner(fallback), lambda x: results.empty(x, devices))
        )
        return self.made[-1]
