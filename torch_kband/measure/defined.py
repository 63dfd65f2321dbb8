"""Running a region only where torch defines its result, with a chosen order for the ties that it leaves open."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from math import prod
from typing import Any

import torch

from torch_kband.measure.blocks import Stepping, in_blocks
from torch_kband.measure.footprint import PEAK_MARGIN, available_bytes, peak_bytes
from torch_kband.measure.pieces import pieces_of
from torch_kband.measure.thresholds import has_threshold, tipped
from torch_kband.measure.tolerance import Unusable
from torch_kband.region.graph import Loop, Ref, Region, Step
from torch_kband.region.run import Function, run, step_operator

INDEX_ARGUMENTS = ("index", "indices", "target", "sorter")
SORTED_ARGUMENTS = ("sorted_sequence", "boundaries")
_WRAPPING = frozenset({"index", "_unsafe_index", "index_put", "take", "put", "index_fill"})
DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
_DISORDER = 1e-9  # a parallel running sum is not quite monotonic

Disturbance = Callable[[Region, Step, bool, Any], Any]  # of an owner, its step, whether in a loop, and the operator


class Ties(Enum):
    """Which of equal values comes first in `topk` and in an unstable `sort`."""

    EARLIER = auto()
    LATER = auto()
    AS_TORCH = auto()


def indexings(region: Region, step: Step) -> Iterator[tuple[Ref, int, bool]]:
    """Each tensor that the step uses as an index, the size that it counts along, and whether it may be negative."""
    named = dict(step.arguments)
    for name in INDEX_ARGUMENTS:
        value, axis = named.get(name), 0
        for ref in value if isinstance(value, tuple) else (value,):
            spec = region.specs[ref.number] if isinstance(ref, Ref) else None
            is_mask = spec is not None and name == "indices" and spec.dtype in (torch.bool, torch.uint8)
            if isinstance(ref, Ref) and spec and not (is_mask or spec.dtype.is_floating_point):
                shape = region.specs[next(step.refs()).number].shape or (1,)
                if step.name in ("take", "put"):
                    size = prod(shape)
                elif name == "target":
                    size = shape[min(1, len(shape) - 1)]
                else:
                    size = shape[-1 if name == "sorter" else named.get("dim", axis)]
                yield ref, size, step.name in _WRAPPING
            axis += len(spec.shape) if spec and is_mask else 1


def leaves_ties_open(step: Step) -> bool:
    return step.name == "topk" or (step.name == "sort" and not dict(step.arguments).get("stable"))


def run_defined(
    region: Region,
    inputs: Sequence[torch.Tensor],
    widen: torch.dtype | None = None,
    ties: Ties = Ties.AS_TORCH,
    tip: bool = False,
    disturb: Disturbance | None = None,
) -> list[torch.Tensor]:
    """As `run`, but raises `Unusable` before a step that on a GPU would end the process or give garbage.

    With `tip`, a value within rounding of a threshold falls on its other side.
    """

    bodies = [loop.body for loop in region.forward.loops]

    def operator_of(owner: Region, step: Step) -> Any:
        operator = undisturbed(owner, step)
        return disturb(owner, step, owner in bodies, operator) if disturb else operator

    def undisturbed(owner: Region, step: Step) -> Any:
        if _is_guarded(owner, step):
            return partial(_call, owner, step, ties, widen is torch.float64)
        if tip and has_threshold(owner, step):
            return partial(tipped, step_operator(step))
        if widen and owner in bodies and _is_idle_when_widened(owner, step):
            return lambda tensor, **_: tensor
        return step_operator(step)

    def run_loop(loop: Loop, body: Function, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        may_capture = not any(_is_guarded(loop.body, step) for step in loop.body.steps)
        return in_blocks(Stepping(loop, body, may_capture, None if disturb else (widen, ties, tip)), tensors)

    is_large = region.loops and PEAK_MARGIN * peak_bytes(region, widen) > available_bytes(inputs[0].device)
    if is_large and (pieces := pieces_of(region, inputs[0].device)):
        return pieces.run(inputs, lambda piece, parts, loop: run(piece, parts, widen, operator_of, loop), run_loop)
    return run(region, inputs, widen, operator_of, run_loop)


def _is_guarded(region: Region, step: Step) -> bool:
    divides = step.name in DIVISIONS and not step.results[0].dtype.is_floating_point
    searches = any(name in SORTED_ARGUMENTS for name, _ in step.arguments)
    return divides or searches or leaves_ties_open(step) or any(indexings(region, step))


def _is_idle_when_widened(region: Region, step: Step) -> bool:
    if step.name != "_to_copy" or any(other.name.startswith("as_strided") for other in region.steps):
        return False
    dtypes = (region.specs[next(step.refs()).number].dtype, step.results[0].dtype)
    return all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes)


def check_indices(region: Region, inputs: Sequence[torch.Tensor]) -> None:
    """Raises `Unusable` if an index is out of range. Only the steps that make indices are run."""
    if region.loops:  # any step may lead to an index, by way of a carry
        run_defined(region, inputs)
        return
    wanted = {ref.number for step in region.steps for ref, _, _ in indexings(region, step)}
    needed, count = set[Step](), len(region.specs)
    for step in reversed(region.steps):
        count -= len(step.results)
        if not wanted.isdisjoint(range(count, count + len(step.results))):
            needed.add(step)
            wanted.update(ref.number for ref in step.refs())

    def call(step: Step, *args: Any, **kwargs: Any) -> Any:
        if step in needed:
            return _call(region, step, Ties.AS_TORCH, False, *args, **kwargs)
        _check_indices(region, step, _named(step, args, kwargs))
        return [None] * len(step.results)

    run(region, inputs, None, lambda _, step: partial(call, step))


def _named(step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in step.operator._schema.arguments), args)) | kwargs


def _check_indices(region: Region, step: Step, named: dict[str, Any]) -> None:
    tensors: dict[Ref, torch.Tensor] = {}
    for name, value in step.arguments:
        pairs = zip(value, named[name]) if isinstance(value, tuple) else [(value, named[name])]
        tensors.update((ref, tensor) for ref, tensor in pairs if isinstance(ref, Ref))
    for ref, size, wraps in indexings(region, step):
        index = tensors[ref].long()
        if "ignore_index" in named:
            index = index.masked_fill(index == named["ignore_index"], 0)
        if index.numel() and (index.max() >= size or index.min() < (-size if wraps else 0)):
            raise Unusable(f"an index of {step.name} is out of range")


def _call(region: Region, step: Step, ties: Ties, exact: bool, /, *args: Any, **kwargs: Any) -> Any:
    named = _named(step, args, kwargs)
    _check_indices(region, step, named)
    is_whole = not step.results[0].dtype.is_floating_point
    if step.name in DIVISIONS and is_whole and not torch.as_tensor(named["other"]).all():
        raise Unusable("an integer is divided by zero")
    for name in SORTED_ARGUMENTS:
        if exact and name in named:
            edges = named[name].double()
            edges = edges if named.get("sorter") is None else edges.gather(-1, named["sorter"])
            if (edges.diff() < -_DISORDER * edges[..., 1:].abs()).any() or edges.isnan().any():
                raise Unusable(f"what {step.name} searches is not sorted")
    if ties is not Ties.AS_TORCH and leaves_ties_open(step) and args[0].dim():
        return _ordered(named, ties)
    return step_operator(step)(*args, **kwargs)


def _ordered(named: dict[str, Any], ties: Ties) -> tuple[torch.Tensor, torch.Tensor]:
    values, dim = named["self"], named.get("dim", -1)
    descending, length = named.get("largest", named.get("descending", False)), values.shape[dim]
    values, order = (values.flip(dim) if ties is Ties.LATER else values).sort(
        stable=True, dim=dim, descending=descending
    )
    values, order = (x.narrow(dim, 0, named.get("k", length)).contiguous() for x in (values, order))
    return values, length - 1 - order if ties is Ties.LATER else order
