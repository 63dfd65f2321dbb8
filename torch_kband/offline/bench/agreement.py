"""Whether a model's result under kband is eager's, within the gate's limits at the scale of each output."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from torch_kband.measure.tolerance import EAGER_MULTIPLE, GROSS, Errors, Expected, Fault, Limits, Unusable, limits_for
from torch_kband.region.graph import Region, TensorSpec

_PIECE = 1 << 24  # elements: a check makes several float64 copies
_IN_TF32 = (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)  # as cuDNN runs them by default


@dataclass(frozen=True)
class Agreement:
    error: float  # relative RMS, of the worst output
    informative: bool  # zeros would not have passed


def limits_of(model: torch.nn.Module, inputs: Any) -> Callable[[torch.dtype], Limits]:
    """For an output's dtype. They are those of a region that reads the model's inputs and weights."""
    dtypes = {x.dtype for x in (*tree_leaves(inputs), *model.parameters()) if isinstance(x, torch.Tensor)}
    in_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" or any(
        isinstance(part, _IN_TF32) and any(x.is_cuda for x in part.parameters()) for part in model.modules()
    )
    region = Region(tuple(TensorSpec.contiguous((), dtype) for dtype in dtypes), (), (), in_tf32)
    return lambda dtype: limits_for(region, dtype)


def agreement(ours: Any, eager: Any, limits: Callable[[torch.dtype], Limits], truth: Any = None) -> Agreement:
    """Raises `Fault`, or `Unusable` if eager's result can tell nothing.

    Eager rounds too. With the `truth` in float64, an output that differs may instead be about as near to that.
    """
    (found, layout), (wanted, wanted_layout) = tree_flatten(ours), tree_flatten(eager)
    if layout != wanted_layout:
        raise Fault("the result has another structure than eager's")
    if not any(isinstance(x, torch.Tensor) and bool(_real(x).isfinite().any()) for x in wanted):
        raise Unusable("eager's result holds no tensor with a finite value")
    truths, truth_layout = tree_flatten(truth)
    results: list[Agreement] = []
    for number, (x, y) in enumerate(zip(found, wanted)):
        try:
            results += _output(x, y, truths[number] if truth_layout == layout else None, limits)
        except Fault as fault:
            raise Fault(f"output {number} {fault}") from None
    return Agreement(max(x.error for x in results), any(x.informative for x in results))


def _output(ours: Any, eager: Any, truth: Any, limits: Callable[[torch.dtype], Limits]) -> Iterator[Agreement]:
    if not isinstance(eager, torch.Tensor):
        if isinstance(eager, int | float) and ours != eager and not math.isclose(ours, eager, rel_tol=1e-3):
            raise Fault(f"is {ours}, not {eager}")
        return
    if not isinstance(ours, torch.Tensor) or (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        found = f"{ours.dtype} {list(ours.shape)}" if isinstance(ours, torch.Tensor) else type(ours).__name__
        raise Fault(f"is {found}, not {eager.dtype} {list(eager.shape)}")
    for number, (x, y) in enumerate(zip(_pieces(ours), _pieces(eager))):
        try:
            yield _near(x, y, limits)
        except Fault:
            if not isinstance(truth, torch.Tensor) or truth.shape != eager.shape:
                raise
            if (excused := _as_near_as_eager(x, y, _pieces(truth)[number], limits)) is None:
                raise
            yield excused


def _real(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().to_dense()
    if x.is_floating_point() and x.itemsize == 1:
        return x.bfloat16()  # few operators take 8-bit floats
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _pieces(x: torch.Tensor) -> Sequence[torch.Tensor]:
    if not (x := torch.atleast_1d(_real(x))).numel():
        return ()
    return x.chunk(math.ceil(x.numel() / _PIECE), x.shape.index(max(x.shape)))


def _near(ours: torch.Tensor, eager: torch.Tensor, limits: Callable[[torch.dtype], Limits]) -> Agreement:
    if eager.is_floating_point():
        expected = Expected(eager, eager.dtype, limits(eager.dtype), strict=True)
        return Agreement(expected.check(ours), expected.informative)
    if wrong := int((ours != eager).sum()):
        raise Fault(f"differs from eager in {wrong:,} places")
    return Agreement(0.0, bool(eager.any()))


def _as_near_as_eager(
    ours: torch.Tensor, eager: torch.Tensor, truth: torch.Tensor, limits: Callable[[torch.dtype], Limits]
) -> Agreement | None:
    """A deep model gathers more roundings than a region's limits allow. However far off eager is, zeros never pass."""
    if not eager.is_floating_point():  # a rounding can break a tie
        wrong, eagers = (int((x != truth).sum()) for x in (ours, eager))
        most = min(EAGER_MULTIPLE * eagers, GROSS * int(truth.count_nonzero()))
        return Agreement(0.0, bool(truth.any())) if wrong <= most else None
    with suppress(Fault, Unusable):
        expected = Expected(truth, eager.dtype, Limits(limits(eager.dtype).cap, Errors(GROSS, math.inf)), strict=True)
        expected.calibrate_loop(eager, lambda: truth, None)  # the calibration in which eager's values excuse nothing
        return Agreement(expected.check(ours), expected.informative)
    return None
