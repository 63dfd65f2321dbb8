"""The user's jit functions, with all that they name, as the source of one kernel file."""

import ast
import inspect
import math
import textwrap
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import KernelInterface

from torch_kband.backend.ops.reads import MISSING, Path, Reads, Unfollowable
from torch_kband.kernel import vocabulary
from torch_kband.kernel.allowlist import assigned_names

_MODULES = {"tl": tl, "tl.math": tl.math, "libdevice": libdevice, "cuda_libdevice": cuda_libdevice, "triton": triton}
_IMPORTS = {
    "libdevice": "from triton.language.extra import libdevice",
    "cuda_libdevice": "from triton.language.extra.cuda import libdevice as cuda_libdevice",
}
_RESERVED = {"plan", "tune", *_MODULES, *vocabulary.BUILTINS}


def unique(name: str, taken: Collection[str]) -> str:
    return next(x for number in range(len(taken) + 1) if (x := f"{name}_{number + 1}" if number else name) not in taken)


def tree_of(kernel: Any) -> ast.FunctionDef:
    # `src` is what Triton compiles, even if the file has changed since. Under TRITON_INTERPRET there is none.
    node = ast.parse(getattr(kernel, "src", None) or textwrap.dedent(inspect.getsource(kernel.fn))).body[0]
    assert isinstance(node, ast.FunctionDef)
    return node


def is_constexpr(parameter: inspect.Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)


def annotated_dtype(parameter: inspect.Parameter) -> str | None:
    """The type that Triton gives a number for this parameter, whatever its value."""
    annotation = parameter.annotation
    if isinstance(annotation, str | type):
        name = annotation.rpartition(".")[2] if isinstance(annotation, str) else annotation.__name__
        name = {"float": "float32", "bool": "int1"}.get(name, name)
        if name not in vocabulary.DTYPES and name[-1:].isdigit():
            raise Unfollowable(f"the parameter {parameter.name} is annotated with the text {annotation!r}")
        annotation = getattr(tl, name) if name in vocabulary.DTYPES else None
    return _in_triton(annotation) if type(annotation) is tl.dtype else None


def _in_triton(value: Any) -> str | None:
    """How a kernel file spells one of Triton's own modules, functions and dtypes."""
    if isinstance(value, tl.dtype):
        return next((f"tl.{name}" for name in sorted(vocabulary.DTYPES) if getattr(tl, name, None) == value), None)
    name = str(getattr(value, "__name__", ""))
    for spelling, module in _MODULES.items():
        if value is module:
            return spelling
    return next((f"{spelling}.{name}" for spelling, x in _MODULES.items() if vars(x).get(name, MISSING) is value), None)


class Source:
    """Whatever it reads of the user's modules goes through `reads`, so that it is guarded."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._names: dict[Any, str] = {}
        self._constants: list[str] = []
        self._functions: list[str] = []

    @property
    def names(self) -> set[str]:
        return {*self._names.values(), *_RESERVED}

    @property
    def text(self) -> str:
        code = "\n\n\n".join(filter(None, ["\n".join(self._constants), *self._functions]))
        used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
        imports = ["import triton", "import triton.language as tl", *(x for n, x in _IMPORTS.items() if n in used)]
        return "\n".join(imports) + "\n\n\n" + code

    def add(self, name: str, definition: str) -> str:
        """A function of kband's own, whose definition has `{}` for its name."""
        if definition not in self._names:
            self._names[definition] = unique(name, self.names)
            self._functions.append(definition.format(self._names[definition]))
        return self._names[definition]

    def function(self, path: Path, baked: Mapping[str, str] = {}, shifts: Mapping[str, int] = {}) -> str:
        """The name of a copy in which `baked` statements replace their parameters, and pointers start further on."""
        self._reads.pin(path)
        kernel = self._reads.real[path]
        key = (id(kernel), *baked.items(), *shifts.items())
        if key in self._names:
            return self._names[key]
        if not inspect.isfunction(kernel.fn):
            raise Unfollowable("a jit function names a kernel that is tuned or has heuristics")
        node = tree_of(kernel)
        node.name = self._names[key] = unique(node.name, self.names)
        parameters = inspect.signature(kernel.fn).parameters
        if len(parameters) != len(node.args.args):
            raise Unfollowable(f"{node.name} has parameters that are not plain")
        resolver = _Resolver(self, self._reads, (*path, "fn"), assigned_names(node) | set(parameters))
        start = ast.parse("\n".join([*baked.values(), *(f"{name} += {shift}" for name, shift in shifts.items())]))
        node.body = [*start.body, *map(resolver.visit, node.body)]
        kept = [x for x in parameters.values() if x.name not in baked]
        node.args.args = [ast.arg(x.name, ast.Name("tl.constexpr") if is_constexpr(x) else None) for x in kept]
        node.args.defaults = [ast.Name(self.literal(x.default)) for x in kept if x.default is not x.empty]
        node.decorator_list = [ast.Name("triton.jit" + "(noinline=True)" * bool(getattr(kernel, "noinline", False)))]
        node.returns = None
        self._functions.append(ast.unparse(node))
        return node.name

    def literal(self, value: Any) -> str:
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
        if value is None or type(value) in (bool, str):
            return repr(value)
        if isinstance(value, int):
            return repr(int(value))
        if spelling := _in_triton(value):
            return spelling
        raise Unfollowable(f"a kernel gets a {type(value).__name__}, which a kernel file cannot hold")

    def named(self, path: Path, name: str) -> str:
        """What stands for a global of the user's."""
        value = self._reads.real[path]
        if spelling := _in_triton(value):
            self._reads.pin(path)
            return spelling
        if isinstance(value, KernelInterface):
            return self.function(path)
        if isinstance(value, tl.constexpr):
            self._reads.at((*path, "value"))
        key = (name, self.literal(value))
        if key not in self._names:
            self._names[key] = unique(name, self.names)
            self._constants.append(f"{self._names[key]} = tl.constexpr({key[1]})")
        return self._names[key]


class _Resolver(ast.NodeTransformer):
    """Respells each name that one function takes from around it."""

    def __init__(self, source: Source, reads: Reads, function: Path, own: set[str]) -> None:
        self._source, self._reads, self._function, self._own = source, reads, function, own
        self._cells = reads.at(function).detail.co_freevars

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._respelt(node, node.id) or node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._respelt(node, node.attr) or self.generic_visit(node)

    def _respelt(self, node: ast.expr, name: str) -> ast.AST | None:
        if (path := self._path(node)) is None:
            return None
        spelling = self._source.named(path, name)
        if spelling in self._own:
            raise Unfollowable(f"{spelling} names both a variable and a global")
        return ast.Name(spelling)

    def _path(self, node: ast.expr) -> Path | None:
        path: Path
        if isinstance(node, ast.Name) and node.id in self._cells:
            path = (*self._function, "__closure__", (self._cells.index(node.id),), "cell_contents")
        elif isinstance(node, ast.Name) and node.id not in self._own:
            path = (*self._function, "__globals__", (node.id,))
        elif isinstance(node, ast.Attribute) and (owner := self._path(node.value)):
            if not isinstance(self._reads.real[owner], ModuleType) or _in_triton(self._reads.real[owner]):
                return None
            path = (*owner, node.attr)
        else:
            return None
        self._reads.at(path)
        return None if self._reads.real[path] is MISSING else path
