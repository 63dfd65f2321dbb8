"""One technique's two kernels: compiled, verified and timed. This runs in a worker process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import named_target, precompile
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.runner import Runner
from torch_kband.kernel.template import parse_template
from torch_kband.measure import timing
from torch_kband.measure.arena import Arena
from torch_kband.measure.cases import Case
from torch_kband.measure.reference import whole_reference
from torch_kband.measure.roles import Kind, Role
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.region.graph import Ref, Region, Step, TensorSpec
from torch_kband.region.restatement import trace_restatement
from torch_kband.region.trace import Untraceable
from torch_kband.search.techniques.evidence import Build
from torch_kband.search.techniques.manifest import DESCRIPTION
from torch_kband.search.techniques.technique import SIDES, Operand, Operands, Technique

_TIMING_MILLISECONDS = 10.0


class Failed(Exception):
    """What is wrong with a technique, and in which of its files."""


def count_evidence(technique: Technique, target: str, runs_on: str | None) -> dict[str, Any]:
    """Needs no GPU. It also compiles for the architecture `runs_on`, so that the one process on the GPU need not."""
    region, counts = reference_region(technique, technique.large), {}
    for side in SIDES:
        with _blaming(f"{side}.py"):
            kernel = _kernel(technique, side, region)
            build = Build(kernel, region, target)
            counts[side] = [build.count(evidence) for evidence in technique.evidence]
            if runs_on and runs_on.startswith("sm_"):
                for call in bind(kernel, region).calls:
                    precompile(call, named_target(runs_on))
    return counts


def verify(technique: Technique, device: torch.device) -> dict[str, Any]:
    """Run the kernels against the reference, within the gate's limits. On a GPU, the milliseconds of each."""
    on_gpu = device.type == "cuda"
    operands = technique.large if on_gpu else technique.small
    region, generator = reference_region(technique, operands), torch.Generator(device).manual_seed(0)
    inputs = [_draw(item, generator) for item in operands.inputs]
    with _blaming(DESCRIPTION):
        reference = whole_reference(region, inputs, [Role(Kind.DATA)] * len(inputs), real=True)
        if not any(expected.informative for expected in reference.values()):
            raise Unusable("the reference gives only zeros")
    case, milliseconds = Case(technique.name, region, inputs, reference), {}
    for side in SIDES if on_gpu else technique.interpret:
        with _blaming(f"{side}.py"):
            arena = Arena(Runner(_kernel(technique, side, region), region, device), inputs)
            arena.launch()
            check = partial(_check, arena, case)
            check()
            if on_gpu:
                graph = timing.capture(arena.launch)
                arena.fill_with_junk()
                milliseconds[side] = timing.gpu_milliseconds(graph.replay, _TIMING_MILLISECONDS)
                check()
    return milliseconds


def reference_region(technique: Technique, operands: Operands) -> Region:
    """The reference, read as a restatement of a region that has nothing but the layouts."""
    inputs, outputs = (
        tuple(TensorSpec.contiguous(item.shape, getattr(torch, item.dtype)) for item in items)
        for items in (operands.inputs, operands.outputs)
    )
    results = tuple(Ref(len(inputs) + number) for number in range(len(outputs)))
    outline = Region(inputs, (Step("empty", "default", (), outputs),), results)
    with _blaming(f"{DESCRIPTION}, reference"):
        return trace_restatement(technique.reference, outline, "cpu")


def _kernel(technique: Technique, side: str, region: Region) -> Kernel:
    return parse_template(getattr(technique, side), region).kernel()


def _draw(item: Operand, generator: torch.Generator) -> torch.Tensor:
    if item.between:
        values = torch.randint(*item.between, item.shape, generator=generator, device=generator.device)
    else:
        values = torch.randn(item.shape, generator=generator, device=generator.device)
    return values.to(getattr(torch, item.dtype))


def _check(arena: Arena, case: Case) -> None:
    arena.check_bounds()
    arena.check_written()
    case.check(arena.outputs)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (Fault, KernelError, Untraceable, Unusable) as error:
        raise Failed(f"{place}: {error}") from None
