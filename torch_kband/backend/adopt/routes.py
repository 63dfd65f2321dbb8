"""Copies of the functions that lead to a mixer, which call its op instead. The originals stay as they are.

A copy shares its original's globals. Only the names that lead to a mixer are spelt differently in it, and these new
names are added to the module.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from torch_kband.backend.adopt.mixers import MIXERS, Function, as_op
from torch_kband.backend.ops.frames import is_tracing_for_kband

_PREFIX = "_kband_"


def route(owner: Any, name: str, above: tuple[Any, ...] = ()) -> Function | None:
    """What to call in the place of a module's function or a class's method. None if it leads to no mixer."""
    found = getattr(owner, name)
    if not (function := function_in(found)):
        return None
    mixer = MIXERS.get(name) or MIXERS.get(function.__qualname__)
    replacement = as_op(mixer, function) if mixer else _copy(function, above)
    if not replacement:
        return None

    def choose(*args: Any, **kwargs: Any) -> Any:
        current = getattr(owner, name)  # someone may have patched it since
        return (replacement if current is found and is_tracing_for_kband() else current)(*args, **kwargs)

    # Dynamo counts recompiles by code object.
    choose.__code__ = choose.__code__.replace()
    return functools.update_wrapper(choose, function, updated=())


def function_in(value: Any) -> FunctionType | None:
    """With the `kernels` package, transformers' functions are modules whose forward holds the function."""
    if isinstance(value, torch.nn.Module) and hasattr(value, "kernel_layer_name"):
        held = [x for x in map(_held, type(value).forward.__closure__ or ()) if isinstance(x, FunctionType)]
        return held[0] if len(held) == 1 else None
    return value if isinstance(value, FunctionType) else None


def _held(cell: CellType) -> Any:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents


def _copy(function: Any, above: tuple[Any, ...]) -> FunctionType | None:
    if not isinstance(function, FunctionType) or function in above:
        return None
    above, cells = (*above, function), function.__closure__ or ()
    inner = [_copy(_held(cell), above) for cell in cells]  # a decorator holds what it decorates
    routes = _routes_from(function, above)
    if not (routes or any(inner)):
        return None
    for name, target in routes.items():
        function.__globals__[_PREFIX + name] = target
    closure = tuple(CellType(new) if new else old for new, old in zip(inner, cells))
    copy = FunctionType(_respelt(function.__code__, routes), function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _routes_from(function: FunctionType, above: tuple[Any, ...]) -> dict[str, Function]:
    """To the mixers that it names, and through the functions of its own file."""
    scope = function.__globals__
    home = sys.modules.get(scope.get("__name__", ""))
    if home is None or vars(home) is not scope:
        return {}
    codes = list(_codes(function.__code__))
    names = [name for name in dict.fromkeys(name for code in codes for name in code.co_names) if name in scope]
    near = [name for name in names if name in MIXERS or getattr(scope[name], "__module__", None) == home.__name__]
    routes = {name: target for name in near if (target := route(home, name, above))}
    if routes:  # attributes have the same table of names, and must keep their spelling
        others = (x for code in codes for x in dis.get_instructions(code) if x.opname != "LOAD_GLOBAL")
        for name in {x.argval for x in others if x.opcode in dis.hasname}:
            routes.pop(name, None)
    return routes


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _respelt(code: CodeType, routes: dict[str, Function]) -> CodeType:
    return code.replace(
        co_names=tuple(_PREFIX + name if name in routes else name for name in code.co_names),
        co_consts=tuple(_respelt(x, routes) if isinstance(x, CodeType) else x for x in code.co_consts),
    )
