"""A launch plan with its sizes worked out for one region. It is plain data, which a process without torch can read."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch_kband.kernel.check import ELEMENT_TYPES, check_kernel, jit_functions, region_tensor_names
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.sizes import Layout, evaluate_size

if TYPE_CHECKING:
    from torch_kband.region.graph import Region

GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Argument:
    parameter: str
    type: str  # as in a Triton signature: "*bf16", "i32", "i64" or "constexpr"
    value: int  # for a pointer, the tensor's position among the inputs, outputs and buffers
    divisible: bool = False  # by 16

    @property
    def is_pointer(self) -> bool:
        return self.type.startswith("*")


@dataclass(frozen=True)
class Call:
    """One launch, with all that it takes to compile it."""

    source: str
    function: str
    grid: tuple[int, ...]  # always three sizes
    arguments: tuple[Argument, ...]
    warps: int
    stages: int
    max_registers: int | None


@dataclass(frozen=True)
class Scratch:
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_TYPES[self.dtype][1]


@dataclass(frozen=True)
class Binding:
    calls: tuple[Call, ...]  # without the launches whose grid is empty
    buffers: tuple[Scratch, ...]


def bind(kernel: Kernel, region: "Region") -> Binding:
    check_kernel(kernel, region)
    layouts: dict[str, Layout] = {}
    pointers: dict[str, tuple[str, bool]] = {}
    for name, spec in zip(region_tensor_names(region), (*region.inputs, *region.output_specs)):
        dtype = str(spec.dtype).removeprefix("torch.")
        if dtype not in ELEMENT_TYPES:
            raise KernelError(f"{name} has dtype {dtype}, which a kernel cannot take")
        layouts[name] = Layout(spec.shape, spec.strides)
        pointers[name] = (dtype, spec.aligned)
    buffers = []
    for buffer in kernel.buffers:
        shape = tuple(evaluate_size(text, layouts) for text in buffer.shape)
        if min(shape, default=0) < 0:
            raise KernelError(f"buffer {buffer.name} has the negative shape {shape}")
        layouts[buffer.name] = Layout.contiguous(shape)
        pointers[buffer.name] = (buffer.dtype, True)
        buffers.append(Scratch(buffer.name, shape, buffer.dtype))
    calls = [_bind_launch(kernel.source, launch, layouts, pointers) for launch in kernel.launches]
    return Binding(tuple(call for call in calls if 0 not in call.grid), tuple(buffers))


def _bind_launch(
    source: str, launch: Launch, layouts: dict[str, Layout], pointers: dict[str, tuple[str, bool]]
) -> Call:
    grid = (*(evaluate_size(text, layouts) for text in launch.grid), 1, 1)[:3]
    if not all(0 <= size <= limit for size, limit in zip(grid, GRID_LIMITS)):
        raise KernelError(f"{launch.function} has the grid {grid}, and a GPU takes at most {GRID_LIMITS}")
    arguments = []
    for parameter, text in zip(jit_functions(source)[launch.function], launch.arguments):
        if text in pointers:
            dtype, aligned = pointers[text]
            argument = Argument(parameter.name, "*" + ELEMENT_TYPES[dtype][0], list(pointers).index(text), aligned)
        elif parameter.constant:
            argument = Argument(parameter.name, "constexpr", evaluate_size(text, layouts))
        else:
            value = evaluate_size(text, layouts)
            width = "i32" if -(2**31) <= value < 2**31 and not parameter.wide else "i64"
            argument = Argument(parameter.name, width, value, parameter.specialised and value % 16 == 0)
        arguments.append(argument)
    return Call(source, launch.function, grid, tuple(arguments), launch.warps, launch.stages, launch.max_registers)
