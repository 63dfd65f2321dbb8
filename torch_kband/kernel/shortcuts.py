"""Patches that make Triton's interpreter faster, and change none of its results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from torch_kband.kernel.emulation import Patch

_scan_by_elements = interpreter.ScanOps.generic_scan
_reduce_by_elements = interpreter.ReduceOps.generic_reduce
_find_numpy_dtype = interpreter._get_np_dtype
_numpy_dtypes: dict[str, np.dtype] = {}


class _Branches(Exception):
    """A combining function has asked whether a value is true, which differs from one element to the next."""


def speed_patches() -> Iterator[Patch]:
    # Outside debug mode Triton computes its overflow checks and then drops them, which takes half of a launch's time.
    builder = interpreter.interpreter_builder
    yield builder, "options", replace(builder.options, sanitize_overflow=False)
    yield interpreter, "_get_np_dtype", _numpy_dtype
    yield interpreter.ScanOps, "generic_scan", _scan
    yield interpreter.ReduceOps, "generic_reduce", _reduce


def _numpy_dtype(dtype: Any) -> np.dtype:
    """Triton builds its table anew for each operation."""
    if (name := dtype.scalar.name) not in _numpy_dtypes:
        _numpy_dtypes[name] = _find_numpy_dtype(dtype)
    return _numpy_dtypes[name]


def _without_branches() -> Any:
    def refuse(value: Any) -> bool:
        raise _Branches

    return mock.patch.multiple(tl.tensor, __bool__=refuse, __index__=refuse)


def _reduce(reduction: Any, tiles: Sequence[Any]) -> Any:
    """The last slice of a scan."""
    if reduction.axis is None or reduction.keep_dims or len(tiles[0].shape) < 2:
        return _reduce_by_elements(reduction, tiles)
    try:
        with _without_branches():
            running = _scan_by_slices(reduction, tiles)
    except _Branches:
        return _reduce_by_elements(reduction, tiles)
    return [reduction.to_tensor(x.handle.data.take(-1, reduction.axis), x.dtype) for x in running]


def _scan(scan: Any, tiles: Sequence[Any]) -> Any:
    try:
        with _without_branches():
            return _scan_by_slices(scan, tiles)
    except _Branches:
        scan.axis %= len(tiles[0].shape)  # Triton would misread a negative one
        return _scan_by_elements(scan, tiles)


def _scan_by_slices(scan: Any, tiles: Sequence[Any]) -> list[Any]:
    results = [tile.handle.data.copy() for tile in tiles]
    slices = [np.moveaxis(result, scan.axis, 0) for result in results]
    for step in range(1, len(slices[0])):
        operands = (scan.to_tensor(x[at], tile.dtype) for at in (step - 1, step) for x, tile in zip(slices, tiles))
        combined = scan.combine_fn.fn(*operands)
        for x, value in zip(slices, combined if isinstance(combined, tuple) else [combined]):
            x[step : step + 1] = value.handle.data if isinstance(value, tl.tensor) else value
    return [scan.to_tensor(result, tile.dtype) for result, tile in zip(results, tiles)]
