"""One call of a model, compiled and reported on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_kband.backend.entry import explain_call
from torch_kband.backend.report import Report


@dataclass(frozen=True)
class ModelCall:
    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_throwaway: bool = False  # the model and its inputs were made for this call alone
    dynamic: bool = False  # as for `torch.compile`

    def report(self, mode: str | None, /, **options: Any) -> Report:
        with leaving_no_trace(self.model):
            return explain_call(self.model, self.args, self.kwargs, mode, options, self.is_throwaway, self.dynamic)


Run = Callable[[ModelCall], Report]
# Hands each of its calls to the function, and joins the reports. It may be asked more than once.
Calls = Callable[[Run], Report]


@contextmanager
def leaving_no_trace(model: Any) -> Iterator[None]:
    """A call that only serves to compile must not move running statistics or the random numbers of a training run."""
    owners = model.modules() if isinstance(model, torch.nn.Module) else ()
    buffers = [(owner, *named) for owner in owners for named in owner.named_buffers(recurse=False)]
    copies = [None if torch.nn.parameter.is_lazy(x) else x.detach().to("cpu", copy=True) for _, _, x in buffers]
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        for (owner, name, buffer), copy in zip(buffers, copies):
            setattr(owner, name, buffer)
            if copy is not None and copy.shape == buffer.shape and not _is_same(copy, buffer.detach().cpu()):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(copy)


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """An unchanged buffer is not written to: it may be expanded, or be saved for a backward pass."""
    return one.layout != torch.strided or bool(((one == other) | ((one != one) & (other != other))).all())
