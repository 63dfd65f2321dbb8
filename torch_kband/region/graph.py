"""An ATen graph with no tensor data in it. It runs straight through, and a whole loop is one of its steps."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import torch

PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "mv", "dot"})
EIGHT_BIT_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2)  # that kernels can read
RMS_EPSILON = torch.finfo(torch.float32).eps  # rms_norm's default in every dtype but float64
LOOP, OWN_KERNEL, GRADIENT = "loop", "own kernel", "gradient"  # the steps that are no ATen calls


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # starts on a 16-byte boundary

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorSpec":
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return TensorSpec(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, offset % 16 == 0)

    @staticmethod
    def contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> "TensorSpec":
        return TensorSpec(shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))), dtype)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def stored_bytes(self) -> int:
        """Without gaps, and without the repeats of an expanded tensor."""
        return min(prod(self.shape), self.span) * self.dtype.itemsize

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex or self.dtype == torch.bool)

    @property
    def dense(self) -> "TensorSpec":
        """With its dimensions in the same order in memory, but no gaps and no repeats."""
        order = [dim for dim, stride in enumerate(self.strides) if stride and self.shape[dim] > 1]
        moved = iter(sorted(order, key=lambda dim: -self.strides[dim]))
        outermost_first = [next(moved) if dim in order else dim for dim in range(len(self.shape))]
        strides = {dim: prod(self.shape[x] for x in outermost_first[n + 1 :]) for n, dim in enumerate(outermost_first)}
        return TensorSpec(self.shape, tuple(strides[dim] for dim in range(len(self.shape))), self.dtype)

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Ref:
    """A tensor of the region. Inputs are numbered first, then the results of each step in turn."""

    number: int


@dataclass(frozen=True)
class Here:
    """Stands for the device argument of a step: wherever the region runs."""


@dataclass(frozen=True)
class TorchName:
    """A layout or memory format, by its name in `torch`. The objects themselves cannot be sent to another process."""

    name: str


@dataclass(frozen=True)
class Step:
    """One ATen call. Arguments are named as in the schema, with positional defaults filled in and lists as tuples."""

    name: str
    overload: str
    arguments: tuple[tuple[str, Any], ...]
    results: tuple[TensorSpec, ...]

    @property
    def operator(self) -> Any:
        return getattr(getattr(torch.ops.aten, self.name), self.overload)

    @property
    def is_view(self) -> bool:
        is_aten = self.name not in (LOOP, OWN_KERNEL, GRADIENT)
        return self.name == "_unsafe_view" or (is_aten and bool(self.operator.is_view))

    @property
    def loop(self) -> "Loop | None":
        return Loop(**dict(self.arguments)) if self.name == LOOP else None

    def reading(self, renamed: Callable[[Ref], Ref]) -> "Step":
        """The same call, where its operands have other numbers."""
        return replace(self, arguments=tuple((name, _renumbered(value, renamed)) for name, value in self.arguments))

    def refs(self) -> Iterator[Ref]:
        for _, value in self.arguments:
            yield from (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Ref))


@dataclass(frozen=True)
class Loop:
    """`*carries, *rows = body(*carries, *(x[t] for x in sequences), *shared)` for each t in `range(length)`.

    Its results are the last carries, then each of the rows stacked along a new first dimension, all contiguous. A carry
    keeps its shape and dtype. The body holds no loop, and counts on no input's strides.
    """

    body: "Region"
    carries: tuple[Ref, ...]
    sequences: tuple[Ref, ...]
    shared: tuple[Ref, ...]
    length: int

    @property
    def step(self) -> Step:
        specs, count = self.body.output_specs, len(self.carries)
        shapes = [spec.shape for spec in specs[:count]] + [(self.length, *spec.shape) for spec in specs[count:]]
        results = tuple(TensorSpec.contiguous(shape, spec.dtype) for shape, spec in zip(shapes, specs))
        return Step(LOOP, "", tuple(vars(self).items()), results)


@dataclass(frozen=True)
class OwnKernel:
    """The user's Triton launches, as the only step of a region. Only the gate runs it, and it is never stored."""

    text: str  # a kernel file, whose knobs at their defaults give those launches
    configs: tuple[tuple[str, ...], ...]  # for each autotuned launch, the knobs that choose among its configs

    def region(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> "Region":
        refs = tuple(map(Ref, range(len(inputs) + len(outputs))))
        step = Step(OWN_KERNEL, "", (("kernel", self), ("operands", refs[: len(inputs)])), tuple(outputs))
        return Region(tuple(inputs), (step,), refs[len(inputs) :])


@dataclass(frozen=True)
class Gradient:
    """The backward pass of a region, as the only step of another. It recomputes what it needs of the forward pass.

    Its inputs are the forward inputs, then a cotangent for each `given` output, laid out as that output is. Its outputs
    are the gradients of the `wanted` inputs, as autograd gives them.
    """

    forward: "Region"
    wanted: tuple[int, ...]
    given: tuple[int, ...]

    @property
    def region(self) -> "Region":
        forward = self.forward
        inputs = (*forward.inputs, *(forward.output_specs[number] for number in self.given))
        outputs = tuple(forward.inputs[number].dense for number in self.wanted)
        refs = tuple(map(Ref, range(len(inputs) + len(outputs))))
        step = Step(GRADIENT, "", (("gradient", self), ("operands", refs[: len(inputs)])), outputs)
        return Region(inputs, (step,), refs[len(inputs) :], forward.allow_tf32)


@dataclass(frozen=True)
class Region:
    inputs: tuple[TensorSpec, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Ref, ...]
    allow_tf32: bool = False

    @cached_property
    def specs(self) -> tuple[TensorSpec, ...]:
        """The spec of every tensor, by its number."""
        return self.inputs + tuple(result for step in self.steps for result in step.results)

    @cached_property
    def has_empty_tensor(self) -> bool:
        """What logsigmoid saves for its backward pass does not count: on a GPU it is always empty."""
        made = (step.results[:1] if step.name == "log_sigmoid_forward" else step.results for step in self.steps)
        return any(size < 1 for specs in (self.inputs, *made) for spec in specs for size in spec.shape)

    @cached_property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        specs = (self.specs[ref.number] for ref in self.outputs)
        return tuple(TensorSpec(spec.shape, spec.strides, spec.dtype) for spec in specs)

    @cached_property
    def key(self) -> str:
        """Equal for equal content, whatever the names and wherever the code stands."""
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @property
    def stored_bytes(self) -> int:
        """Of its inputs and outputs."""
        return sum(spec.stored_bytes for spec in (*self.inputs, *self.output_specs))

    @property
    def loops(self) -> list[Loop]:
        return [loop for step in self.steps if (loop := step.loop)]

    @property
    def own_kernel(self) -> OwnKernel | None:
        return next((dict(step.arguments)["kernel"] for step in self.steps if step.name == OWN_KERNEL), None)

    @property
    def gradient(self) -> Gradient | None:
        return next((dict(step.arguments)["gradient"] for step in self.steps if step.name == GRADIENT), None)

    @property
    def forward(self) -> "Region":
        """The region whose gradient this is, or else itself."""
        return self.gradient.forward if self.gradient else self

    @property
    def is_layer(self) -> bool:
        """Whether it multiplies whole matrices, outside any loop, as an ordinary layer does."""
        return not self.forward.loops and any(step.name in ("mm", "addmm", "mv") for step in self.forward.steps)

    @property
    def product_flops(self) -> int:
        """Of its matrix products, as they stand."""
        if self.gradient:
            return 2 * self.gradient.forward.product_flops
        own = sum(self.flops_of(step) for step in self.steps if step.name in PRODUCTS)
        return own + sum(loop.length * loop.body.product_flops for loop in self.loops)

    def flops_of(self, product: Step) -> int:
        left = list(product.refs())[-2]
        return 2 * prod(product.results[0].shape) * self.specs[left.number].shape[-1]

    @property
    def owners(self) -> list[int]:
        """For each tensor, the number of the one whose memory it is."""
        owners = list(range(len(self.inputs)))
        for step in self.steps:
            for _ in step.results:
                owners.append(owners[next(step.refs()).number] if step.is_view else len(owners))
        return owners

    @cached_property
    def precision(self) -> torch.dtype:
        """The working precision: the narrowest floating input or matrix operand, never below 16 bits."""
        if self.gradient:
            return self.gradient.forward.precision
        graphs = (self, *(loop.body for loop in self.loops))
        products = ((graph, step) for graph in graphs for step in graph.steps if step.name in PRODUCTS)
        operands = [graph.specs[ref.number] for graph, step in products for ref in step.refs()]
        dtypes = [spec.dtype for spec in (*self.inputs, *operands) if spec.dtype.is_floating_point]
        dtypes = [torch.bfloat16 if dtype.itemsize < 2 else dtype for dtype in dtypes]
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def chained(
    inputs: Sequence[TensorSpec],
    parts: Sequence[tuple[Region, Sequence[int]]],
    outputs: Sequence[int],
    calls: Sequence[Hashable] = (),
) -> Region:
    """Regions with one output each, run in turn. The inputs are numbered first, then each part's output.

    Parts with equal `calls` take different results of the same steps, which then run once.
    """
    values, steps, count = [Ref(number) for number in range(len(inputs))], list[Step](), len(inputs)
    made: dict[Hashable, list[Ref]] = {}
    for call, (part, operands) in zip(calls or range(len(parts)), parts):
        if call not in made:
            own = len(part.specs) - len(part.inputs)
            refs = made[call] = [values[operand] for operand in operands] + [Ref(count + n) for n in range(own)]
            steps += renumbered(part.steps, refs)
            count += own
        values.append(made[call][part.outputs[0].number])
    allow_tf32 = any(part.allow_tf32 for part, _ in parts)
    return Region(tuple(inputs), tuple(steps), tuple(values[output] for output in outputs), allow_tf32)


def renumbered(steps: Sequence[Step], refs: Sequence[Ref]) -> list[Step]:
    return [step.reading(lambda ref: refs[ref.number]) for step in steps]


def _renumbered(value: Any, renamed: Callable[[Ref], Ref]) -> Any:
    if isinstance(value, tuple):
        return tuple(_renumbered(item, renamed) for item in value)
    return renamed(value) if isinstance(value, Ref) else value
