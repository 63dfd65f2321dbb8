"""How a function's Python code uses its sizes, in one run.

Each size, length and step number that it gets is a `Count`, and sums and products of these are too. Any other use of
one, such as a comparison or a remainder, is noted with its operands, and so are the plain numbers among the local
variables at each line.
"""

import dis
import math
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torch_kband.backend.ops.reads import Path
from torch_kband.backend.ops.sandbox import Sandbox, is_sandboxed


@dataclass(frozen=True)
class Run:
    # By the place in the code. A comparison of integers leaves their difference, and anything else a text.
    notes: dict[Any, list[int | str]] = field(default_factory=lambda: defaultdict(list))
    numbers: set[int] = field(default_factory=set)  # the magnitude of each integer and length that came into sight


_run: ContextVar[Run | None] = ContextVar("run", default=None)
_NEWEST = 2  # items of a list that are looked at after each line
_COUNTING = ("add", "sub", "mul")
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge")
_DECIDING = ("truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or", "xor")
_CONVERTING = ("int", "float", "abs", "hash", "repr", "format", "invert", "round")


def _note(*values: Any) -> None:
    _write(repr(_plain(values)))


def _write(note: int | str) -> None:
    if run := _run.get():
        frame: Any = sys._getframe(1)
        while frame.f_globals is globals():
            frame = frame.f_back
        code = frame.f_code
        run.notes[code.co_filename, code.co_firstlineno, code.co_name, frame.f_lasti].append(note)


def _see(value: Any) -> None:
    kind = type(value)
    if kind is int and (run := _run.get()):
        run.numbers.add(abs(value))
    elif kind is slice:
        _see((value.start, value.stop, value.step))
    elif kind in (str, bytes, range):
        _see(len(value))
    elif kind in (tuple, list, set, frozenset, dict, torch.Size):
        for item in (len(value), *value, *(value.values() if kind is dict else ())):
            _see(item)


class Count(int):
    def __new__(cls, value: int) -> "Count":
        _see(value)
        return super().__new__(cls, value)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0


class Real(float):
    """A plain float takes a `Count` on its right without asking it."""

    def __int__(self) -> int:
        _see(whole := float.__int__(self))
        return whole


class Shape(tuple[int, ...]):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Shape(part) if isinstance(index, slice) else part

    def numel(self) -> int:
        return math.prod(self)


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in (Count, Real):
        return int.__int__(value) if kind is Count else float.__float__(value)
    if kind in (tuple, list, Shape, torch.Size):
        return (torch.Size if kind is Shape else kind)(list(map(_plain, value)))
    if kind is slice:
        return slice(*_plain((value.start, value.stop, value.step)))
    return {key: _plain(item) for key, item in value.items()} if kind is dict else value


def _watched(value: Any) -> Any:
    return Count(value) if type(value) is int else _real(value)


def _real(value: Any) -> Any:
    return Real(value) if type(value) is float else value


def _binary(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(own: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = _plain((other, own) if is_reflected else (own, other))
        result = function(left, right)
        _see((left, right))
        if Count in (type(own), type(other)):
            if name in _COMPARING and type(left - right) is int:
                _write(left - right)
            elif name not in _COUNTING or type(result) is not int:
                _note(left, right)
            elif result < 0:  # as an index it counts from the other end
                _note(result)
        return _watched(result)

    return method


def _converting(name: str) -> Callable[..., Any]:
    def method(own: Count, *rest: Any) -> Any:
        _note(own)
        return getattr(_plain(own), f"__{name}__")(*rest)

    return method


for _name in (*_COUNTING, *_COMPARING, *_DECIDING):
    for _kind in (Count, Real):
        setattr(_kind, f"__{_name}__", _binary(_name, False))
        if _name not in _COMPARING:
            setattr(_kind, f"__r{_name}__", _binary(_name, True))
for _name in _CONVERTING:
    setattr(Count, f"__{_name}__", _converting(_name))


class _Steps:
    def __init__(self, *bounds: Any) -> None:
        self._range = range(*_plain(bounds))
        _see(_plain(bounds))

    def __iter__(self) -> Iterator[int]:
        return map(Count, self._range)

    def __reversed__(self) -> Iterator[int]:
        return map(Count, reversed(self._range))

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, index: Any) -> Any:
        part = self._range[index]
        return _Steps(part.start, part.stop, part.step) if isinstance(part, range) else Count(part)


def _enumerate(items: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    return ((Count(number), item) for number, item in enumerate(items, start))


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    """For one that reads its arguments without asking them."""

    def noted(*args: Any, **kwargs: Any) -> Any:
        _note(*(x for x in args if isinstance(x, int | tuple)))
        return _watched(function(*args, **kwargs))

    return noted


_BUILTINS: dict[int, Any] = {
    id(range): _Steps,
    id(enumerate): _enumerate,
    id(len): lambda x: Count(len(x)),
    id(sum): lambda *args: _watched(sum(*args)),
    id(float): _noting(float),
}


def _with_reals(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.replace(co_consts=_with_reals(value.co_consts))
    return tuple(map(_with_reals, value)) if type(value) is tuple else _real(value)


class WatchedSandbox(Sandbox):
    def value(self, path: Path) -> Any:
        _see(value := super().value(path))
        return _watched(value)

    def _constant(self, value: Any) -> Any:
        is_numeric = getattr(value, "__module__", None) == "math" or type(value).__name__ == "ufunc"
        if is_numeric and value is not math.prod:
            return _noting(value)
        return _BUILTINS.get(id(value)) or super()._constant(value)

    def _function(self, path: Path, code: types.CodeType) -> Any:
        return super()._function(path, _with_reals(code))

    def _import(self, name: str, *rest: Any) -> Any:
        if name == "math":
            self._refuse("it imports math where it is not watched")
        return super()._import(name, *rest)

    def call(self, *args: Any) -> Any:
        with _SizesCounted():
            return super().call(*args)


class _SizesCounted(TorchFunctionMode):
    """Libraries get plain numbers. What they make of them shows in the calls that they make."""

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _plain((args, kwargs or {}))
        result, caller = function(*args, **kwargs), sys._getframe(1)
        _see((args, kwargs, [x.shape for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]))
        while caller.f_code.co_name == "__torch_function__" and caller.f_back:
            caller = caller.f_back
        if not is_sandboxed(caller):
            return result
        is_shape = isinstance(result, tuple) and all(type(x) is int for x in result)
        return Shape(map(Count, result)) if is_shape else _watched(result)


def _counters(value: Any, depth: int = 2) -> list[Any]:
    kind = type(value)
    if kind in (int, float, Real):
        return [_plain(value)]
    items = list(value.values()) if kind is dict else value[-_NEWEST:] if kind in (list, tuple) else ()
    return [x for item in items for x in _counters(item, depth - 1)] if depth else []


@lru_cache(maxsize=1024)
def _constants(code: types.CodeType) -> tuple[Any, ...]:
    """Without the docstring."""
    return tuple(x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))


@contextmanager
def watching() -> Iterator[Run]:
    """Around a call in a `WatchedSandbox`."""
    run = Run()

    def on_call(frame: types.FrameType, *_: Any) -> Any:
        if not is_sandboxed(frame):
            return None
        _see(_constants(frame.f_code))
        return on_line

    def on_line(frame: types.FrameType, event: str, _: Any) -> Any:
        code, counters = frame.f_code, [x for value in frame.f_locals.values() for x in _counters(value)]
        run.notes[code.co_filename, code.co_firstlineno, code.co_name, event, frame.f_lineno].append(repr(counters))
        _see(counters)
        return on_line

    token, tracer = _run.set(run), sys.gettrace()
    sys.settrace(on_call)
    try:
        yield run
    finally:
        sys.settrace(tracer)
        _run.reset(token)
