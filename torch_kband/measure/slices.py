"""The part of a region that computes one stretch of one output.

The stretch is followed back through each step that treats the positions of its axis separately. The result of any other
step is computed whole and then cut, so the slice is right whatever the region does.
"""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from torch_kband.region.graph import Ref, Region, Step, TensorSpec
from torch_kband.region.time_axes import destinations


class Cut(NamedTuple):
    dim: int
    start: int
    stop: int


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names(
    "_to_copy alias clone copy detach elu expand fill floor_divide full_like gelu hardtanh leaky_relu "
    "log_sigmoid_forward masked_fill ones_like rsub silu softplus tril triu where zeros_like"
)
_ALONG_DIMS = _names(
    "_log_softmax _safe_softmax _softmax all amax amin any argmax argmin cat cummax cummin cumprod cumsum flip "
    "linalg_vector_norm logcumsumexp logsumexp max mean min prod select slice sort std sum topk var"
)
_PERMUTES = _names("permute transpose t")
_RESHAPES = _names("view _unsafe_view unsqueeze squeeze")
_FILLED = _names("full ones zeros new_full new_ones new_zeros")
_PRODUCTS = _names("mm bmm addmm baddbmm")

Operands = dict[str, Cut | None]  # by the argument's name; those not named are whole


def sliced(region: Region, output: int, cut: Cut) -> Region:
    """It has the same inputs, and that stretch as its only output."""
    slicer = _Slicer(region)
    ref = slicer.tensor(region.outputs[output], cut)
    return replace(region, steps=tuple(slicer.steps), outputs=(ref,))


class _Slicer:
    def __init__(self, region: Region) -> None:
        self.steps: list[Step] = []
        self._specs, self._count = region.specs, len(region.inputs)
        makers = ((step, position) for step in region.steps for position in range(len(step.results)))
        self._makers = dict(enumerate(makers, self._count))
        self._made: dict[tuple[int, Cut | None], Ref] = {(n, None): Ref(n) for n in range(self._count)}
        self._keeps_strides = any(step.name.startswith("as_strided") for step in region.steps)

    def tensor(self, ref: Ref, cut: Cut | None) -> Ref:
        spec = self._specs[ref.number]
        cut = None if cut is None or cut.stop - cut.start == spec.shape[cut.dim] else cut
        if (ref.number, cut) in self._made:
            return self._made[ref.number, cut]
        step, position = self._makers.get(ref.number, (None, 0))
        if cut is None:
            assert step
            made = step.reading(lambda operand: self.tensor(operand, None))
        elif step and not self._keeps_strides and (operands := self._operands(step, spec.shape, cut)) is not None:
            made = self._narrowed(step, operands, spec.shape, cut)
        else:
            arguments = {"self": self.tensor(ref, None), "dim": cut.dim, "start": cut.start, "end": cut.stop, "step": 1}
            made, position = Step("slice", "Tensor", tuple(arguments.items()), (_cut(spec, spec.shape, cut),)), 0
        self.steps.append(made)
        for n in range(len(made.results)):
            self._made[ref.number - position + n, cut] = Ref(self._count + n)
        self._count += len(made.results)
        return self._made[ref.number, cut]

    def _narrowed(self, step: Step, operands: Operands, shape: tuple[int, ...], cut: Cut) -> Step:
        def operand(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(operand(name, item) for item in value)
            return self.tensor(value, operands.get(name)) if isinstance(value, Ref) else value

        named = {name: operand(name, value) for name, value in step.arguments}
        results = tuple(_cut(spec, shape, cut) for spec in step.results)
        if step.name in _RESHAPES:
            return Step("view", "default", (("self", named["self"]), ("size", results[0].shape)), results)
        if "size" in named:
            named["size"] = results[0].shape
        if step.name in ("tril", "triu"):
            named["diagonal"] += {2: cut.start, 1: -cut.start}.get(len(shape) - cut.dim, 0)
        return replace(step, arguments=tuple(named.items()), results=results)

    def _operands(self, step: Step, shape: tuple[int, ...], cut: Cut) -> Operands | None:
        """None if the step needs more than a stretch of them."""
        named = dict(step.arguments)
        shapes = {name: self._specs[x.number].shape for name, x in step.arguments if isinstance(x, Ref)}

        def broadcast(name: str) -> Cut | None:
            dim = cut.dim - len(shape) + len(shapes[name])
            return cut._replace(dim=dim) if dim >= 0 and shapes[name][dim] > 1 else None

        if step.loop:
            return None
        if step.name in _FILLED:
            return {}
        if step.name in _PRODUCTS:
            *added, left, right = shapes
            factors = {left: cut.dim != len(shape) - 1, right: cut.dim != len(shape) - 2}
            return {name: cut for name in factors if factors[name]} | {name: broadcast(name) for name in added}
        if step.name in _RESHAPES:
            source = None if step.overload == "dtype" else _before_reshape(shapes["self"], shape, cut)
            return {"self": source} if source else None
        if step.name in _ELEMENTWISE or torch.Tag.pointwise in step.operator.tags:
            return {name: broadcast(name) for name in shapes}
        if step.name not in _ALONG_DIMS | _PERMUTES or len(shapes) > 1:
            return None
        ranks = {len(self._specs[ref.number].shape) for ref in step.refs()}
        rank, listed = max(ranks), named.get("dim", named.get("dims"))
        if len(ranks) > 1 or cut.dim not in (targets := destinations(step.name, named, rank, len(shape))):
            return None
        worked_on = {dim % rank for dim in ((listed,) if isinstance(listed, int) else listed or range(rank))}
        if step.name not in _PERMUTES and targets.index(cut.dim) in worked_on:
            return None
        return dict.fromkeys(("self", "tensors"), cut._replace(dim=targets.index(cut.dim)))


def _before_reshape(before: tuple[int, ...], after: tuple[int, ...], cut: Cut) -> Cut | None:
    start, stop = (position * prod(after[cut.dim + 1 :]) for position in (cut.start, cut.stop))
    for dim, size in enumerate(before):
        inner = prod(before[dim + 1 :])
        if size > 1 and inner and prod(before[:dim]) == prod(after[: cut.dim]) and start % inner == stop % inner == 0:
            return Cut(dim, start // inner, stop // inner)
    return None


def _cut(spec: TensorSpec, shape: tuple[int, ...], cut: Cut) -> TensorSpec:
    if spec.shape != shape:  # a second result that holds nothing
        return spec
    return TensorSpec.contiguous((*shape[: cut.dim], cut.stop - cut.start, *shape[cut.dim + 1 :]), spec.dtype)
