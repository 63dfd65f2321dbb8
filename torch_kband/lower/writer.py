"""One Triton function in the making, and the kernel that collects such functions with their launch plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from torch_kband.formula.nodes import Expr, Index, Output, Tensor
from torch_kband.kernel.plan import Buffer, Kernel, Launch
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.region.graph import dtype_name
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.passes import Cost, remove_dead_code
from torch_kband.tile.printer import triton_source
from torch_kband.tile.program import AT_RUN_TIME, Function, Value, statements


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def tile_size(extent: int) -> int:
    """The least size that covers the extent and that a matrix product accepts."""
    return max(16, 1 << (extent - 1).bit_length())


def stage_indices(stage: Output) -> list[Index]:
    return [index for index in stage.target.indices if isinstance(index, Index)]


@dataclass
class KernelDraft:
    arithmetic: Arithmetic
    functions: list[Function] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    sizes: dict[Index, str] = field(default_factory=dict)
    inner_schedules: list[Schedule] = field(default_factory=list)
    imposed: Sequence[Schedule] = ()  # the inner schedules of the same kernel at other sizes
    has_fixed_sizes: bool = False  # it serves one shape, so its plan reads no length from a tensor

    def inner(self, guess: Schedule) -> Schedule:
        """For a part that is not searched. A guess follows the sizes, so a kernel for many sizes imposes one."""
        imposed = self.imposed[len(self.inner_schedules) :][:1]
        self.inner_schedules.append(imposed[0] if imposed and imposed[0].lowering == guess.lowering else guess)
        return self.inner_schedules[-1]

    def learn_sizes(self, *exprs: Expr) -> None:
        """An index that runs over a whole dimension of an input or output has that dimension's length."""
        for access in (load for expr in exprs if not self.has_fixed_sizes for load in expr.loads()):
            for dim, (index, size) in enumerate(zip(access.indices, access.tensor.spec.shape)):
                if isinstance(index, Index) and index.extent == size and not access.tensor.is_buffer:
                    self.sizes.setdefault(index, f"{access.tensor.name}.shape[{dim}]")

    def size_text(self, index: Index, block: int = 1) -> str:
        """The number of blocks along an index, as the launch plan writes it."""
        size = self.sizes.get(index, str(index.extent))
        return size if block == 1 else f"cdiv({size}, {block})"

    def add_stage_buffer(self, stage: Output) -> None:
        self.add_buffer(stage.target.tensor, [self.size_text(index) for index in stage_indices(stage)])

    def add_buffer(self, tensor: Tensor, shape: Sequence[str]) -> None:
        self.buffers.append(Buffer(tensor.name, tuple(shape), dtype_name(tensor.spec.dtype)))

    def unused_name(self, stem: str) -> str:
        taken = {function.name for function in self.functions} | {buffer.name for buffer in self.buffers}
        return next(name for number in range(len(taken) + 1) if (name := f"{stem}{number or ''}") not in taken)

    def kernel(self, alike: bool = False) -> Kernel:
        return Kernel(triton_source(self.functions, alike), tuple(self.launches), tuple(self.buffers))


class Writer:
    """Lengths and strides are parameters, read from the tensors at launch, so one source serves every length."""

    def __init__(self, draft: KernelDraft, repeats: int = 1) -> None:
        """`repeats` says how often the function is launched."""
        self.draft, self._repeats = draft, repeats
        self.tiles = Builder()
        self._arguments: dict[Value, str | Index] = {}
        self._indices: dict[str, list[Index]] = {}
        self._grid: list[tuple[Index, int]] = []

    def pointer(self, tensor: Tensor) -> Value:
        return self._parameter(tensor.name, "pointer", tensor.name)

    def stride(self, tensor: Tensor, dim: int) -> Value:
        if tensor.spec.strides[dim] == 1:
            return self.tiles.value(1)
        return self._parameter(f"{tensor.name}_stride{dim}", "int32", f"{tensor.name}.stride({dim})")

    def length(self, index: Index) -> Value:
        """Indices that share a name, but not an extent, get a parameter each."""
        namesakes = self._indices.setdefault(name := f"N_{index.name.upper()}", [])
        if index not in namesakes:
            namesakes.append(index)
        return self._parameter(name + "_" * namesakes.index(index), "int32", index)

    def run_time_size(self, name: str, text: str) -> Value:
        value = self._parameter(name, "int32", text)
        value.label = AT_RUN_TIME
        return value

    def blocks(self, index: Index, size: int) -> Value:
        """How many blocks of that size cover the index."""
        return self.tiles("floordiv", self.tiles("add", self.length(index), size - 1), size)

    def _parameter(self, name: str, dtype: str, argument: str | Index) -> Value:
        value = self.tiles.parameter(name, dtype)
        self._arguments[value] = argument
        return value

    def spread(self, grid: Sequence[tuple[Index, int]]) -> dict[Index, Value]:
        """One program for each block of each (index, block size). Gives this program's block numbers.

        The grid has one dimension, since the others end at 65,535. Its first index changes fastest.
        """
        self._grid = list(grid)
        tiles, rest, numbers = self.tiles, self.tiles.program_id(), {}
        for position, (index, size) in enumerate(grid, 1):
            count = self.blocks(index, size)
            number = rest if position == len(grid) else tiles("mod", rest, count)
            numbers[index] = named(number, index.name) if size == 1 else number
            rest = tiles("floordiv", rest, count)
        return numbers

    def finish(self, name: str, comment: str, warps: int = 4, stages: int = 3, registers: int | None = None) -> None:
        draft, body = self.draft, self.tiles.root
        remove_dead_code(body)
        used = [value for value in statements(body) if isinstance(value, Value) and value.op == "parameter"]
        used.sort(key=lambda value: (value.dtype != "pointer", value.detail))
        arguments = (self._arguments[value] for value in used)
        texts = tuple(draft.size_text(argument) if isinstance(argument, Index) else argument for argument in arguments)
        grid = " * ".join(draft.size_text(index, size) for index, size in self._grid) or "1"
        draft.functions.append(Function(name, comment, tuple(used), body))
        draft.launches.append(Launch(name, (grid,), texts, warps, stages, registers))
        draft.cost.count(body, self._repeats * prod(cdiv(index.extent, size) for index, size in self._grid))
