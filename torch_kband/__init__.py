"""A torch.compile backend that derives verified Triton kernels from plain PyTorch formulas."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from torch_kband.warning import KbandWarning

if TYPE_CHECKING:
    from torch.nn import Module

    from torch_kband.backend.report import Report

__all__ = ["KbandWarning", "adopt", "explain", "op", "precompile"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Model = TypeVar("_Model", bound="Module")


def adopt(model: _Model, /, *, undo: bool = False) -> _Model:
    """Mark the linear-attention and state-space mixers of a transformers model as ops, in place, and return it.

    Only code compiled with kband changes. A `KbandWarning` names what was not recognised. `undo=True` takes it back.
    """
    from torch_kband.backend.adopt.models import adopt_model, release_model

    (release_model if undo else adopt_model)(model)
    return model


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Compile `fn` with kband, call it once on the arguments, and report what became of each region.

    If `fn` is compiled with kband already, its `mode`, `options` and `dynamic=True` apply.
    """
    # Imported here so that the processes that only compile kernels never load torch.
    from torch_kband.backend.entry import compile_of, explain_call

    given = compile_of(fn)
    return explain_call(fn, args, kwargs, given.mode, given.options, dynamic=given.dynamic)


def precompile(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Fill the cache for a call of `model` on the arguments, on all local GPUs, and report on each region.

    Call it as the model will run: with or without gradients, under its autocast, with changing sizes marked dynamic.
    If it is compiled with kband already, its `mode`, `options` and `dynamic=True` apply.
    """
    from torch_kband.backend.entry import compile_of
    from torch_kband.offline.calls import ModelCall
    from torch_kband.offline.run import precompile_here

    if not callable(model):
        raise TypeError(f"precompile takes a module or a function, not {type(model).__name__}")
    given = compile_of(model)
    call = ModelCall(model, args, kwargs, dynamic=given.dynamic)
    return precompile_here(lambda run: run(call), given.mode, given.options)


@overload
def op(fn: _Function, /, *, same_as: Callable[..., Any] | None = None) -> _Function: ...
@overload
def op(*, same_as: Callable[..., Any] | None = None) -> Callable[[_Function], _Function]: ...
def op(fn: Any = ..., /, *, same_as: Any = None) -> Any:
    """Mark a function or method, so that kband takes a call of it whole and Dynamo never unrolls its loop.

    With `same_as`, kband compiles that plain twin, which takes the same arguments, after checking it against `fn`.
    Outside kband `fn` runs as before.
    """
    from torch_kband.backend.marking import mark

    return (lambda later: mark(later, same_as)) if fn is ... else mark(fn, same_as)
