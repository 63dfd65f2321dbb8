"""Small changes to a backward pass, which show what rounding alone can do to its gradients."""

import math
import random
from functools import lru_cache, partial
from typing import Any

import torch

from torch_kband.lift.lifter import KINKED
from torch_kband.measure.reference import FILLS
from torch_kband.measure.roles import Flow
from torch_kband.measure.thresholds import MARGIN, has_threshold
from torch_kband.region.graph import PRODUCTS, Ref, Region, Step

JITTER = 2.0**-12  # stands for one rounding of the working precision
_WIDE_SHARE = 2.0**-10  # of that, where 16-bit inputs have become float32 and no product rounds them again
_SOFTMAXES = frozenset({"_softmax", "_safe_softmax"})
_EXTREMES = frozenset({"amax", "amin", "max", "min"})


class Jitter:
    """Moves the cotangent at each use of a tensor by a share of itself, so terms that cancel no longer do."""

    def __init__(self, forward: Region, seed: int) -> None:
        self._random, self._narrow = random.Random(seed), forward.precision.itemsize < 4 or forward.allow_tf32
        # Errors in a state would add up over all steps, and a kernel keeps it in float32.
        self._stateful = {
            loop.body: {n for carry in range(len(loop.carries)) for n in _flow(loop.body).follow(carry, _always)[1]}
            for loop in forward.loops
        }

    def __call__(self, owner: Region, step: Step, in_loop: bool, operator: Any) -> Any:
        if step.is_view:
            return operator
        named, stateful = dict(step.arguments), self._stateful[owner] if in_loop else set()
        edges = {}
        for position, argument in enumerate(step.operator._schema.arguments):
            if isinstance(ref := named.get(argument.name), Ref) and ref.number not in stateful:
                is_rounded = step.name in PRODUCTS or owner.specs[ref.number].dtype.itemsize < 4 or not self._narrow
                is_rounded |= ref.number in _flow(owner).contracted and step.results[0].dtype.itemsize < 4
                edges[position] = (JITTER * (1 if is_rounded else _WIDE_SHARE), self._random.uniform(1e5, 1e6))
        leak = self._random.uniform(1e5, 1e6) if step.name in _SOFTMAXES else None

        def call(*args: Any, **kwargs: Any) -> Any:
            moved = [_Moved.apply(x, *edges[n]) if n in edges and _is_traced(x) else x for n, x in enumerate(args)]
            result = operator(*moved, **kwargs)
            return _Leaking.apply(result, args[0], leak) if leak and _is_traced(result) else result

        return call


def _noise(values: torch.Tensor, size: float, frequency: float) -> torch.Tensor:
    """A hash of the values, since a replayed CUDA graph must give the same as a plain call."""
    return values.abs().clamp_(min=1e-300).log_().mul_(frequency).sin_().mul_(size * math.sqrt(2)).mul_(values)


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, size: float, frequency: float) -> torch.Tensor:
        ctx.noise = size, frequency
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        return _noise(cotangent, *ctx.noise).add_(cotangent), None, None


class _Leaking(torch.autograd.Function):
    """A softmax subtracts the mean of its cotangent, which a kernel computes from rounded weights."""

    @staticmethod
    def forward(ctx: Any, weights: torch.Tensor, scores: torch.Tensor, frequency: float) -> torch.Tensor:
        ctx.save_for_backward(weights)
        ctx.frequency = frequency
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        return cotangent, _noise(cotangent * ctx.saved_tensors[0], JITTER, ctx.frequency), None


def has_kinks(forward: Region) -> bool:
    graphs = (forward, *(loop.body for loop in forward.loops))
    return any(step.name in KINKED | _EXTREMES or has_threshold(x, step) for x in graphs for step in x.steps)


def blunted(rounding: float, owner: Region, step: Step, in_loop: bool, operator: Any) -> Any:
    """Within rounding of a kink, the slope is the mean of both sides'. `rounding` is that of the working precision."""
    if step.name not in KINKED | _EXTREMES or not step.results[0].dtype.is_floating_point:
        return operator
    is_rounded = _flow(owner).meets_scores(step) or step.results[0].dtype.itemsize < 4
    margin = max(MARGIN, 2 * rounding * is_rounded)
    if step.name in KINKED or step.overload == "other":
        return partial(_on_both_sides, operator, margin)
    return partial(_among_near_ties, operator, margin, dict(step.arguments).get("dim"), "max" in step.name)


def _margins(values: torch.Tensor, margin: float) -> torch.Tensor:
    """Round numbers, such as 16-bit inputs, are exact in a kernel too, so their ties must go as torch's do."""
    values = values.detach()
    sizes = values.abs().nan_to_num_(0, 0, 0)
    sizes.masked_fill_(sizes > FILLS, 0)
    return margin * sizes.maximum(sizes.mean()) * (values.bfloat16() != values)


def _on_both_sides(operator: Any, margin: float, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    by = _margins(values, margin)
    for other in filter(torch.is_tensor, args):
        by = by.maximum(_margins(other, margin))
    return (operator(values + by, *args, **kwargs) + operator(values - by, *args, **kwargs)) / 2


def _among_near_ties(
    operator: Any, margin: float, dim: Any, largest: bool, values: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    result, dims = operator(values, *args, **kwargs), () if dim is None else dim
    extreme = result[0] if isinstance(result, tuple) else result
    best = (torch.amax if largest else torch.amin)(values.detach(), dims, keepdim=True)
    near = (values.detach() - best).abs_() < _margins(values, margin)
    count = near.sum(dims).reshape(extreme.shape)
    shared = values.where(near, 0).sum(dims).reshape(extreme.shape) / count.clamp(min=1)
    extreme = shared.where(count > 1, extreme)
    return (extreme, *result[1:]) if isinstance(result, tuple) else extreme


def _is_traced(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _always(step: Step, reads: set[int]) -> bool:
    return True


_flow = lru_cache(maxsize=4)(Flow)
