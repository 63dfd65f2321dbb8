"""torch's scans as plain loops. By the time they are nodes, time runs forwards along the first dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch.utils._pytree import tree_leaves

Combine = Callable[..., Any]


def scan(
    combine: Combine, init: Sequence[torch.Tensor], xs: Sequence[torch.Tensor], additional_inputs: Sequence[Any]
) -> tuple[torch.Tensor | None, ...]:
    carries, rows = list(init), []
    for t in range(xs[0].shape[0]):
        results = tree_leaves(combine(*carries, *(x[t] for x in xs), *additional_inputs))
        carries = results[: len(init)]
        rows.append(results[len(init) :])
    return (*carries, *(None if column[0] is None else torch.stack(column) for column in zip(*rows)))


def associative_scan(
    combine: Combine, xs: Sequence[torch.Tensor], additional_inputs: Sequence[Any]
) -> tuple[torch.Tensor, ...]:
    """No identity of `combine` is known, so the first step is a reset. All steps are then the same code."""
    is_first = torch.arange(xs[0].shape[0], device=xs[0].device) == 0
    carries, rows = [x.new_zeros(x.shape[1:]) for x in xs], []
    for t in range(xs[0].shape[0]):
        elements = [x[t] for x in xs]
        combined = tree_leaves(combine(*carries, *elements, *additional_inputs))
        carries = [torch.where(is_first[t], element, value) for element, value in zip(elements, combined)]
        rows.append(carries)
    return tuple(torch.stack(column) for column in zip(*rows))


def by_halves(combine: Combine, xs: Sequence[torch.Tensor], additional_inputs: Sequence[Any]) -> list[torch.Tensor]:
    """`associative_scan` in torch's own order."""
    return generic_associative_scan(torch.vmap(lambda *rows: combine(*rows, *additional_inputs)), list(xs))
