"""Telling an original that rounds badly from one that computes something else than its twin."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_kband.backend.ops.reads import Unfollowable
from torch_kband.backend.report import Kept
from torch_kband.region.graph import TensorSpec

Flat = Callable[..., Sequence[torch.Tensor]]


def beyond_rounding(compare: Callable[[Flat], None], original: Flat, results: Sequence[TensorSpec]) -> None:
    """Raises the `Kept` of `compare` only if the original fails in float64 too, or cannot run so.

    Chunking by hand subtracts sums of gates, which loses digits that the loop keeps.
    """

    def widened(*inputs: torch.Tensor) -> list[torch.Tensor]:
        own = {torch.float32, *(x.dtype for x in inputs if x.is_floating_point())}
        wide = [x.double() if x.dtype in own else x for x in inputs]
        with _InFloat64(own):
            outputs = original(*wide)
        return [x.to(spec.dtype) for x, spec in zip(outputs, results)]

    try:
        compare(original)
    except Kept:
        with suppress(Unfollowable, Exception):
            return compare(widened)
        raise


class _InFloat64(TorchDispatchMode):
    """A cast to any other dtype stays: it is part of what the function computes."""

    def __init__(self, dtypes: Collection[torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace not in ("aten", "prim"):
            raise Unfollowable("a kernel of its own may take float64 for another dtype")
        kwargs = kwargs or {}
        if kwargs.get("dtype") in self._dtypes:
            kwargs = kwargs | {"dtype": torch.float64}
        result = operator(*args, **kwargs)
        is_new = isinstance(result, torch.Tensor) and not (operator.is_view or operator._schema.is_mutable)
        return result.double() if is_new and result.dtype in self._dtypes else result
