"""Models from files: Python in KernelBench's convention, or a `torch.export` archive. Both are code, and they run."""

import ast
import itertools
import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_kband import files
from torch_kband.offline.calls import ModelCall
from torch_kband.offline.sizes import BadInput, Point
from torch_kband.offline.spread import tell

MOST_SOURCE_BYTES = 4 << 20
_modules = itertools.count()

Sizes = Mapping[str, int]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class ModelFile(Protocol):
    def check(self, sizes: Sizes) -> None:
        """Raises `BadInput` for a size that it does not have."""

    def model(self, sizes: Sizes, device: torch.device, train: bool) -> torch.nn.Module: ...

    def inputs(self, sizes: Sizes) -> Inputs: ...


def open_model(path: Path) -> ModelFile:
    """Raises `BadInput`."""
    kinds: dict[str, Callable[[Path], ModelFile]] = {".py": _PythonFile, ".pt2": _ExportedFile}
    try:
        if not path.is_file():
            raise BadInput(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
        if path.suffix.lower() not in kinds:
            raise BadInput(f"{path} is neither a .py file nor a .pt2 file from torch.export")
        return kinds[path.suffix.lower()](path)
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        # Not an error about another file, such as the weights that this one opens.
        is_own = isinstance(error, OSError) and error.filename in (str(path), os.path.abspath(path))
        cause = files.cause(error) if isinstance(error, OSError) and is_own else f"cannot be loaded: {in_words(error)}"
        raise BadInput(f"{path} {cause}") from None


def in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10) * 2)[0]:.600}"


def call_at(file: ModelFile, point: Point, device: torch.device, train: bool) -> ModelCall:
    model, inputs = file.model(point.tops, device, train), file.inputs(point.values)
    moved: dict[int, torch.Tensor] = {}  # a tensor that is passed twice stays one
    for x in _tensors(inputs):
        moved[id(x)] = x.detach().to(device).requires_grad_(x.requires_grad)
        vars(moved[id(x)]).update(vars(x))  # which holds the marks of `mark_dynamic`
    for name, other in point.others.items():
        varied = file.inputs({**point.values, name: other})
        pairs = zip(_tensors(inputs), _tensors(varied), strict=True)
        dims = [(x, dim) for x, y in pairs for dim, (a, b) in enumerate(zip(x.shape, y.shape)) if a != b]
        if not dims:
            raise BadInput(f"no input's shape follows {name}, so it cannot have a range")
        for x, dim in dims:
            torch._dynamo.mark_dynamic(moved[id(x)], dim)
        if _numbers(inputs) != _numbers(varied):
            tell(f"a Python number among the inputs follows {name}. A region that uses it will miss at other sizes")
    if train and not any(x.requires_grad for x in (*model.parameters(), *moved.values())):
        for x in moved.values():  # a bare function: the layers before it will want gradients
            x.requires_grad_(x.is_floating_point())
    args, kwargs = tree_map_only(torch.Tensor, lambda x: moved[id(x)], inputs)
    return ModelCall(model, args, kwargs, is_throwaway=True)


def _tensors(inputs: Inputs) -> list[torch.Tensor]:
    return [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]


def _numbers(inputs: Inputs) -> list[float]:
    return [x for x in tree_leaves(inputs) if isinstance(x, int | float)]


class _PythonFile:
    """Its sizes are the whole numbers that its top-level statements assign."""

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MOST_SOURCE_BYTES:
            raise BadInput(f"{path} is larger than {MOST_SOURCE_BYTES:,} bytes")
        self._path, self._folder = path.absolute(), os.getcwd()
        self._statements = ast.parse(path.read_bytes(), str(self._path)).body
        self._loaded: dict[frozenset[tuple[str, int]], ModuleType] = {}
        if str(self._path.parent) not in sys.path:
            sys.path.append(str(self._path.parent))  # last, so that its neighbours hide no library
        names = vars(self._module({}))
        if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if not callable(names.get(name))]:
            raise BadInput(f"{path} does not define {' or '.join(missing)}")
        self._sizes = [x for statement in self._statements for x in _assigned(statement) if type(names.get(x)) is int]

    def check(self, sizes: Sizes) -> None:
        if unknown := [name for name in sizes if name not in self._sizes]:
            known = ", ".join(dict.fromkeys(self._sizes)) or "none"
            raise BadInput(f"{self._path.name} assigns no whole number to {unknown[0]!r}; its sizes are: {known}")

    def model(self, sizes: Sizes, device: torch.device, train: bool) -> torch.nn.Module:
        module = self._module(sizes)
        with self._as_a_script():
            model = module.Model(*_listed(module.get_init_inputs(), "get_init_inputs"))
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"Model must be a torch.nn.Module, not {type(model).__name__}")
        return model.to(device).train(train)

    def inputs(self, sizes: Sizes) -> Inputs:
        module = self._module(sizes)
        with self._as_a_script():
            return _listed(module.get_inputs(), "get_inputs"), {}

    @contextmanager
    def _as_a_script(self) -> Iterator[None]:
        """It sees none of kband's arguments, and its change of folder does not move a relative KBAND_CACHE_DIR."""
        folder, arguments = os.getcwd(), sys.argv
        os.chdir(self._folder)
        sys.argv = [str(self._path)]
        try:
            yield
        finally:
            self._folder, sys.argv = os.getcwd(), arguments
            os.chdir(folder)

    def _module(self, sizes: Sizes) -> ModuleType:
        """Each size is set right after the file has set it, so that what the file computes from it follows."""
        if (key := frozenset(sizes.items())) not in self._loaded:
            body = []
            for statement in self._statements:
                body.append(statement)
                for name in sizes.keys() & _assigned(statement):
                    override = ast.Assign([ast.Name(name, ast.Store())], ast.Constant(sizes[name]))
                    body.append(ast.copy_location(override, statement))
            module = ModuleType(f"kband_model_{next(_modules)}")
            module.__file__, sys.modules[module.__name__] = str(self._path), module
            code = compile(ast.fix_missing_locations(ast.Module(body, [])), self._path, "exec", dont_inherit=True)
            self._folder = os.getcwd()
            with self._as_a_script():
                exec(code, vars(module))
            self._loaded[key] = module
        return self._loaded[key]


def _assigned(statement: ast.stmt) -> list[str]:
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _listed(values: Any, function: str) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise BadInput(f"{function}() must return a list, not {type(values).__name__}")
    return tuple(values)


class _ExportedFile:
    """Its sizes are the dimensions that were exported as dynamic, each named INPUT:DIMENSION."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise BadInput(f"{path} is not an archive from torch.export.save, or is cut short")
            file.seek(0)
            self._name, self._program = path.name, torch.export.load(file)
        if (examples := self._program.example_inputs) is None:
            raise BadInput(f"{path} was saved without example inputs")
        self._examples: Inputs = examples
        nodes = {node.name: node for node in self._program.graph.find_nodes(op="placeholder")}
        names = [x.arg.name for x in self._program.graph_signature.input_specs if x.kind.name == "USER_INPUT"]
        self._shapes: dict[int, list[Any]] = {}  # of each example, as expressions
        self._symbols: dict[str, Any] = {}
        self._traced: dict[Any, int] = {}
        for name, x in zip(names, tree_leaves(examples), strict=True):
            if isinstance(x, torch.Tensor):
                shape = [n.node.expr if isinstance(n, torch.SymInt) else n for n in nodes[name].meta["val"].shape]
                self._shapes[id(x)] = shape
                for dim, size in enumerate(shape):
                    if getattr(size, "is_Symbol", False):
                        self._symbols[f"{name}:{dim}"], self._traced[size] = size, x.shape[dim]

    def check(self, sizes: Sizes) -> None:
        for name, value in sizes.items():
            if name not in self._symbols:
                known = ", ".join(self._symbols) or "none"
                raise BadInput(f"{self._name} has no dynamic dimension {name!r}; its dynamic ones are: {known}")
            if twins := [x for x in sizes if x != name and self._symbols.get(x) == self._symbols[name]]:
                raise BadInput(f"{name} and {twins[0]} are one size in {self._name}; give only one of them")
            bounds = self._program.range_constraints[self._symbols[name]]
            if value > bounds.upper or 2 < bounds.lower > value:  # torch writes 2 where there is no least size
                raise BadInput(f"{self._name} was exported for {name} from {bounds.lower} to {bounds.upper}")

    def model(self, sizes: Sizes, device: torch.device, train: bool) -> torch.nn.Module:
        """It is in the mode in which it was exported."""
        from torch.export.passes import move_to_device_pass

        return move_to_device_pass(self._program, device).module()

    def inputs(self, sizes: Sizes) -> Inputs:
        values = self._traced | {self._symbols[name]: value for name, value in sizes.items()}

        def resized(example: torch.Tensor) -> torch.Tensor:
            x = example.detach()
            for dim, size in enumerate(self._shapes[id(example)]):
                wanted = size if isinstance(size, int) else size.subs(values)
                if getattr(wanted, "is_Integer", False) and wanted != x.shape[dim]:
                    # The example's own rows again and again, so that token numbers and gates stay valid.
                    x = x.index_select(dim, torch.arange(int(wanted), device=x.device) % x.shape[dim])
            if x.shape != example.shape and not example.is_contiguous():
                x = _laid_out_as(x, example)
            return x.requires_grad_(example.requires_grad)

        made = {id(x): resized(x) for x in _tensors(self._examples)}
        return tree_map_only(torch.Tensor, lambda x: made[id(x)], self._examples)


def _laid_out_as(x: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Strides are part of a region's key, so a transposed or expanded example stays so."""
    order = sorted(range(x.dim()), key=lambda dim: (-example.stride()[dim], example.shape[dim] == 1))
    distinct = x[tuple(slice(None if stride else 1) for stride in example.stride())]
    dense = torch.empty_permuted(distinct.shape, order, dtype=x.dtype, device=x.device).copy_(distinct)
    return dense if dense.shape == x.shape else dense.expand(x.shape)
