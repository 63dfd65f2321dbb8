"""Tensor layouts as expressions in a few free sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.symbols import Expr, Symbol
from torch_kband.kernel.runner import copy_into
from torch_kband.kernel.sized import Place
from torch_kband.region.family import Sizes
from torch_kband.region.graph import TensorSpec

_KEPT_SIZES = 4096


def values_of(sizes: Sequence[Any]) -> dict[Symbol, Any]:
    return {symbols.variable(number): size for number, size in enumerate(sizes)}


@dataclass(frozen=True)
class Form:
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    dtype: torch.dtype
    aligned: bool = True

    @staticmethod
    def of(spec: TensorSpec | torch.Tensor, aligned: bool = True) -> "Form":
        """Its numbers may be symbolic."""
        strides = spec.strides if isinstance(spec, TensorSpec) else spec.stride()
        return Form(tuple(map(symbols.expr_of, spec.shape)), tuple(map(symbols.expr_of, strides)), spec.dtype, aligned)

    @staticmethod
    def like(spec: TensorSpec, shape: Sequence[Expr]) -> "Form":
        """With its dimensions in the same order in memory, and with such gaps as lie between the parts of a whole."""
        strides, old, new = [symbols.expr_of(0)] * len(shape), 1, symbols.expr_of(1)
        for dim in sorted(range(len(shape)), key=lambda dim: (spec.strides[dim], spec.shape[dim])):
            if stride := spec.strides[dim]:
                strides[dim] = new * (1 if stride % old else stride // old)
                if spec.shape[dim] > 1:
                    old, new = stride * spec.shape[dim], strides[dim] * shape[dim]
        return Form(tuple(map(symbols.expr_of, shape)), tuple(strides), spec.dtype, spec.aligned)

    def replaced(self, values: Mapping[Symbol, Any]) -> "Form":
        shape, strides = (tuple(symbols.substituted(x, values) for x in part) for part in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def at(self, sizes: Sequence[Any]) -> TensorSpec:
        """The sizes may be symbolic."""
        values = values_of(sizes)
        evaluate = symbols.number_at if all(type(size) is int for size in sizes) else symbols.computed
        shape, strides = (tuple(evaluate(x, values) for x in part) for part in (self.shape, self.strides))
        return TensorSpec(shape, strides, self.dtype, self.aligned)


@dataclass(frozen=True)
class Results:
    """The layouts of an operator's results, which follow from some sizes of its inputs."""

    places: tuple[Place, ...]
    forms: tuple[Form, ...]

    def sizes_of(self, inputs: Sequence[torch.Tensor]) -> Sizes:
        return tuple(inputs[number].shape[dim] for number, dim in self.places)

    @cached_property
    def at(self) -> Callable[[Sizes], tuple[TensorSpec, ...]]:
        return lru_cache(_KEPT_SIZES)(lambda sizes: tuple(form.at(sizes) for form in self.forms))

    def empty(self, inputs: Sequence[torch.Tensor], devices: Sequence[torch.device]) -> list[torch.Tensor]:
        """For fake tensors too."""
        sizes = self.sizes_of(inputs)
        return [form.at(sizes).empty(device) for form, device in zip(self.forms, devices)]


def is_laid_out_as(spec: TensorSpec, other: TensorSpec) -> bool:
    strides = zip(spec.shape, spec.strides, other.strides)
    return (spec.shape, spec.dtype) == (other.shape, other.dtype) and all(n < 2 or a == b for n, a, b in strides)


def laid_out(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if tensor.stride() == spec.strides and not tensor.storage_offset():
        return tensor
    copy_into(result := spec.empty(tensor.device), tensor)
    return result
