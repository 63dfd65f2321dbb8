"""A forward and a backward pass as one call, with the same cotangents for every contender."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def as_leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Quantized values get no gradient, whether they are integers or 8-bit floats."""
    return [x.detach().requires_grad_(x.is_floating_point() and x.itemsize > 1) for x in tensors]


def cotangent_for(output: Tensor, number: int) -> Tensor:
    """Values that bfloat16 holds, so that they are equal in every dtype."""
    generator = torch.Generator(output.device).manual_seed(number + 1)
    return torch.randn(output.shape, generator=generator, device=output.device, dtype=torch.bfloat16).to(output.dtype)


class Step:
    """Calling it gives the outputs, then the gradients of the floating inputs.

    `view` shows an output in the workload's layout.
    """

    def __init__(
        self, forward: Callable[[], Any], leaves: Sequence[Tensor], view: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        self.leaves, self._forward, self._view = [x for x in leaves if x.requires_grad], forward, view
        self.cotangents: list[Tensor] = []

    def __call__(self) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            outputs = [x for x in tree_leaves(self._forward()) if isinstance(x, Tensor) and x.requires_grad]
        if not self.cotangents:
            self.cotangents = [torch.empty_like(x) for x in outputs]
            for number, view in enumerate(map(self._view, self.cotangents)):
                view.copy_(cotangent_for(view, number))
        gradients = torch.autograd.grad(outputs, self.leaves, self.cotangents, materialize_grads=True)
        return (*(self._view(x.detach()) for x in outputs), *gradients)


def through(arrange: Callable[..., list[Tensor]], inputs: Sequence[Tensor], result: Sequence[Tensor]) -> Any:
    """A step's result on `arrange(*inputs)`, with its gradients taken back to the inputs."""
    with torch.enable_grad():
        arranged = arrange(*(leaves := as_leaves(inputs)))
    count = len(result) - len(arranged)
    return (*result[:count], *torch.autograd.grad(arranged, leaves, result[count:]))
