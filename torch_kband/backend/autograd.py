"""A forward and a backward operator as one that has gradients. It saves its inputs and nothing else."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_kband.backend.splice import registered
from torch_kband.region.activity import sources_of
from torch_kband.region.graph import Gradient, TensorSpec
from torch_kband.region.run import differentiable, pulled_back

Operator = torch._ops.OpOverload


def training_operator(gradient: Gradient, forward: Operator | None, backward: Operator | None) -> Operator:
    """Each half takes and returns what its region does. None stands for the region's own ATen calls, for Inductor.

    With two operators it serves all the sizes that they do. Its name holds a hash of both, because compile caches would
    otherwise return the gradient of an earlier one.
    """

    def kernels() -> dict[str, Any]:
        pair = _Pair(gradient, forward, backward)
        # AOTAutograd sees through it, so compiled code calls the two halves directly.
        return {"CompositeImplicitAutograd": lambda *inputs: list(_Trained.apply(pair, *inputs))}

    return registered("trained", f"{gradient.region.key} {forward} {backward}", len(gradient.forward.inputs), kernels)


class _Pair:
    def __init__(self, gradient: Gradient, forward: Operator | None, backward: Operator | None) -> None:
        region = gradient.forward
        self.gradient, self._forward, self._backward = gradient, forward, backward
        self.constants = [number for number in range(len(region.outputs)) if number not in gradient.given]
        sources = sources_of(region, gradient.wanted)
        self._reached = [sources[ref.number] for ref in region.outputs]
        self._orders = [_memory_order(spec) for spec in region.output_specs]

    def forward(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._forward is not None:
            return self._forward(*inputs)
        return [_laid_out(x, order).clone() for x, order in zip(self._in_aten(inputs), self._orders)]

    def backward(
        self, inputs: Sequence[torch.Tensor], arrived: Sequence[torch.Tensor | None], shapes: Sequence[torch.Size]
    ) -> list[torch.Tensor | None]:
        gradient, specs = self.gradient, self.gradient.forward.output_specs
        present = {number: x for number in gradient.given if (x := arrived[number]) is not None}
        reached = frozenset[int]().union(*(self._reached[number] for number in present))
        found: Sequence[torch.Tensor | None]
        if not present:
            found = []
        elif torch.is_grad_enabled():
            found = self._with_graph(inputs, present)
        elif self._backward is None:
            with _uncast(inputs):
                found = pulled_back(self._in_aten, [x.detach() for x in inputs], gradient.wanted, present)
        else:
            missing = (number for number in gradient.given if number not in present)
            like = next(iter(present.values()))
            present |= {number: like.new_zeros(shapes[number], dtype=specs[number].dtype) for number in missing}
            found = self._backward(*inputs, *(_laid_out(present[n], self._orders[n]) for n in gradient.given))
        by_input = dict(zip(gradient.wanted, found))
        return [by_input[number] if number in reached else None for number in range(len(inputs))]

    def _in_aten(self, inputs: Any) -> list[torch.Tensor]:
        inputs = list(inputs)
        with _uncast(inputs):
            return differentiable(self.gradient.forward, inputs[0].device)(inputs)

    def _with_graph(self, inputs: Sequence[torch.Tensor], cotangents: dict[int, torch.Tensor]) -> list[Any]:
        """For a second derivative."""
        if [x.shape for x in inputs] != [spec.shape for spec in self.gradient.forward.inputs]:
            raise RuntimeError("kband: create_graph=True is not supported with dynamic shapes; use dynamic=False")
        views = [x.view_as(x) for x in inputs]  # because one input may come from another
        outputs, wanted = self._in_aten(views), [views[n] for n in self.gradient.wanted if views[n].requires_grad]
        ends = [number for number in cotangents if outputs[number].requires_grad]
        seeds = [cotangents[number] for number in ends]
        found = iter(torch.autograd.grad([outputs[n] for n in ends], wanted, seeds, None, True, allow_unused=True))
        return [next(found) if views[number].requires_grad else None for number in self.gradient.wanted]


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _Pair, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = pair.forward(inputs)
        ctx.pair, ctx.shapes = pair, [x.shape for x in outputs]
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[number] for number in pair.constants))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.pair.backward(ctx.saved_tensors, cotangents, ctx.shapes)


def _uncast(inputs: Sequence[torch.Tensor]) -> torch.autocast:
    """The region holds autocast's casts. Compiled code traces the backward pass under the forward one's autocast."""
    return torch.autocast(inputs[0].device.type, enabled=False)


def _memory_order(spec: TensorSpec) -> list[int] | None:
    """Its dimensions from the outermost, or None if it is contiguous."""
    dims = list(range(len(spec.shape)))
    order = sorted(dims, key=lambda dim: -spec.dense.strides[dim])
    return None if order == dims else order


def _laid_out(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """Done here, where Inductor can fuse the copy into the tensor's producer."""
    if order is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
