"""Calling a kernel on tensors: compiled on a GPU, interpreted on a CPU."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from torch_kband.kernel.binding import Call, bind
from torch_kband.kernel.check import region_tensor_names
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.workspace import Workspace
from torch_kband.region.graph import Region, TensorSpec

if TYPE_CHECKING:
    from torch_kband.kernel.compiler import Loaded


class Runner:
    """A kernel bound to the sizes of one region. Making one compiles and loads it, so a call only launches."""

    def __init__(self, kernel: Kernel, region: Region, device: torch.device | str) -> None:
        device = exact_device(device)
        self.kernel, self.region, self.device = kernel, region, device
        self.binding = bind(kernel, region)
        self.loaded: list[Loaded] = []  # one for each of the binding's calls; none on a CPU
        self._index = device.index if device.type == "cuda" else -1
        self._inputs = [(spec.strides, spec.shape, spec.dtype, 16 if spec.aligned else 1) for spec in region.inputs]
        self._outputs = [(spec.shape, spec.strides, spec.dtype) for spec in region.output_specs]
        buffer_bytes = [buffer.bytes for buffer in self.binding.buffers]
        *self._offsets, self._workspace_bytes = Workspace(kernel, buffer_bytes).offsets(buffer_bytes)
        if device.type == "cuda":
            self._load()

    @property
    def buffer_specs(self) -> list[TensorSpec]:
        buffers = self.binding.buffers
        return [TensorSpec.of(torch.empty(b.shape, dtype=getattr(torch, b.dtype), device="meta")) for b in buffers]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        device = self.device
        pointers, _copies = self._input_pointers(inputs)
        outputs = []
        for shape, strides, dtype in self._outputs:
            output = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            outputs.append(output)
            pointers.append(output.data_ptr())
        if self._offsets:
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=device)
            start = workspace.data_ptr()
            pointers += [start + offset for offset in self._offsets]
        self._launch(pointers)
        return outputs

    def run_into(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor]
    ) -> None:
        """Launch on the caller's own outputs and buffers, laid out as `region.output_specs` and `buffer_specs` say."""
        written = [*outputs, *buffers]
        if [TensorSpec.of(x) for x in written] != [*self.region.output_specs, *self.buffer_specs]:
            raise KernelError("the outputs and buffers do not have the layouts that the kernel writes")
        pointers, _copies = self._input_pointers(inputs)
        self._launch(pointers + [x.data_ptr() for x in written])

    def _load(self) -> None:
        from torch_kband.kernel.compiler import Loaded, memory_sizes, named_target, stream_getter

        target, sizes = named_target(architecture(self.device)), memory_sizes(self.region, self.binding)
        with torch.cuda.device(self.device):
            self.loaded = [Loaded(call, target, sizes) for call in self.binding.calls]
        self._current_stream = stream_getter()

    def _input_pointers(self, inputs: Sequence[torch.Tensor]) -> tuple[list[int], list[torch.Tensor]]:
        """The address of each input, and the copies that must stay alive until the launch."""
        if len(inputs) != len(self._inputs):
            raise KernelError(f"the kernel takes {len(self._inputs)} inputs, not {len(inputs)}")
        pointers: list[int] = []
        copies = []
        for x, (strides, shape, dtype, alignment) in zip(inputs, self._inputs):
            if x.shape != shape or x.dtype is not dtype:
                raise KernelError(f"in{len(pointers)} must be {dtype} {shape}, not {x.dtype} {tuple(x.shape)}")
            pointer = x.data_ptr()
            if (
                pointer % alignment
                or x.get_device() != self._index
                or (x.stride() != strides and any(n > 1 and a != b for n, a, b in zip(shape, x.stride(), strides)))
            ):
                copy = self.region.inputs[len(pointers)].empty(self.device)
                copy_into(copy, x)
                copies.append(copy)
                pointer = copy.data_ptr()
            pointers.append(pointer)
        return pointers, copies

    def _launch(self, pointers: list[int]) -> None:
        if self._index < 0:
            self._interpret(pointers)
        elif torch.cuda.current_device() == self._index:
            stream = self._current_stream(self._index)
            for launch in self.loaded:
                launch(pointers, stream)
        else:
            with torch.cuda.device(self._index):
                self._launch(pointers)

    def _interpret(self, pointers: list[int]) -> None:
        from torch_kband.kernel.compiler import memory_sizes

        names = region_tensor_names(self.region) + [buffer.name for buffer in self.binding.buffers]
        sizes = dict(zip(names, memory_sizes(self.region, self.binding)))
        interpret_calls(self.binding.calls, sizes, len(self._inputs), pointers)


def interpret_calls(calls: Sequence[Call], sizes: Mapping[str, int], input_count: int, pointers: Sequence[int]) -> None:
    """`sizes` are the bytes of the inputs, outputs and buffers, in that order."""
    from torch_kband.kernel.emulation import Memory
    from torch_kband.kernel.interpreter import interpret

    memories = [
        Memory(name, start, start + size, writable=position >= input_count)
        for position, ((name, size), start) in enumerate(zip(sizes.items(), pointers))
    ]
    for call in calls:
        interpret(call, memories)


def exact_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise KernelError(f"kernels run on CUDA devices or in the interpreter, not on {device}")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def architecture(device: torch.device) -> str:
    """Such as sm_90 or gfx942. For a device that is no GPU, its type."""
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


def copy_into(target: torch.Tensor, values: torch.Tensor) -> None:
    """`copy_`, also for a target that is expanded: along such an axis all values are taken to be equal."""
    values = values.detach()
    for axis, (size, stride) in enumerate(zip(target.shape, target.stride())):
        if stride == 0 and size > 1:
            target, values = target.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    target.copy_(values)
