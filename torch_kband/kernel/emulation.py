"""Corrections that make Triton's interpreter compute what a GPU computes, and refuse what it refuses.

Each is an (owner, attribute, replacement) that `interpreter.py` installs for one launch. Only these two modules and
`shortcuts.py` use the interpreter's private API.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle, interpreter_semantic

from torch_kband.kernel.numerics import LIBDEVICE, from_bfloat16, to_bfloat16, to_tf32

Patch = tuple[Any, str, Any]

SMALLEST_DOT = 16


@dataclass(frozen=True)
class Memory:
    """The bytes of one tensor."""

    name: str
    start: int
    end: int
    writable: bool


def _is_bfloat16(handle: Any) -> bool:
    return bool(handle.dtype.scalar == tl.bfloat16)


def _widened(handle: Any) -> Any:
    return TensorHandle(from_bfloat16(handle.data), tl.float32) if _is_bfloat16(handle) else handle


def _narrowed(handle: Any) -> Any:
    return TensorHandle(to_bfloat16(handle.data), tl.bfloat16)


def _in_float32(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter keeps bfloat16 as raw bits, and would do integer arithmetic on them."""

    def corrected(builder: Any, *operands: Any) -> Any:
        narrow = any(isinstance(x, TensorHandle) and _is_bfloat16(x) for x in operands)
        if narrow:
            operands = tuple(_widened(x) if isinstance(x, TensorHandle) else x for x in operands)
        result = operation(builder, *operands)
        if result.data.dtype == np.bool_:
            # A comparison comes back labelled with the type of its operands.
            return TensorHandle(result.data, tl.int1)
        return _narrowed(result) if narrow else result

    return corrected


def arithmetic_patches() -> Iterator[Patch]:
    builder = InterpreterBuilder
    plain_cast, plain_convert = builder.cast_impl, builder.create_fp_to_fp
    plain_dot, plain_sum = builder.create_dot, ReduceOps.sum

    def cast(self: Any, source: Any, target: Any) -> Any:
        source = _widened(source)
        if target.scalar == tl.bfloat16:
            return _narrowed(source)
        return plain_cast(self, source, target)

    def convert(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target.scalar == tl.bfloat16 and source.dtype.scalar.is_fp8():
            return _narrowed(plain_convert(self, source, tl.float32, rounding))
        return plain_convert(self, source, target, rounding)

    def dot(self: Any, left: Any, right: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if min(*left.data.shape[-2:], right.data.shape[-1]) < SMALLEST_DOT:
            raise ValueError(f"dot of {left.data.shape} and {right.data.shape}: sizes must be at least {SMALLEST_DOT}")
        if left.dtype.scalar == tl.float32 and precision.name == "TF32":
            left, right = (TensorHandle(to_tf32(x.data), tl.float32) for x in (left, right))
        if total.dtype.scalar != tl.float32:
            return plain_dot(self, _widened(left), _widened(right), total, precision, *rest)
        # In float32 the last bit depends on the host's BLAS, and on some a product differs from its own transpose.
        wide = TensorHandle(total.data.astype(np.float64), tl.float64)
        exact = plain_dot(self, _widened(left), _widened(right), wide, precision, *rest)
        return TensorHandle(exact.data.astype(np.float32), tl.float32)

    def total(self: Any, tile: Any) -> Any:
        if tile.dtype == tl.bfloat16:
            return plain_sum(self, tile.to(tl.float32)).to(tl.bfloat16)
        return plain_sum(self, tile)

    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        yield builder, name, _in_float32(getattr(builder, name))
    yield builder, "cast_impl", cast
    yield builder, "create_fp_to_fp", convert
    yield builder, "create_dot", dot
    yield builder, "get_bf16", lambda self, value: TensorHandle(to_bfloat16(np.array([value])), tl.bfloat16)
    # On a GPU, tl.maximum and tl.minimum drop a NaN operand.
    yield builder, "create_maxnumf", lambda self, left, right: self.binary_op(left, right, np.fmax)
    yield builder, "create_minnumf", lambda self, left, right: self.binary_op(left, right, np.fmin)
    yield ReduceOps, "sum", total


def libdevice_patches() -> Iterator[Patch]:
    def shim(name: str, function: Callable[..., np.ndarray]) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            tiles = [interpreter_semantic.to_tensor(operand) for operand in operands]
            if len(tiles) == 2:
                tiles = list(interpreter_semantic.broadcast_impl_value(*tiles))
            first, last = tiles[0].dtype, tiles[-1].dtype
            if first not in (tl.float32, tl.float64) or not (last == first or (name == "pow" and last == tl.int32)):
                raise TypeError(f"libdevice.{name} does not take {', '.join(str(tile.dtype) for tile in tiles)}")
            result = function(*(tile.handle.data for tile in tiles)).astype(tiles[0].handle.data.dtype)
            return tl.tensor(TensorHandle(result, first), tiles[0].type)

        return call

    for name, function in LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            yield module, name, shim(name, function)


def memory_patches(memories: Sequence[Memory]) -> Iterator[Patch]:
    """The interpreter follows raw pointers, so a stray one would read or wreck the process's own memory."""
    builder = InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store
    update, swap = builder.create_atomic_rmw, builder.create_atomic_cas
    writable = [memory for memory in memories if memory.writable]

    def check(verb: str, allowed: Sequence[Memory], pointers: Any, mask: Any) -> None:
        addresses = pointers.data
        if mask is not None:
            addresses = addresses[np.broadcast_to(np.asarray(mask.data, dtype=bool), addresses.shape)]
        if addresses.size == 0:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if any(memory.start <= low and high < memory.end for memory in allowed):
            return
        for memory in allowed:
            addresses = addresses[(addresses < memory.start) | (addresses >= memory.end)]
        if addresses.size:
            stray = int(addresses.flat[0])
            nearest = min(memories, key=lambda memory: max(memory.start - stray, stray - memory.end + 1))
            if nearest.start <= stray < nearest.end:
                raise IndexError(f"{verb} the input {nearest.name}")
            size = nearest.end - nearest.start
            raise IndexError(f"{verb} out of bounds: byte {stray - nearest.start} of {nearest.name}, which has {size}")

    def checked_load(self: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        check("reads", memories, pointers, mask)
        return load(self, pointers, mask, *rest, **named)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check("writes", writable, pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def checked_update(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check("writes", writable, pointers, mask)
        return update(self, operation, pointers, value, mask, *rest)

    def checked_swap(self: Any, pointers: Any, *rest: Any) -> Any:
        check("writes", writable, pointers, None)
        return swap(self, pointers, *rest)

    yield builder, "create_masked_load", checked_load
    yield builder, "create_masked_store", checked_store
    yield builder, "create_atomic_rmw", checked_update
    yield builder, "create_atomic_cas", checked_swap
