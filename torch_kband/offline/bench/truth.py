"""A whole model's result in float64."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map


def _widen(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else x
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


class _Widened(TorchDispatchMode):
    """For the model's own casts, and the tensors that it makes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # Results too: a narrow one would lose what is later written to its wide copy.
        return tree_map(_widen, func(*tree_map(_widen, args), **tree_map(_widen, kwargs or {})))


def in_float64(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own weights stay as they are."""
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    arguments = tree_map(_widen, (state, args, kwargs))
    with _Widened():
        return torch.func.functional_call(model, *arguments)
