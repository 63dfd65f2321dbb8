"""Whether a kernel is well formed, decided from its text without running any of it."""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.sizes import parse_size

if TYPE_CHECKING:
    from torch_kband.region.graph import Region

# For each torch dtype, by name: Triton's name and the size in bytes.
ELEMENT_TYPES = {
    "bool": ("u1", 1),
    "uint8": ("u8", 1),
    "int8": ("i8", 1),
    "int16": ("i16", 2),
    "int32": ("i32", 4),
    "int64": ("i64", 8),
    "float8_e4m3fn": ("fp8e4nv", 1),
    "float8_e5m2": ("fp8e5", 1),
    "float16": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "float32": ("fp32", 4),
    "float64": ("fp64", 8),
}
_REGION_TENSOR = re.compile(r"(in|out)(0|[1-9]\d*)")


@dataclass(frozen=True)
class Parameter:
    name: str
    constant: bool  # annotated tl.constexpr
    wide: bool = False  # annotated tl.int64
    specialised: bool = True  # not named in do_not_specialize, so a multiple of 16 gets a binary of its own


@lru_cache(maxsize=256)
def jit_functions(source: str) -> dict[str, tuple[Parameter, ...]]:
    """The parameters of each function under `@triton.jit`."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise KernelError(f"the source does not parse: {error}") from None
    functions = {}
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and any(map(_is_jit, node.decorator_list)):
            if node.args.vararg or node.args.kwarg or node.args.kwonlyargs or node.args.posonlyargs:
                raise KernelError(f"{node.name} must have plain parameters only")
            functions[node.name] = tuple(_parameter(arg, _unspecialised(node)) for arg in node.args.args)
    return functions


def region_tensor_names(region: "Region") -> list[str]:
    return [f"in{n}" for n in range(len(region.inputs))] + [f"out{n}" for n in range(len(region.outputs))]


def is_region_tensor(name: str) -> bool:
    return bool(_REGION_TENSOR.fullmatch(name))


def check_kernel(kernel: Kernel, region: "Region | None" = None) -> None:
    """Raise `KernelError` at the first flaw. Without a region, any `inN` or `outN` counts as known."""
    functions = jit_functions(kernel.source)
    if not kernel.launches:
        raise KernelError("the plan launches nothing")
    if region is None:
        texts = [text for launch in kernel.launches for text in (*launch.grid, *launch.arguments)]
        texts += [text for buffer in kernel.buffers for text in buffer.shape]
        known = {match.group() for text in texts for match in _REGION_TENSOR.finditer(str(text))}
    else:
        known = set(region_tensor_names(region))
    for buffer in kernel.buffers:
        if not buffer.name.isidentifier() or buffer.name in known or is_region_tensor(buffer.name):
            raise KernelError(f"the buffer name {buffer.name!r} is taken or is no identifier")
        if buffer.dtype not in ELEMENT_TYPES:
            raise KernelError(f"buffer {buffer.name} has dtype {buffer.dtype!r}; use one of {', '.join(ELEMENT_TYPES)}")
        for text in buffer.shape:
            _check_size(text, known)
        known.add(buffer.name)
    for launch in kernel.launches:
        if launch.function not in functions:
            raise KernelError(f"the plan launches {launch.function}, which is no @triton.jit function of the source")
        try:
            _check_launch(launch, functions[launch.function], known)
        except KernelError as error:
            raise KernelError(f"launch of {launch.function}: {error}") from None


def _check_launch(launch: Launch, parameters: tuple[Parameter, ...], known: Collection[str]) -> None:
    if len(launch.arguments) != len(parameters):
        raise KernelError(f"{len(launch.arguments)} arguments for {len(parameters)} parameters")
    if not 1 <= len(launch.grid) <= 3:
        raise KernelError(f"a grid has 1 to 3 dimensions, not {len(launch.grid)}")
    if launch.warps not in (1, 2, 4, 8, 16, 32):
        raise KernelError(f"warps must be a power of two up to 32, not {launch.warps}")
    if launch.stages < 1:
        raise KernelError(f"stages must be at least 1, not {launch.stages}")
    if launch.max_registers is not None and not 16 <= launch.max_registers <= 256:
        raise KernelError(f"max_registers must be from 16 to 256, not {launch.max_registers}")
    for text in launch.grid:
        _check_size(text, known)
    for parameter, text in zip(parameters, launch.arguments):
        if text not in known:
            _check_size(text, known)
        elif parameter.constant:
            raise KernelError(f"the tensor {text} is passed for the tl.constexpr parameter {parameter.name}")


def _check_size(text: str, known: Collection[str]) -> None:
    if not isinstance(text, str):
        raise KernelError(f"sizes are written as text, and {text!r} is not")
    if text.isidentifier() and text not in known:
        raise KernelError(f"{text!r} is an unknown tensor")
    for name in sorted(parse_size(text)[1]):
        if name not in known:
            raise KernelError(f"{text!r} names the unknown tensor {name!r}")


def _is_jit(decorator: ast.expr) -> bool:
    return ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator) in ("triton.jit", "jit")


def _unspecialised(function: ast.FunctionDef) -> set[object]:
    words = (word for call in function.decorator_list if isinstance(call, ast.Call) for word in call.keywords)
    listed = (node for word in words if word.arg == "do_not_specialize" for node in ast.walk(word.value))
    return {node.value for node in listed if isinstance(node, ast.Constant)}


def _parameter(node: ast.arg, unspecialised: Collection[object]) -> Parameter:
    annotation = ast.unparse(node.annotation) if node.annotation else ""
    return Parameter(node.arg, "constexpr" in annotation, annotation == "tl.int64", node.arg not in unspecialised)
