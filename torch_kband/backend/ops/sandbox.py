"""Running a function on stand-ins for everything around it, so that no read and no side effect goes unseen.

Functions are copied with globals and closures of their own, containers are copied, and any other object is replaced by
one that asks `Reads` for each attribute. So the function depends on `Reads` and the given tensors alone.
"""

import builtins
import dis
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

import torch

from torch_kband.backend import marking
from torch_kband.backend.ops.reads import Kind, Path, Reads, Unfollowable

_OPEN_BUILTINS = (print, open, input, eval, exec, globals, vars, dir, id, breakpoint)
# The hidden function is traced without gradients and runs below autograd, where these would mislead it.
_MODE_NAMES = frozenset(
    {"requires_grad", "requires_grad_", "is_grad_enabled", "is_inference_mode_enabled", "grad", "grad_fn", "is_leaf"}
    | {"register_hook", "retain_grad", "backward", "data_ptr", "manual_seed", "initial_seed", "save", "load"}
    | {"set_default_dtype", "set_default_device", "set_float32_matmul_precision", "__class__", "__globals__"}
    | {"detach_"}
)
_NOT_FORWARDED = frozenset(
    {"__new__", "__init__", "__del__", "__getattribute__", "__getattr__", "__setattr__", "__delattr__", "__class__"}
    | {"__init_subclass__", "__class_getitem__", "__subclasshook__", "__repr__", "__torch_function__"}
)
_CHANGES = "it changes something outside itself"


class SideEffect(Unfollowable):
    pass


@lru_cache(maxsize=1024)
def _check_code(code: types.CodeType) -> None:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            raise SideEffect(f"{_CHANGES}: the global {instruction.argval}")
    if names := sorted(_MODE_NAMES.intersection(code.co_names)):
        raise Unfollowable(f"{code.co_name} uses {names[0]}")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _check_code(inner)


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any], importer: Callable[..., Any]) -> None:
        super().__init__(__builtins__={"__import__": importer})
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._look_up(name))


def is_sandboxed(frame: types.FrameType) -> bool:
    """Whether it runs the user's code, not a library's."""
    return type(frame.f_globals) is _Globals


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, types.CellType):
        return [holder.cell_contents]
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


class Sandbox:
    """For one call. `absent` supplies a tensor that was not known to be read."""

    def __init__(
        self, reads: Reads, tensors: Mapping[Path, Any], absent: Callable[[Path], torch.Tensor] | None = None
    ) -> None:
        self._reads, self._absent = reads, absent
        self._made: dict[Path, Any] = dict(tensors)
        self._paths: dict[int, Path] = {}  # of the stand-ins
        self._copies: list[tuple[Any, list[Any]]] = []
        self._refusal: Unfollowable | None = None

    def call(self, path: Path, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            result = self.value(path)(*args, **kwargs)
        finally:  # a side effect matters more than whatever else went wrong
            for holder, before in self._copies:
                if list(map(id, _contents(holder))) != list(map(id, before)):
                    raise SideEffect(f"{_CHANGES}: a {type(holder).__name__}")
            self._release()
        if self._refusal:
            raise self._refusal
        return result

    def _release(self) -> None:
        """Stand-ins form cycles, which would keep the call's tensors alive until the next collection."""
        for holder, _ in self._copies:
            if isinstance(holder, types.CellType):
                del holder.cell_contents
        self._made.clear()
        self._copies.clear()

    def value(self, path: Path) -> Any:
        if path not in self._made:
            self._reads.at(path)
            first = self._reads.first.get(path)
            self._made[path] = self._make(path) if first is None else self.value(first)
        return self._made[path]

    def _refuse(self, reason: str, kind: type[Unfollowable] = Unfollowable) -> NoReturn:
        self._refusal = kind(reason)  # in case a bare `except` swallows it
        raise self._refusal

    def _make(self, path: Path) -> Any:
        read = self._reads.at(path)
        match read.kind:
            case Kind.MISSING:
                raise AttributeError(path[-1])
            case Kind.CONSTANT:
                return self._constant(read.value)
            case Kind.TENSOR:
                return self._absent(path) if self._absent else self._refuse("it reads a tensor that is no argument")
            case Kind.SEQUENCE:
                cls, length = read.detail
                return self._watched(getattr(cls, "_make", cls)(self.value((*path, (n,))) for n in range(length)))
            case Kind.MAPPING:
                cls, keys = read.detail
                if keys and path[-1] in ("_backward_hooks", "_backward_pre_hooks"):
                    self._refuse("a module has backward hooks")
                return self._watched(cls((key, self.value((*path, (key,)))) for key in keys))
            case Kind.SET:
                return self._watched(read.detail[0](read.detail[1]))
            case Kind.FUNCTION:
                return self._function(path, read.detail)
            case Kind.METHOD:
                return types.MethodType(self.value((*path, "__func__")), self.value((*path, "__self__")))
            case Kind.PARTIAL:
                function, args, keywords = (self.value((*path, name)) for name in ("func", "args", "keywords"))
                return partial(function, *args, **keywords)
        stand_in = self._class(path, read.detail) if read.kind is Kind.CLASS else self._object(path, read.detail)
        self._paths[id(stand_in)] = path
        return stand_in

    def _watched(self, holder: Any) -> Any:
        self._copies.append((holder, _contents(holder)))
        return holder

    def _constant(self, value: Any) -> Any:
        if any(value is function for function in _OPEN_BUILTINS):
            self._refuse(f"it uses {value.__name__}")
        return self._type if value is type else self._super if value is super else value

    def _function(self, path: Path, code: types.CodeType) -> Any:
        if marking.is_wrapper(code):
            return self.value((*path, "__wrapped__"))
        _check_code(code)
        cells = tuple(types.CellType() for _ in code.co_freevars)
        names = _Globals(partial(self._global, path), self._import)
        function = self._made[path] = types.FunctionType(code, names, closure=cells)  # its closure may hold itself
        for number, cell in enumerate(cells):
            cell.cell_contents = self.value((*path, "__closure__", (number,), "cell_contents"))
            self._watched(cell)
        function.__defaults__ = self.value((*path, "__defaults__"))
        function.__kwdefaults__ = self.value((*path, "__kwdefaults__"))
        function.__dict__ = self.value((*path, "__dict__"))
        return function

    def _global(self, function: Path, name: str) -> Any:
        path = (*function, "__globals__", (name,))
        if self._reads.at(path).kind is not Kind.MISSING:
            return self.value(path)
        return self._constant(vars(builtins)[name])

    def _import(self, name: str, *rest: Any) -> Any:
        if name.partition(".")[0] not in ("torch", "math", "einops"):
            self._refuse(f"it imports {name}")
        return __import__(name, None, None, *rest[2:])

    def _stand_in(self, name: str, members: dict[str, Any]) -> Any:
        def change(_: Any, attribute: str, *value: Any) -> None:
            self._refuse(f"{_CHANGES}: {name}.{attribute}", SideEffect)

        return type(name, (), {**members, "__slots__": (), "__setattr__": change, "__delattr__": change})()

    def _class(self, path: Path, cls: type) -> Any:
        if issubclass(cls, torch.autograd.Function):
            return self._stand_in(cls.__name__, {"__getattr__": lambda *_: self._refuse(f"it calls {cls.__name__}")})
        members = {
            "__getattribute__": lambda _, name: type if name == "__class__" else self.value((*path, name)),
            "__call__": lambda *_, **__: self._refuse(f"it makes a {cls.__name__}"),
            "__instancecheck__": lambda _, x: isinstance(x, cls),
        }
        return self._stand_in(cls.__name__, members)

    def _object(self, path: Path, cls: type) -> Any:
        if any(base.__name__ == "KernelInterface" for base in cls.__mro__):
            self._refuse("it launches a Triton kernel")
        attributes: dict[str, Path] = {}

        def attribute(stand_in: Any, name: str) -> Any:
            if name == "__class__":
                return cls
            if name not in attributes:
                descriptor = inspect.getattr_static(cls, name, None)
                if type(descriptor) is property:
                    return self.value((*path, "__class__", name, "fget"))(stand_in)
                attributes[name] = (*path, name)
            return self.value(attributes[name])

        def variable(_: Any, name: str) -> Any:
            if self._reads.at((*path, (name,))).kind is Kind.MISSING:
                raise KeyError(name)
            return self.value((*path, (name,)))

        def forward(name: str) -> Callable[..., Any]:
            if cls is type(os.environ) and name == "__getitem__":  # one by one, since libraries keep setting others
                return variable
            if isinstance(getattr(cls, name), types.FunctionType):
                return lambda x, /, *args, **kwargs: self.value((*path, "__class__", name))(x, *args, **kwargs)
            what = next((step for step in reversed(path) if isinstance(step, str) and step[:2] != "__"), "")
            what = "a variable of its closure" if what == "cell_contents" else what
            label = path[-1][0] if isinstance(path[-1], tuple) and isinstance(path[-1][0], str) else what
            return lambda *_, **__: self._refuse(f"it uses {label or 'an argument'}, a {cls.__name__}")

        special = {name for base in cls.__mro__[:-1] for name, x in vars(base).items() if callable(x)}
        members = {name: forward(name) for name in special - _NOT_FORWARDED if name[:2] == name[-2:] == "__"}
        return self._stand_in(cls.__name__, {**members, "__getattribute__": attribute})

    def _type(self, value: Any) -> Any:
        return self.value((*self._paths[id(value)], "__class__")) if id(value) in self._paths else type(value)

    def _super(self, *given: Any) -> Any:
        frame = sys._getframe(1)
        after, instance = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        after = self._reads.at(self._paths[id(after)]).detail if id(after) in self._paths else after
        path, bases = self._paths[id(instance)], instance.__class__.__mro__

        def method(_: Any, name: str) -> Any:
            number = next(n for n in range(bases.index(after) + 1, len(bases)) if name in vars(bases[n]))
            if not isinstance(vars(bases[number])[name], types.FunctionType):
                self._refuse(f"super().{name} is no plain method")
            return types.MethodType(self.value((*path, "__class__", "__mro__", (number,), name)), instance)

        return self._stand_in("super", {"__getattribute__": method})
