"""Runs a function on tensors without data, at its real length, and writes what it computes on a tape."""

import math
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_kband.region.graph import TensorSpec
from torch_kband.region.rolling.ghosts import (
    Ghost,
    Intercept,
    Layout,
    Layouts,
    constant_values,
    ghost,
    in_custom_function,
    tensor_leaves,
)
from torch_kband.region.rolling.memory import Place, join, read
from torch_kband.region.rolling.plans import Plan, number_names, plan
from torch_kband.region.rolling.values import NUMBERS, Tape, Value, aten, leaf, number_mark, with_size
from torch_kband.region.trace import Untraceable

MAX_CALLS = 4_000_000
MAX_CONSTANT = 64  # elements of a `torch.tensor([...])`
_MARK_EVERY = 4  # calls on the tape; the shortest loop has more
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def user_line() -> tuple[str, int] | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


class Recorder:
    """Use it under `without_data`. `mark` is asked now and then where the function stands."""

    def __init__(self, mark: Callable[[], Any], gradients: bool = False) -> None:
        self._gradients = gradients
        self.tape, self.layouts = Tape(), Layouts()
        self.inputs: list[Place] = []
        self.outputs: list[tuple[Value, Place]] = []
        self._mark, self._marks = mark, list[Any]()
        self._count, self._places = 0, list[int]()
        self._fault: Untraceable | None = None
        self._plans: dict[Hashable, Plan] = {}
        self._picked: dict[Hashable, Layout] = {}
        self._operators: dict[int, tuple[Any, ...]] = {}
        self._direct: dict[Any, Callable[..., Any]] = {
            aten.select.int: self._select,
            aten.slice.Tensor: self._slice,
            aten.unbind.int: self._unbind,
            aten.split.Tensor: self._split,
            aten.unsafe_split.Tensor: self._split,
            aten.split_with_sizes.default: self._split,
            aten.unsafe_split_with_sizes.default: self._split,
            aten.stack.default: lambda tensors, dim=0: self._join(aten.stack.default, tensors, dim),
            aten.cat.default: lambda tensors, dim=0: self._join(aten.cat.default, tensors, dim),
            aten.lift_fresh.default: self._constant,
            torch.ops.prim.device.default: lambda x: _place(x).layout.device,
        }
        if gradients:
            self._direct[aten.detach.default] = _detached

    def record(self, fn: Callable[..., Any], specs: Sequence[TensorSpec], devices: Sequence[torch.device]) -> None:
        for spec, device in zip(specs, devices):
            layout = self.layouts.on(device, spec.shape, spec.strides, spec.dtype)
            self.inputs.append(Place(layout, leaf(spec.shape, spec.dtype)))
            self.inputs[-1].memory.is_input = True
        tensors = [ghost(place) for place in self.inputs]
        try:
            with Intercept(self._handle), torch.set_grad_enabled(self._gradients):
                result = fn(*tensors)
        except Untraceable:
            raise
        except Exception as error:
            raise self._fault or Untraceable(f"{type(error).__name__}: {error}") from error
        if self._fault:  # the function caught it, and went a way that eager would not
            raise self._fault
        if self._gradients and any(x.requires_grad for x in tensor_leaves(result)):
            raise Untraceable("it sets requires_grad on a tensor")
        self.outputs = [(read(self.tape, place), place) for place in map(_place, tensor_leaves(result))]
        self._places = self.tape.close([value for value, _ in self.outputs])

    def mark_at(self, position: int) -> Any:
        """Of this call on the tape, or of one just after it."""
        return (
            self._marks[min(-(-self._places[position] // _MARK_EVERY), len(self._marks) - 1)] if self._marks else None
        )

    def _handle(self, operator: Any, args: Any, kwargs: Any) -> Any:
        try:
            self._count += 1
            if self._count > MAX_CALLS:
                raise Untraceable(f"it makes more than {MAX_CALLS:,} ATen calls")
            known = self._operators.get(id(operator))
            if known is None:
                names = [argument.name for argument in operator._schema.arguments]
                known = self._operators[id(operator)] = (self._direct.get(operator), names, number_names(operator))
            direct, names, free = known
            if self._gradients and not torch.is_grad_enabled():
                args, kwargs = _without_gradients(args, kwargs)
            result = direct(*args) if direct else self._planned(operator, names, free, args, kwargs)
            while len(self._marks) * _MARK_EVERY < len(self.tape.calls):
                self._marks.append(self._mark())
            return result
        except Untraceable as fault:
            self._fault = self._fault or fault
            raise

    def _planned(self, operator: Any, names: list[str], free: frozenset[str], args: Any, kwargs: Any) -> Any:
        key: list[Any] = [id(operator)]
        if kwargs:
            names, args = names[: len(args)] + list(kwargs), (*args, *kwargs.values())
            key += kwargs
        tensors, numbers = [], []
        for name, x in zip(names, args):
            kind = type(x)
            if kind is Ghost:
                tensors.append(x)
                key.append(x.place.layout)
            elif kind is list or kind is tuple:
                tensors += [item for item in x if type(item) is Ghost]
                key.append(tuple([item.place.layout if type(item) is Ghost else item for item in x]))
            elif name in free and kind in NUMBERS:
                numbers.append(x if x == x else math.nan)
                key.append(number_mark(x))
            else:
                key.append((kind, x))
        found = self._plans.get(frozen := tuple(key))
        if found is None:
            given = {name: _with_layouts(x) for name, x in zip(names, args)}
            found = self._plans[frozen] = plan(self.tape, self.layouts, operator, given)
        return found(tensors, tuple(numbers))

    # Calls whose arguments change at every step would never find a plan, so their layouts are worked out here.

    def _pick(self, place: Place, dim: int, count: int | None, step: int) -> Layout:
        layout = self._picked.get(key := (place.layout, dim, count, step))
        if layout is None:
            x = place.layout
            sizes, strides = ((), ()) if count is None else ((count,), (x.strides[dim] * step,))
            shape = with_size(x.shape, dim, *sizes)
            layout = self._picked[key] = self.layouts.of(shape, with_size(x.strides, dim, *strides), x.dtype, x.device)
        return layout

    def _select(self, x: Ghost, dim: int, index: int) -> Ghost:
        place = _place(x)
        size, dim = place.layout.shape[dim], dim % len(place.layout.shape)
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
        return ghost(Place(self._pick(place, dim, None, 1), place, "select", (dim, index % size)))

    def _slice(self, x: Ghost, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Ghost:
        place = _place(x)
        size, dim = place.layout.shape[dim], dim % len(place.layout.shape)
        if step < 1:
            raise ValueError("step must be greater than zero")
        taken = range(size)[start:end:step]
        if len(taken) == size and step == 1:
            return ghost(place)
        return ghost(
            Place(self._pick(place, dim, len(taken), step), place, "slice", (dim, taken.start, len(taken), step))
        )

    def _unbind(self, x: Ghost, dim: int = 0) -> list[Ghost]:
        self._count_parts(x.shape[dim])
        return [self._select(x, dim, index) for index in range(x.shape[dim])]

    def _split(self, x: Ghost, sizes: int | list[int], dim: int = 0) -> list[Ghost]:
        if isinstance(sizes, int):
            self._count_parts(x.shape[dim] // max(sizes, 1))
            return [self._slice(x, dim, start, start + sizes) for start in range(0, x.shape[dim] or 1, sizes)]
        if sum(sizes) != x.shape[dim] or min(sizes, default=0) < 0:
            raise ValueError(f"the sizes of a split do not add up to {x.shape[dim]}")
        end = 0
        return [self._slice(x, dim, end, end := end + size) for size in sizes]

    def _count_parts(self, count: int) -> None:
        self._count += count
        if self._count > MAX_CALLS:
            raise Untraceable(f"it makes more than {MAX_CALLS:,} ATen calls")

    def _join(self, operator: Any, tensors: list[Ghost], dim: int) -> Ghost:
        places = [_place(x) for x in tensors]
        distinct = tuple(dict.fromkeys(place.layout for place in places))
        key = (id(operator), distinct, dim)
        sample = self._picked.get(key) or (_plain_part(distinct, dim) if operator is aten.cat.default else None)
        if sample is None:  # thousands of fake tensors would take seconds
            sample = self._picked[key] = self.layouts.results(operator, (list(distinct) * 2, dim), {})[0][0]
        value = join(self.tape, operator.__name__.split(".")[0], places, dim, len(sample.shape))
        dtype, dim = value.dtype, dim % len(sample.shape)
        if sample.strides == TensorSpec.contiguous(sample.shape, dtype).strides:
            layout = self.layouts.of(
                value.shape, TensorSpec.contiguous(value.shape, dtype).strides, dtype, sample.device
            )
        else:
            [(layout, _)] = self.layouts.results(operator, ([place.layout for place in places], dim), {})
        return ghost(Place(layout, value))

    def _constant(self, x: torch.Tensor) -> Ghost:
        if isinstance(x, Ghost):
            return ghost(x.place)
        numbers = constant_values(x) if x.numel() <= MAX_CONSTANT and not x.is_complex() else None
        if numbers is None:
            raise Untraceable(f"it makes a tensor from more than {MAX_CONSTANT} Python numbers, or from complex ones")
        shape, tape = tuple(x.shape), self.tape
        if len(numbers) > 1:
            value = tape.view(tape.stack([tape.full((), number, x.dtype) for number in numbers], 0), shape)
        else:
            value = tape.full(shape, numbers[0] if numbers else 0, x.dtype)
        return ghost(Place(self.layouts.of(shape, x.stride(), x.dtype, x.device), value))


def _place(tensor: torch.Tensor) -> Place:
    if type(tensor) is not Ghost:
        raise Untraceable("it uses a tensor that is none of its inputs")
    return tensor.place


def _detached(x: Ghost) -> Ghost:
    place = _place(x)
    is_constant = place.how == "detach" or not (place.layout.dtype.is_floating_point or place.layout.dtype.is_complex)
    return ghost(place if is_constant else Place(place.layout, place, "detach"))


def _without_gradients(args: Any, kwargs: Any) -> Any:
    """The arguments of a call under `torch.no_grad()`."""
    if in_custom_function():
        raise Untraceable("it calls a torch.autograd.Function, which has gradients of its own")
    return tree_map_only(
        Ghost, lambda x: _detached(x) if x.is_floating_point() or x.is_complex() else x, (args, kwargs)
    )


def _plain_part(parts: Sequence[Layout], dim: int) -> Layout | None:
    """A contiguous part of a cat that is plainly valid, and so contiguous too. A growing one is new at each step."""
    rank = len(parts[0].shape)
    if not -rank <= dim < rank or len({(len(x.shape), with_size(x.shape, dim % rank), x.device) for x in parts}) > 1:
        return None
    return next((x for x in parts if x.strides == TensorSpec.contiguous(x.shape, x.dtype).strides), None)


def _with_layouts(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_with_layouts(x) for x in item]
    return _place(item).layout if isinstance(item, torch.Tensor) else item
