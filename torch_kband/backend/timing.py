"""The time that one call takes eagerly: estimated from its sizes, or measured on made-up inputs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch

from torch_kband.backend import dynamo
from torch_kband.backend.operations import Operation
from torch_kband.lift.call import REMAPS
from torch_kband.region.graph import Region, TensorSpec
from torch_kband.region.run import run

# Seconds a call, bytes a second and operations a second. They only have to be right within a small factor.
_RATES = {"cuda": (2e-6, 1.5e12, 2e14), "cpu": (5e-6, 5e9, 5e10)}
_CPU_BYTES = 2**29
_HEAD_START_CYCLES = 400_000
# A wrong integer can trip an assertion on the device, which ends the process. These take zeros and positions.
_INDEXING = frozenset({"index", "index_put", "index_select", "index_add", "index_copy", "embedding", "gather"})
_INDEXING |= {"scatter", "scatter_add", "scatter_reduce"}
_TAKES_ANY_INTEGERS = frozenset({"sort", "topk", "median", "kthvalue", "argmax", "argmin", "max", "min", "cummax"})


@dataclass(frozen=True)
class Probe:
    """A call apart from its graph. Equal probes take equal time."""

    inputs: tuple[TensorSpec, ...]
    device: torch.device
    moved_bytes: int
    flops: int
    identity: Any
    function: Callable[[Sequence[torch.Tensor]], Any] | None = field(compare=False)  # None if it must not be run
    positions: dict[int, int] = field(default_factory=dict, compare=False)  # the index inputs, and their limits

    @property
    def estimate(self) -> float:
        return estimate(self.device, self.moved_bytes, self.flops)


def estimate(device: torch.device, moved_bytes: int, flops: int = 0, calls: int = 1) -> float:
    latency, bandwidth, speed = _RATES.get(device.type, _RATES["cuda"])
    return calls * latency + max(moved_bytes / bandwidth, flops / speed)


def estimate_region(region: Region, device: torch.device) -> float:
    """Views count as calls: in a loop, Python's time is most of the time."""
    moved = sum(2 * x.stored_bytes for step in region.steps if step.name not in REMAPS for x in step.results)
    loops = sum(loop.length * estimate_region(loop.body, device) for loop in region.loops)
    return estimate(device, moved, calls=len(region.steps)) + loops


def probe_of(operation: Operation) -> Probe | None:
    """None for what takes no time of its own."""
    node, meaning = operation.node, operation.meaning
    sized = [x for x in (operation, *operation.operands) if x.spec]
    if not sized or not node.op.startswith("call") or operation.base or dynamo.bodies_of(node):
        return None
    if (meaning.trace and dynamo.is_unpacked(node)) or (not meaning.trace and operation.call is not node):
        return None  # a call with several results is counted once: by its results if it has a trace, else as itself
    device, inputs = dynamo.example(sized[0].node).device, tuple(x.spec for x in operation.operands if x.spec)
    moved = sum(x.spec.stored_bytes for x in sized if x.spec)
    if dynamo.is_fused_attention(node) and len(inputs) >= 3:
        causal = node.kwargs.get("is_causal", node.args[5:6] == (True,)) is True
        flops = 4 * operation.elements * inputs[1].shape[-2] // (1 + causal)
        return Probe(inputs[:4], device, moved, flops, causal, partial(_attend, causal))
    if not meaning.trace:
        return Probe(inputs, device, moved, 0, None, None)
    region = meaning.trace.region
    if not region.steps:
        return None
    can_run = meaning.is_exact and bool(inputs) and (meaning.element is not None or _takes_made_up_integers(region))
    function = partial(run, region) if can_run else None
    return Probe(region.inputs, device, moved, _flops(region), meaning, function, _position_limits(region))


def measure(probe: Probe) -> float | None:
    """Seconds. None if it cannot be run here and now. No tensor or random state of the user's is touched."""
    device = probe.device
    if probe.function is None or device.type not in _RATES:
        return None
    try:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CPU_BYTES
        if probe.moved_bytes + sum(spec.span * spec.dtype.itemsize for spec in probe.inputs) > room:
            return None
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            generator = torch.Generator(device).manual_seed(0)
            inputs = [_made_up(spec, probe.positions.get(n), generator) for n, spec in enumerate(probe.inputs)]
            call = partial(probe.function, inputs)
            call()  # loads its kernels
            return _on_gpu(call, device) if device.type == "cuda" else _on_host(call)
    except (RuntimeError, IndexError, ValueError):  # out of memory, or it refuses these values
        return None


def _on_host(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _on_gpu(call: Callable[[], Any], device: torch.device) -> float:
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dynamo.stall_gpu(_HEAD_START_CYCLES)  # so that the GPU does not wait for Python between the events
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def _attend(causal: bool, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    q, k, v, *mask = inputs
    grouped = q.shape[-3:-2] != k.shape[-3:-2]
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask[0] if mask else None, is_causal=causal, enable_gqa=grouped
    )


def _made_up(spec: TensorSpec, limit: int | None, generator: torch.Generator) -> torch.Tensor:
    memory = torch.zeros(spec.span, dtype=spec.dtype, device=generator.device)
    if spec.dtype.is_floating_point and spec.dtype.itemsize > 1:
        memory.uniform_(0.1, 0.9, generator=generator)  # fit for logarithms and as probabilities
    elif limit and spec.dtype in (torch.int32, torch.int64):
        memory.random_(limit, generator=generator)  # equal indices would all hit the cache, or all collide
    return memory.as_strided(spec.shape, spec.strides)


def _takes_made_up_integers(region: Region) -> bool:
    if all(spec.dtype.is_floating_point for spec in region.inputs):
        return True
    return all(
        step.name in _INDEXING | _TAKES_ANY_INTEGERS or torch.Tag.pointwise in step.operator.tags
        for step in region.steps
    )


def _position_limits(region: Region) -> dict[int, int]:
    """For each input that the call uses as an index, the size of the dimension that it indexes."""
    if len(region.steps) != 1 or region.steps[0].name not in _INDEXING:
        return {}
    named = dict(region.steps[0].arguments)
    shape = region.specs[next(region.steps[0].refs()).number].shape
    indices = named.get("indices", named.get("index"))
    by_dim = list(enumerate(indices)) if isinstance(indices, tuple) else [(named.get("dim", 0), indices)]
    by_dim = [(dim, ref) for dim, ref in by_dim if ref is not None]
    if not shape or any(region.specs[ref.number].dtype.itemsize == 1 for _, ref in by_dim):  # a mask shifts the rest
        return {}
    return {ref.number: shape[dim] for dim, ref in by_dim}


def _flops(region: Region) -> int:
    total = region.product_flops
    for step in region.steps:
        if step.name == "convolution":
            shapes = [region.specs[ref.number].shape for ref in step.refs()]
            total += 2 * prod(step.results[0].shape) * prod(shapes[1][1:])
    return total
