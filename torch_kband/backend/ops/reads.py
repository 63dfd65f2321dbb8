"""What a function read from the objects around it, each read by its path, and whether all of it still holds."""

import enum
import numbers
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import torch

MOST_READS = 4096  # each is checked again at every call
MISSING = object()
_ABSENCES = (AttributeError, LookupError, ValueError)  # the last from an empty cell

# A name is an attribute, and a key in a tuple of one is an item.
Path = tuple[str | tuple[Any], ...]

_LIBRARIES = frozenset(
    {"torch", "builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools"}
    | {"collections", "contextlib", "typing", "einops"}
)
_VALUES = (
    *(type(None), type(...), numbers.Number, str, bytes, range, enum.Enum, types.MethodDescriptorType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    *(torch.no_grad, torch.enable_grad, torch.inference_mode, torch.autocast),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket),
)


class Unfollowable(BaseException):
    """Why a function cannot be hidden from Dynamo. It passes the function's own `except Exception`."""


class Kind(enum.Enum):
    MISSING = enum.auto()
    CONSTANT = enum.auto()
    TENSOR = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    SET = enum.auto()
    FUNCTION = enum.auto()
    METHOD = enum.auto()
    PARTIAL = enum.auto()
    CLASS = enum.auto()
    OBJECT = enum.auto()
    SCOPE = enum.auto()  # a function's globals, of which only single names matter


@dataclass(frozen=True)
class Read:
    """All that can be learnt of a value without a further read."""

    kind: Kind
    detail: Any = None
    value: Any = field(default=None, compare=False)  # of a constant


def _in_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_constant(value: Any) -> bool:
    """Plain values, and library code, which is trusted to depend on its arguments and torch's modes alone."""
    if isinstance(value, _VALUES) or type(value) is object or type(value).__name__ == "ufunc":
        return True
    if isinstance(value, types.FunctionType):  # a decorator's closure may hold anything
        is_closure = "<locals>" in value.__qualname__ or not _in_library(value.__module__)
        return _in_library(value.__globals__.get("__name__")) and not is_closure
    if isinstance(value, types.BuiltinFunctionType):
        return _in_library(value.__module__)
    if isinstance(value, types.MethodType):
        return isinstance(value.__self__, _VALUES) and is_constant(value.__func__)
    if isinstance(value, slice):
        return all(map(is_constant, (value.start, value.stop, value.step)))
    return isinstance(value, type) and (_in_library(value.__module__) or is_record(value))


def is_record(cls: type) -> bool:
    """Whether it is a named tuple with no code of its own."""
    own = (x for base in cls.__mro__[:-2] for name, x in vars(base).items() if not name.startswith("_"))
    is_named = issubclass(cls, tuple) and hasattr(cls, "_make")
    return is_named and not any(callable(x) or isinstance(x, property) for x in own)


def summary(value: Any) -> Read:
    cls = type(value)
    if value is MISSING:
        return Read(Kind.MISSING)
    if isinstance(value, torch.Tensor):
        return Read(Kind.TENSOR)
    if is_constant(value):
        # As text, NaN equals itself and the two zeros differ.
        return Read(Kind.CONSTANT, (cls, repr(value) if isinstance(value, float | complex) else value), value)
    if cls in (list, tuple) or (isinstance(value, tuple) and is_record(cls)):
        return Read(Kind.SEQUENCE, (cls, len(value)))
    if cls in (dict, OrderedDict) and all(map(is_constant, value)):
        return Read(Kind.MAPPING, (cls, tuple(value)))
    if cls in (set, frozenset) and all(map(is_constant, value)):
        return Read(Kind.SET, (cls, tuple(value)))
    if cls is types.FunctionType:
        return Read(Kind.FUNCTION, value.__code__)
    if cls in (types.MethodType, partial):
        return Read(Kind.PARTIAL if cls is partial else Kind.METHOD, cls)
    return Read(Kind.CLASS, value) if isinstance(value, type) else Read(Kind.OBJECT, cls)


def _getter(step: str | tuple[Any]) -> Callable[[Any], Any]:
    if not isinstance(step, str):
        return itemgetter(step[0])
    return attrgetter(step) if "." not in step else lambda owner: getattr(owner, step)


def _follow(owner: Any, step: str | tuple[Any]) -> Any:
    try:
        return _getter(step)(owner)
    except _ABSENCES:
        return MISSING


def _held(value: Any) -> Callable[[], Any]:
    """Weakly where it can be, so that compiled code does not keep a model alive."""
    try:
        return weakref.WeakMethod(value) if isinstance(value, types.MethodType) else weakref.ref(value)
    except TypeError:
        return lambda: value


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, types.MethodType) and one == other)


class Reads:
    """It records new reads until it is closed. After that it holds no tensor and no module."""

    def __init__(self, root: Any) -> None:
        self.found: dict[Path, Read] = {(): summary(root)}  # an owner comes before what was read from it
        self.first: dict[Path, Path] = {}  # where an object that was met again was met first
        self.pinned: dict[Path, Callable[[], Any]] = {}  # these must stay the very same objects
        self.real: dict[Path, Any] = {(): root}
        self._paths: dict[int, Path] = {}

    @property
    def tensors(self) -> list[Path]:
        return [path for path, read in self.found.items() if read.kind is Kind.TENSOR]

    def at(self, path: Path) -> Read:
        if path in self.found:
            return self.found[path]
        if not self.real:
            raise Unfollowable(f"it reads {path[-1]}, which it did not read when it was traced")
        if len(self.found) >= MOST_READS:
            raise Unfollowable(f"it reads more than {MOST_READS} values")
        self.at(path[:-1])
        value = self.real[path] = _follow(self.real[path[:-1]], path[-1])
        read = self.found[path] = Read(Kind.SCOPE) if path[-1] == "__globals__" else summary(value)
        if read.kind is Kind.TENSOR and value is not _follow(self.real[path[:-1]], path[-1]):
            raise Unfollowable(f"the tensor {path[-1]} is made anew whenever it is read")
        has_identity = read.kind in (Kind.FUNCTION, Kind.CLASS, Kind.OBJECT)
        if has_identity and (first := self._paths.setdefault(id(value), path)) != path:
            self.first[path] = first
        return read

    def pin(self, path: Path) -> None:
        self.at(path)
        self.pinned[path] = _held(self.real[path])

    def close(self) -> None:
        self.real, self._paths = {}, {}

    def read_again(self, value: Any, start: Path = ()) -> dict[Path, Any] | None:
        """The values at `start` and below it, with `value` standing there now. None if any read would differ."""
        checklist = Checklist(self, start)
        values = checklist.values(value)
        return None if values is None else dict(zip(checklist.paths, values))


class Checklist:
    """The reads at one path and below it, laid out to be checked at every call of the compiled code."""

    def __init__(self, reads: Reads, start: Path) -> None:
        self.paths = [path for path in reads.found if path[: len(start)] == start]
        numbers = {path: number for number, path in enumerate(self.paths)}
        self._root = _test(reads.found[start])
        self._steps = [(numbers[x[:-1]], _getter(x[-1]), _test(reads.found[x])) for x in self.paths[1:]]
        self._equal = [(numbers[x], numbers[y]) for x, y in reads.first.items() if x in numbers and y in numbers]
        self._pinned = [(numbers[path], real) for path, real in reads.pinned.items() if path in numbers]

    def values(self, root: Any) -> list[Any] | None:
        if not self._root(root):
            return None
        values = [root]
        for owner, get, test in self._steps:
            try:
                value = get(values[owner])
            except _ABSENCES:
                value = MISSING
            if not test(value):
                return None
            values.append(value)
        if any(values[one] is not values[other] for one, other in self._equal):
            return None
        return values if all(_is_same(real(), values[number]) for number, real in self._pinned) else None

    def holds(self, root: Any) -> bool:
        return self.values(root) is not None


def _test(read: Read) -> Callable[[Any], bool]:
    """Whether a value has this summary, without making one where nothing has changed."""
    value, detail = read.value, read.detail
    match read.kind:
        case Kind.SCOPE:
            return lambda _: True
        case Kind.MISSING:
            return lambda x: x is MISSING
        case Kind.TENSOR:
            return lambda x: isinstance(x, torch.Tensor)
        case Kind.CONSTANT:
            return lambda x: x is value or summary(x) == read
        case Kind.SEQUENCE:
            return lambda x: type(x) is detail[0] and len(x) == detail[1]
        case Kind.MAPPING | Kind.SET:
            return lambda x: type(x) is detail[0] and tuple(x) == detail[1]
        case Kind.FUNCTION:
            return lambda x: type(x) is types.FunctionType and x.__code__ is detail
        case Kind.CLASS:
            return lambda x: x is detail
    return lambda x: type(x) is detail
