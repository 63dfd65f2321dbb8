"""Workloads by name, and their inputs at a size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.transformer import Transformer

GROUPS = {
    "attention": list(workloads.ATTENTION),
    "softmax": list(workloads.SOFTMAX),
    "transformer": ["transformer"],
    "recurrence": list(workloads.RECURRENCE),
    "dense": list(workloads.DENSE),
    "quantized": list(workloads.QUANTIZED),
    "irregular": list(workloads.IRREGULAR),
}
GROUP_OF = {name: group for group, names in GROUPS.items() for name in names}
LINEAR = ("causal_linear", "normalized_linear", "cumsum_linear", "retention", "scalar_gated")
VECTOR_STATE = ["selective_scan", "gated_unit", "stabilized_average", "independent_rnn"]
MATRIX_STATE = [name for name in GROUPS["recurrence"] if name not in VECTOR_STATE]
LARGE_PRODUCTS = ["swiglu", "norm_linear_gelu", "low_rank_adapter", "linear_cross_entropy"]
SELECTIONS = GROUPS | {"matrix_state": MATRIX_STATE, "vector_state": VECTOR_STATE, "large_products": LARGE_PRODUCTS}
# As torch.compile gets them. The timing captures a CUDA graph of its own, which cannot hold Inductor's.
MODES = {"default": None, "max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Size:
    batch: int = 4
    heads: int = 16
    time: int = 4096
    dim: int = 64
    dtype: str = "bfloat16"
    device: str = "cuda"
    backward: bool = False  # a call is the forward pass and then the backward pass
    mode: str = "default"  # of kband and Inductor

    def __str__(self) -> str:
        parts = [f"{self.batch}x{self.heads}x{self.time}x{self.dim}", self.dtype, self.device]
        return "-".join(parts + ["backward"] * self.backward + [self.mode] * (self.mode != "default"))


@dataclass(frozen=True)
class Case:
    name: str
    size: Size
    fn: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]

    @property
    def is_loop(self) -> bool:
        return GROUP_OF[self.name] == "recurrence"

    @property
    def is_long_loop(self) -> bool:
        """Eager launches several kernels for every token, so each call of it counts."""
        return self.is_loop and self.size.time > 1


def expand_names(names: Iterable[str]) -> list[str]:
    """The workloads that these workload and group names stand for, each once."""
    chosen = [name for given in names for name in SELECTIONS.get(given, [given])]
    if unknown := [name for name in chosen if name not in GROUP_OF]:
        known = f"groups: {', '.join(SELECTIONS)}\nworkloads: {', '.join(GROUP_OF)}"
        raise ValueError(f"unknown workload: {', '.join(unknown)}\n{known}")
    return list(dict.fromkeys(chosen))


def build_case(name: str, size: Size) -> Case:
    """The same values in every process."""
    torch.manual_seed(0)
    dtype = getattr(torch, size.dtype)
    if name == "transformer":
        with torch.device(size.device):
            model = Transformer(heads=size.heads, dim=size.dim).to(dtype).requires_grad_(False)
            return Case(name, size, model, (torch.randn(size.batch, size.time, size.heads * size.dim, dtype=dtype),))
    fn = workloads.ALL[name]
    inputs = workloads.make_inputs(fn, size.batch, size.heads, size.time, size.dim, dtype, size.device)
    return Case(name, size, fn, inputs)
