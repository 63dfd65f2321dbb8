"""Python numbers that change from step to step, as tensors made from `arange`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torch_kband.region.graph import Here
from torch_kband.region.rolling.values import NUMBERS, Hole, Tape, Value, aten

_SCALES = {("add", "alpha"): "other", ("sub", "alpha"): "other", ("addcmul", "value"): "tensor1"}
_SCALES |= {("addcdiv", "value"): "tensor1"}


@dataclass(frozen=True)
class Series:
    """`(offset + scale * t) / (1 + bend * t)`, or `offset + scale * ratio**t`, or the reciprocal of either."""

    offset: float
    scale: float
    ratio: float | None = None
    inverted: bool = False
    bend: float = 0.0

    def tensor(self, tape: Tape, length: int, dtype: torch.dtype) -> Value:
        whole = isinstance(self.scale, int)
        shape, wide = (length,), torch.int64 if whole else torch.float64
        start, step = (self.offset, self.scale) if whole else (0, 1)
        bounds = {"start": start, "end": start + step * length, "step": step}
        x = times = tape.call(aten.arange.start_step, shape, wide, **bounds, dtype=wide, device=Here())
        if self.ratio is not None:
            x = tape.call(aten.pow.Scalar, shape, wide, self=self.ratio, exponent=x)
        if not whole:
            x = tape.call(aten.mul.Tensor, shape, wide, self=x, other=self.scale)
            x = tape.call(aten.add.Tensor, shape, wide, self=x, other=self.offset)
        if self.bend:
            below = tape.call(aten.mul.Tensor, shape, wide, self=times, other=self.bend)
            below = tape.call(aten.add.Tensor, shape, wide, self=below, other=1.0)
            x = tape.call(aten.div.Tensor, shape, wide, self=x, other=below)
        if self.inverted:
            x = tape.call(aten.reciprocal.default, shape, wide, self=x)
        return tape.cast(x, dtype)


def series(numbers: Sequence[Any], dtype: torch.dtype) -> Series | None:
    """A formula that gives every one of the numbers, far within the rounding of `dtype`."""
    first, step = numbers[0], numbers[1] - numbers[0]
    if all(type(x) is int and x == first + step * t and abs(x) < 2**53 for t, x in enumerate(numbers)) and step:
        return Series(first, step)
    if not dtype.is_floating_point:
        return None
    wanted, times = np.array(numbers, dtype=np.float64), np.arange(len(numbers), dtype=np.float64)
    tolerance = 1e-13 if dtype == torch.float64 else 1e-10
    with np.errstate(all="ignore"):
        for inverted, target in ((False, wanted), (True, 1 / wanted)):
            for guess in _guesses(target) if np.isfinite([wanted, target]).all() else ():
                term = guess.scale * (times if guess.ratio is None else guess.ratio**times)
                got = (guess.offset + term) / (1 + guess.bend * times)
                cancelled = 4e-16 * (abs(guess.offset) + abs(term)) / abs(1 + guess.bend * times) + 1e-300
                close = (abs(got - target) <= tolerance * abs(target) + cancelled) & np.isfinite(got)
                # Where the terms cancel, the rounding above would hide a tiny number, a zero or a sign.
                if close.all() and (abs(got - target) <= 1e-8 * abs(target) + 1e-300).all():
                    return replace(guess, inverted=inverted)
    return None


def _guesses(x: Any) -> Iterator[Series]:
    last = len(x) - 1
    for slope in (x[1] - x[0], (x[last] - x[0]) / last):
        yield Series(float(x[0]), float(slope))
    for zero in np.flatnonzero(x[1:] == 0)[:1] + 1:
        slope = float(-x[0] / zero)
        yield Series(-slope * float(zero), slope)
    bend = ((x[1] - x[0]) - (x[last] - x[0]) / last) / (x[last] - x[1])
    yield Series(float(x[0]), float(x[1] - x[0] + bend * x[1]), bend=float(bend))
    for gap in sorted({min(gap, (last // 2 - 1) | 1) for gap in (1, 7, 63, 511, 4095, last)}):  # odd: keeps the sign
        power = (x[2 * gap] - x[gap]) / (x[gap] - x[0])
        limit = x[0] - (x[gap] - x[0]) / (power - 1)
        for offset in (0.0, float(f"{limit:.9g}"), float(limit)):
            power = (x[gap] - offset) / (x[0] - offset)
            ratio = float(np.sign(power) * abs(power) ** (1 / gap))
            if ratio:  # a ratio of 0 is a special first step
                yield Series(offset, float(x[0] - offset), ratio)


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
