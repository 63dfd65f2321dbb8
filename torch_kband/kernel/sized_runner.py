"""Calling a kernel with run-time sizes. Only binaries that the gate has run are launched, and none is compiled late."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

from torch_kband.kernel.binding import GRID_LIMITS, Call, bind
from torch_kband.kernel.check import ELEMENT_TYPES, jit_functions, region_tensor_names
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.runner import architecture, copy_into, exact_device, interpret_calls
from torch_kband.kernel.sized import SizedKernel, Variant
from torch_kband.kernel.sizes import Layout, compile_sizes
from torch_kband.kernel.workspace import Workspace
from torch_kband.region.family import Family
from torch_kband.region.graph import Region, TensorSpec

KEPT_SHAPES = 4096

Fallback = Callable[..., Sequence[torch.Tensor]]
Layouts = dict[str, Layout]
Steps = list[Callable[[Sequence[int], int], None]]  # each takes the pointers and the stream


class _Prepared(NamedTuple):
    strides: list[tuple[int, ...]]  # of the inputs, as the kernel will read them
    copied: list[bool]
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    offsets: list[int]
    workspace_bytes: int
    steps: Steps


class _Launcher:
    """One launch of a plan, with its binaries by what they assume of the arguments."""

    def __init__(self, kernel: Kernel, launch: Launch, tensors: Sequence[str]) -> None:
        values, facts = ["0" if text in tensors else text for text in launch.arguments], []
        for parameter, text in zip(jit_functions(kernel.source)[launch.function], launch.arguments):
            if parameter.constant:
                facts.append(text)
            elif text not in tensors:
                facts += [] if parameter.wide else [f"({text}) < {2**31} and ({text}) >= {-(2**31)}"]
                facts += [f"({text}) % 16 == 0"] if parameter.specialised else []
        self.evaluate = compile_sizes([(*launch.grid, "1", "1")[:3], values, facts])
        self.binaries: dict[tuple[int, ...], Any] = {}  # `Loaded`, or for the interpreter a `Call`


class _Plan:
    def __init__(self, kernel: Kernel, usual: Region) -> None:
        self._buffers = [(x.name, compile_sizes(x.shape), ELEMENT_TYPES[x.dtype][1]) for x in kernel.buffers]
        self.tensors = [*region_tensor_names(usual), *(buffer.name for buffer in kernel.buffers)]
        self.launchers = [_Launcher(kernel, launch, self.tensors) for launch in kernel.launches]
        self.workspace = Workspace(kernel, [buffer.bytes for buffer in bind(kernel, usual).buffers])

    def add_buffers(self, layouts: Layouts) -> list[int]:
        """Gives their bytes."""
        sizes = []
        for name, evaluate, itemsize in self._buffers:
            layouts[name] = Layout.contiguous(shape := evaluate(layouts))
            sizes.append(max(prod(shape), 0) * itemsize)
        return sizes


class SizedRunner:
    """`fallback` takes the calls that no verified binary serves."""

    def __init__(self, sized: SizedKernel, family: Family, device: torch.device | str, fallback: Fallback) -> None:
        self.device, self._family, self._fallback = exact_device(device), family, fallback
        self._index = self.device.index if self.device.type == "cuda" else -1
        region = self._example(sized.variants[0].examples[0])
        self._names, self._specs = region_tensor_names(region), (*region.inputs, *region.output_specs)
        self._inputs = [(spec.dtype, 16 if spec.aligned else 1) for spec in region.inputs]
        self._ranks = [len(spec.shape) for spec in region.inputs]
        self._limits = [layout.stride_limits for layout in sized.layouts]
        self._conditions = compile_sizes([variant.condition for variant in sized.variants])
        self._layouts = compile_sizes([(layout.shape, layout.strides) for layout in sized.layouts])
        self._plans = [self._load(variant) for variant in sized.variants]
        self._prepared = lru_cache(KEPT_SHAPES)(self._prepare)
        if self._index >= 0:
            from torch_kband.kernel.compiler import stream_getter

            self._current_stream = stream_getter()

    def serves(self, *inputs: torch.Tensor) -> bool:
        """Whether the kernel, and not the fallback, takes tensors of these shapes and strides."""
        return self._prepared(*[(x.shape, x.stride(), x.dtype) for x in inputs]) is not None

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        prepared = self._prepared(*[(x.shape, x.stride(), x.dtype) for x in inputs])
        if prepared is None:
            return list(self._fallback(*inputs))
        device, index, pointers, copies, outputs = self.device, self._index, [], [], []
        for x, strides, copied, (dtype, alignment) in zip(inputs, prepared.strides, prepared.copied, self._inputs):
            pointer = x.data_ptr()
            if copied or pointer % alignment or x.get_device() != index:
                if _overlaps(x.shape, strides):
                    return list(self._fallback(*inputs))
                copies.append(torch.empty_strided(x.shape, strides, dtype=dtype, device=device))
                copy_into(copies[-1], x)
                pointer = copies[-1].data_ptr()
            pointers.append(pointer)
        for shape, strides, dtype in prepared.outputs:
            outputs.append(output := torch.empty_strided(shape, strides, dtype=dtype, device=device))
            pointers.append(output.data_ptr())
        if prepared.offsets:
            workspace = torch.empty(prepared.workspace_bytes, dtype=torch.uint8, device=device)
            start = workspace.data_ptr()
            pointers += [start + offset for offset in prepared.offsets]
        self._launch(prepared.steps, pointers)
        return outputs

    def _launch(self, steps: Steps, pointers: list[int]) -> None:
        index = self._index
        if index < 0 or torch.cuda.current_device() == index:
            stream = 0 if index < 0 else self._current_stream(index)
            for step in steps:
                step(pointers, stream)
        else:
            with torch.cuda.device(index):
                self._launch(steps, pointers)

    def _example(self, sizes: tuple[int, ...]) -> Region:
        if (region := self._family.at(sizes)) is None:
            raise KernelError(f"the function cannot be traced at the sizes {sizes}, where its kernel was verified")
        return region

    def _load(self, variant: Variant) -> _Plan:
        plan = _Plan(variant.kernel, self._example(variant.examples[0]))
        for region in map(self._example, variant.examples):
            specs = (*region.inputs, *region.output_specs)
            layouts = {name: Layout(spec.shape, spec.strides) for name, spec in zip(self._names, specs)}
            plan.add_buffers(layouts)
            found = ((launcher, launcher.evaluate(layouts)) for launcher in plan.launchers)
            launched = [(launcher, facts) for launcher, (grid, _, facts) in found if 0 not in grid]
            for (launcher, facts), call in zip(launched, bind(variant.kernel, region).calls, strict=True):
                if facts not in launcher.binaries:
                    launcher.binaries[facts] = call if self._index < 0 else self._binary(call, len(plan.tensors))
        return plan

    def _binary(self, call: Call, tensor_count: int) -> Any:
        from torch_kband.kernel.compiler import Loaded, named_target

        with torch.cuda.device(self.device):  # no tensor is promised to be small
            return Loaded(call, named_target(architecture(self.device)), [2**31] * tensor_count)

    def _prepare(self, *inputs: tuple[torch.Size, tuple[int, ...], torch.dtype]) -> _Prepared | None:
        if [(len(shape), dtype) for shape, _, dtype in inputs] != [
            (n, x[0]) for n, x in zip(self._ranks, self._inputs)
        ]:
            return None
        given = {name: Layout(tuple(shape), strides) for name, (shape, strides, _) in zip(self._names, inputs)}
        plan = next((plan for plan, holds in zip(self._plans[::-1], self._conditions(given)[::-1]) if holds), None)
        if plan is None or not self._family.admits(tuple(inputs[x.input][0][x.dim] for x in self._family.free)):
            return None
        usual = {name: Layout(*pair) for name, pair in zip(self._names, self._layouts(given))}
        in_place = dict(usual)
        for (name, layout), limits in zip(given.items(), self._limits):
            if layout.shape != usual[name].shape:
                return None
            if layout.strides != usual[name].strides:
                dims = list(zip(layout.shape, layout.strides, usual[name].strides, limits))
                if any(size > 1 and own and not wanted for size, own, wanted, _ in dims):
                    return None  # the function was traced for a tensor that repeats itself
                if all(size == 1 or own == wanted or own <= limit for size, own, wanted, limit in dims):
                    strides = tuple(own if size > 1 else wanted for size, own, wanted, _ in dims)
                    in_place[name] = Layout(layout.shape, strides)
        return self._bound(plan, given, in_place) or self._bound(plan, given, usual)

    def _bound(self, plan: _Plan, given: Mapping[str, Layout], layouts: Layouts) -> _Prepared | None:
        buffer_bytes, launches = plan.add_buffers(layouts), []
        for launcher in plan.launchers:
            grid, values, facts = launcher.evaluate(layouts)
            if 0 not in grid:
                if facts not in launcher.binaries or not all(0 < size <= most for size, most in zip(grid, GRID_LIMITS)):
                    return None
                launches.append((launcher.binaries[facts], grid, values))
        tensors = [(layouts[name].shape, layouts[name].strides, x.dtype) for name, x in zip(self._names, self._specs)]
        if self._index >= 0:
            steps = [binary.resized(grid, values) for binary, grid, values in launches]
        else:
            sizes = [TensorSpec(*tensor).span * tensor[2].itemsize for tensor in tensors] + buffer_bytes
            steps = [partial(_interpret, launches, dict(zip(plan.tensors, sizes)), len(given))]
        strides = [strides for _, strides, _ in tensors[: len(given)]]
        copied = [
            x.strides != wanted and any(size > 1 and a != b for size, a, b in zip(x.shape, x.strides, wanted))
            for x, wanted in zip(given.values(), strides)
        ]
        *offsets, workspace_bytes = plan.workspace.offsets(buffer_bytes)
        return _Prepared(strides, copied, tensors[len(given) :], offsets, workspace_bytes, steps)


def _overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share memory other than by expanding, so that a copy cannot be laid out so."""
    reach = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape) if stride and size > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _interpret(
    launches: Sequence[tuple[Call, tuple[int, ...], Sequence[int]]],
    sizes: Mapping[str, int],
    input_count: int,
    pointers: Sequence[int],
    stream: int,
) -> None:
    calls = []
    for call, grid, values in launches:
        arguments = (x if x.is_pointer else replace(x, value=int(value)) for x, value in zip(call.arguments, values))
        calls.append(replace(call, grid=grid, arguments=tuple(arguments)))
    interpret_calls(calls, sizes, input_count, pointers)
