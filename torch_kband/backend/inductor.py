"""Inductor, for everything that kband leaves."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch._inductor
from torch.fx import GraphModule


def inductor_options(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's mode and options as Inductor settings. Inductor itself refuses those it does not know."""
    known = torch._inductor.list_mode_options()
    if mode is not None and mode not in known:
        raise ValueError(f"mode must be one of {', '.join(known)}, not {mode!r}")
    merged = {**known[mode or "default"], **{name.replace("-", "_"): value for name, value in options.items()}}
    if unknown := sorted(set(merged) - set(torch._inductor.list_options())) if options else ():
        raise ValueError(f"neither kband nor Inductor has the option {unknown[0]!r}")
    return merged


def load_compiler() -> None:
    """A process pays over a second for this before its first compile, and can do so while it waits for a search."""
    with suppress(ImportError, AttributeError):  # private names, and only time depends on them
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._inductor.codecache").torch_key()


def compile_rest(module: GraphModule, arguments: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    if any(map(_is_padded_vector, arguments)):
        from torch_kband.backend.flat_sums import with_flat_sums

        options = with_flat_sums(options)
    return torch._inductor.compile(module, list(arguments), options)


def _is_padded_vector(x: Any) -> bool:
    """Such as a parameter of shape [1, 1, channels]."""
    return isinstance(x, torch.Tensor) and x.is_cuda and x.requires_grad and 0 < x.shape.count(1) == x.ndim - 1
