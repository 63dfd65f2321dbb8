"""Python numbers that change from step to step, as tensors that hold exactly those numbers."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_kband.region.graph import Here
from torch_kband.region.rolling.values import NUMBERS, Hole, Tape, Value, aten

_SCALES = {("add", "alpha"): "other", ("sub", "alpha"): "other", ("addcmul", "value"): "tensor1"}
_SCALES |= {("addcdiv", "value"): "tensor1"}


def as_tensor(tape: Tape, numbers: Sequence[Any], dtype: torch.dtype) -> Value:
    """A table, unless they are evenly spaced integers, which a kernel can count itself."""
    shape, first, step = (len(numbers),), numbers[0], numbers[1] - numbers[0]
    if step and all(type(x) is int and x == first + step * t and abs(x) < 2**53 for t, x in enumerate(numbers)):
        bounds = {"start": first, "end": first + step * len(numbers), "step": step}
        x = tape.call(aten.arange.start_step, shape, torch.int64, **bounds, dtype=torch.int64, device=Here())
    else:
        wide = dtype if dtype.is_floating_point else torch.int64
        x = tape.call(aten.tensor.default, shape, wide, data=tuple(numbers), dtype=wide, device=Here())
    return tape.cast(x, dtype)


def number_dtype(value: Value, varying: Sequence[int]) -> torch.dtype | None:
    """The dtype in which the call takes these of its numbers. None if it cannot take tensors in their place."""
    if value.kind.name == "full":
        return value.dtype if value.dtype.is_floating_point else torch.int64 if value.dtype != torch.bool else None
    names = [name for name, item in value.kind.template if item is Hole.NUMBER]
    dtype = value.dtype
    if dtype.is_complex or not _twin(value, [names[slot] for slot in varying]):
        return None
    if dtype == torch.bool:  # a comparison rounds the number to the other side's dtype
        dtype = value.operands[0].dtype
        if dtype.is_floating_point or dtype == torch.int64:
            return dtype if dtype.is_floating_point or type(value.numbers[0]) is int else None
        return torch.int64 if dtype == torch.int32 and type(value.numbers[0]) is int else None
    if dtype.is_floating_point:
        return torch.promote_types(dtype, torch.float32)
    return dtype if dtype in (torch.int32, torch.int64) else None


def _twin(value: Value, varying: Sequence[str]) -> Any:
    """The overload that takes tensors for these numbers."""
    kind = value.kind
    tensors = {name for name, item in kind.template if item is Hole.TENSOR}
    tensors |= {name for name in varying if (kind.name, name) not in _SCALES}
    packet, names = getattr(aten, kind.name), [x.name for x in kind.operator._schema.arguments]
    for overload in (kind.operator, *(getattr(packet, name) for name in packet.overloads())):
        types = {x.name: str(x.type) for x in overload._schema.arguments}
        if list(types) == names and all("Tensor" in types[name] for name in tensors):
            return overload
    return None


def with_tensors(tape: Tape, value: Value) -> Value:
    """A call of a loop's body, rewritten to take its changing numbers as tensors."""
    changing = value.sources[len(value.operands) :]
    if not changing:
        return value
    if value.kind.name == "full":
        return tape.expand(tape.cast(changing[0], value.dtype), value.shape)
    dtype, named = changing[0].dtype, value.arguments()
    varying = [name for name, x in named.items() if x in changing]
    twin = _twin(value, varying)
    for argument in twin._schema.arguments:
        x = named.get(argument.name)
        if isinstance(x, Value) and argument.name not in ("mask", "condition"):
            named[argument.name] = tape.cast(x, dtype)
        elif type(x) in NUMBERS and "Tensor" in str(argument.type):
            named[argument.name] = tape.full((), x, dtype)
    for name in varying:
        if scaled := _SCALES.get((value.kind.name, name)):
            x = named[scaled]
            named[scaled] = tape.call(aten.mul.Tensor, x.shape, dtype, self=x, other=named.pop(name))
    return tape.cast(
        tape.call(twin, value.shape, torch.bool if value.dtype == torch.bool else dtype, **named), value.dtype
    )
