"""Float64 results to measure errors against. Nothing here uses kband."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from benchmarks.cases import GROUP_OF, Case
from benchmarks.gradients import Step, as_leaves


class _WidenedCasts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            return args[0].double()
        if kwargs and kwargs.get("dtype") == torch.float32:
            kwargs = kwargs | {"dtype": torch.float64}
        return func(*args, **(kwargs or {}))


class _UnboundSteps(TorchFunctionMode):
    """Reads `x[:, t]` from one `unbind` of `x`. Each index would otherwise have a gradient as large as `x`."""

    def __init__(self) -> None:
        self._steps: dict[tuple[Tensor, int, int], tuple[Tensor, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].requires_grad and isinstance(args[1], tuple):
            x, index = args
            axis = len(list(takewhile(lambda part: isinstance(part, slice) and part == slice(None), index)))
            if axis < len(index) and type(index[axis]) is int:
                if (key := (x, x._version, axis)) not in self._steps:
                    self._steps[key] = x.unbind(axis)
                return self._steps[key][index[axis]][index[:axis] + index[axis + 1 :]]
        return func(*args, **(kwargs or {}))


def in_float64(fn: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _WidenedCasts():
            return fn(*(x.double() if x.is_floating_point() else x for x in inputs))
    finally:
        torch.set_default_dtype(previous)


def float64_result(case: Case) -> Any:
    """The eager function with its inputs, parameters and inner casts widened."""
    fn = copy.deepcopy(case.fn).double() if isinstance(case.fn, torch.nn.Module) else case.fn
    if case.size.backward:
        return _float64_step(case, fn)
    if GROUP_OF[case.name] not in ("attention", "softmax", "transformer"):
        return in_float64(fn, case.inputs)
    # One sequence at a time, so that the float64 score matrices fit. Only the sinks have no batch axis.
    sequences = ([x[b : b + 1] if x.ndim > 1 else x for x in case.inputs] for b in range(case.size.batch))
    return torch.cat([in_float64(fn, inputs) for inputs in sequences])


def _float64_step(case: Case, fn: Callable[..., Any]) -> tuple[Tensor, ...]:
    leaves = [x.detach().double().requires_grad_() if x.requires_grad else x for x in as_leaves(case.inputs)]
    if GROUP_OF[case.name] not in ("attention", "softmax"):
        with _UnboundSteps() if case.is_loop else nullcontext():
            return Step(lambda: in_float64(fn, leaves), leaves)()
    # The score matrices of one sequence are made again when the backward pass reaches it.
    sequences = ([x[b : b + 1] if x.ndim > 1 else x for x in leaves] for b in range(case.size.batch))
    return Step(lambda: torch.cat([checkpoint(in_float64, fn, x, use_reentrant=False) for x in sequences]), leaves)()


def relative_error(result: Any, truth: Any) -> float:
    """The norm of the difference over the norm of the truth, for the worst floating output."""
    pairs = zip(result, truth, strict=True) if isinstance(truth, tuple) else [(result, truth)]
    errors = []
    for got, wanted in pairs:
        if got.shape != wanted.shape:
            raise ValueError(f"the result has shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
        if wanted.is_floating_point():
            errors.append((got.double() - wanted).norm() / wanted.double().norm())
    return torch.stack(errors).max().item()


def float64_rows(case: Case, rows: Sequence[int]) -> Tensor:
    """Some output rows of a linear workload or of `forgetting`, in memory linear in the length."""
    q, k, v, *gates = (x.double() for x in case.inputs)
    outputs = []
    for row in rows:
        seen = slice(row + 1)
        weights = _row_weights(case.name, q[:, :, row], k[:, :, seen], *(gate[:, :, seen] for gate in gates))
        outputs.append((weights[..., None] * v[:, :, seen]).sum(2))
    return torch.stack(outputs, 2)


def _row_weights(name: str, query: Tensor, keys: Tensor, log_gate: Tensor | None = None) -> Tensor:
    if name == "normalized_linear":
        scores = ((F.elu(query[:, :, None]) + 1) * (F.elu(keys) + 1)).sum(-1)
        return scores / (scores.sum(-1, keepdim=True) + 1e-6)
    _, heads, length, dim = keys.shape
    scores = (query[:, :, None] * keys).sum(-1) * dim**-0.5
    if name in ("causal_linear", "cumsum_linear"):
        return scores
    if name == "retention":
        gamma = 1 - 2.0 ** (-5 - torch.arange(heads, dtype=keys.dtype, device=keys.device))
        return scores * gamma[:, None] ** torch.arange(length - 1, -1, -1, device=keys.device)
    if name in ("scalar_gated", "forgetting") and log_gate is not None:
        log_decay = log_gate.sum(-1, keepdim=True) - log_gate.cumsum(-1)
        return scores * log_decay.exp() if name == "scalar_gated" else (scores + log_decay).softmax(-1)
    raise ValueError(f"no row formula for {name}")
