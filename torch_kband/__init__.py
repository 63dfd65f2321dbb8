"""A torch.compile backend that derives verified Triton kernels from plain PyTorch formulas."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_kband.backend.report import Report

__all__ = ["explain"]


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Compile `fn` with kband, call it once on the arguments, and report what became of each region."""
    # Imported here so that the processes that only compile kernels never load torch.
    from torch_kband.backend.entry import explain_call

    return explain_call(fn, args, kwargs)
