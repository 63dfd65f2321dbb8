"""The wrapper that `torch_kband.op` puts around a function."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling  # by name, or Dynamo guards in Python that our `torch` is the user's

_by_name: dict[str, tuple[Any, Any, Callable[..., Any]]] = {}


def mark(fn: Any, same_as: Any) -> Any:
    if is_dynamo_compiling():  # a function that is made while tracing has nothing to guard it by
        return fn
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(mark(fn.__func__, getattr(same_as, "__func__", same_as)))
    _check(fn, "the argument of torch_kband.op")
    if same_as is not None:
        _check(same_as, "same_as")
        same_as = same_as.__func__ if isinstance(same_as, staticmethod) else same_as
    if isinstance(fn, MethodType):  # it stays a method, so that a copy of its object gets its own
        if same_as is None or (isinstance(same_as, MethodType) and same_as.__self__ is fn.__self__):
            return MethodType(_wrap(fn.__func__, same_as and same_as.__func__), fn.__self__)
        return _wrap(fn, same_as)
    names = [_name_of(x) for x in (fn, same_as) if x is not None]
    if "" in names:
        return _wrap(fn, same_as)
    # Its own name still means the unmarked function, so pickle needs another one to find it by.
    name = "=".join(names)
    if _by_name.get(name, ())[:2] != (fn, same_as):
        wrapper = _wrap(fn, same_as)
        wrapper.__module__, wrapper.__qualname__ = __name__, name
        _by_name[name] = fn, same_as, wrapper
    return _by_name[name][2]


def __getattr__(name: str) -> Any:
    """Where pickle finds `op(fn)`, in any process."""
    if ":" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _by_name:
        return _by_name[name][2]
    fn, *twin = (pkgutil.resolve_name(part.replace("/", ".")) for part in name.split("="))
    return mark(fn, twin[0] if twin else None)


def is_wrapper(code: CodeType) -> bool:
    return code.co_filename == _wrap.__code__.co_filename and "same_as" in code.co_freevars


def _name_of(fn: Any) -> str:
    """Empty unless it is a module's function under its own name. Without dots, at which pickle would split it."""
    module, name = getattr(fn, "__module__", None) or "", getattr(fn, "__qualname__", "")
    is_there = name.isidentifier() and getattr(sys.modules.get(module), name, None) is fn
    return f"{module.replace('.', '/')}:{name}" if is_there else ""


def _check(fn: Any, role: str) -> None:
    if isinstance(fn, torch.nn.Module):
        raise TypeError(f"{role} must be a function, not a module: use its forward method")
    if isinstance(fn, type):
        raise TypeError(f"{role} must be a function, not the class {fn.__name__}: use one of its methods")
    if not callable(fn):
        raise TypeError(f"{role} must be a function, not {type(fn).__name__}")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{role} must return its result, so it cannot be a generator or a coroutine")


def _wrap(fn: Callable[..., Any], same_as: Callable[..., Any] | None) -> Callable[..., Any]:
    def marked(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return fn(*args, **kwargs)
        from torch_kband.backend.ops.capture import at_marked_call, comptime

        callee, twin, result = fn, same_as, None  # noqa: F841
        comptime(at_marked_call)  # under kband it may change `callee` and `result`: see ops/frames.py
        return result if callee is None else callee(*args, **kwargs)

    # Dynamo counts recompiles by code object, so each marked function gets its own.
    marked.__code__ = marked.__code__.replace(co_name=getattr(fn, "__name__", "marked"))
    return functools.update_wrapper(marked, fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
