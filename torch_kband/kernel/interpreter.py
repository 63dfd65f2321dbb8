"""Running a launch on the CPU through Triton's interpreter, in a process that also compiles.

TRITON_INTERPRET is read when Triton is imported and holds for the whole process. So jit functions stay as they are, and
for the length of one launch a call to one runs its Python body.
"""

import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, reduce
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from torch_kband.kernel.binding import Argument, Call
from torch_kband.kernel.emulation import Memory, Patch, arithmetic_patches, libdevice_patches, memory_patches
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.shortcuts import speed_patches
from torch_kband.kernel.source import LANGUAGE_LOCK, load_function, source_filename


def interpret(call: Call, memories: Sequence[Memory]) -> None:
    """`memories` are the inputs, outputs and buffers, in that order."""
    with LANGUAGE_LOCK:
        function = load_function(call.source, call.function)
        with _interpreting(memories):
            arguments = [_value(argument, memories) for argument in call.arguments]
            interpreter.interpreter_builder.set_grid_dim(*call.grid)
            try:
                for program in itertools.product(*map(range, call.grid)):
                    interpreter.interpreter_builder.set_grid_idx(*program)
                    function(*arguments)
            except Exception as error:
                raise KernelError(f"{call.function}{_line(error, call)}: {type(error).__name__}: {error}") from error


@contextmanager
def _interpreting(memories: Sequence[Memory]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", RuntimeWarning)
        # Triton patches whichever of its modules a function can see.
        stack.callback(interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        corrections = (*arithmetic_patches(), *libdevice_patches(), *memory_patches(memories))
        for patch in (*_language_patches(), *corrections, *speed_patches()):
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield


def _language_patches() -> Iterator[Patch]:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _python_body(function.fn)(*args, **kwargs)

    def as_method(function: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*args, **kwargs)

    yield JITFunction, "__call__", call
    yield interpreter.InterpretedFunction, "__call__", call
    yield tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item())
    yield tl, "range", _run_time_range
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            yield tl.tensor, name, as_method(member)


@lru_cache(maxsize=512)
def _python_body(function: FunctionType) -> Callable[..., Any]:
    # The rewriter adds names to a function's globals, so it gets a copy of them.
    builtins = {"range": _run_time_range, "min": _on_tiles(min, "minimum"), "max": _on_tiles(max, "maximum")}
    twin = FunctionType(function.__code__, builtins | function.__globals__, None, function.__defaults__)
    return interpreter.FunctionRewriter(twin).rewrite_ast()


def _run_time_range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any) -> Iterator[Any]:
    """As on a GPU, the loop variable is a scalar tensor, with its overflow and its rounding of quotients."""
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    wide = any(isinstance(bound, tl.tensor) and bound.dtype == tl.int64 for bound in (*bounds, step))
    for value in range(bounds[0], bounds[1], 1 if step is None else step):
        yield _integer(value, wide or not -(2**31) <= value < 2**31)


def _on_tiles(builtin: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        return reduce(getattr(tl, name), values) if any(isinstance(x, tl.tensor) for x in values) else builtin(*values)

    return extreme


def _integer(value: int, wide: bool) -> Any:
    dtype = tl.int64 if wide else tl.int32
    return tl.tensor(interpreter.TensorHandle(np.array([value], np.int64 if wide else np.int32), dtype), dtype)


def _value(argument: Argument, memories: Sequence[Memory]) -> Any:
    if argument.type == "constexpr":
        return argument.value
    if not argument.is_pointer:
        return _integer(argument.value, argument.type == "i64")
    pointer = tl.str_to_ty(argument.type, None)
    return tl.tensor(interpreter.TensorHandle(np.array([memories[argument.value].start], np.uint64), pointer), pointer)


def _line(error: Exception, call: Call) -> str:
    filename = source_filename(call.source)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    return f", line {frames[-1].lineno} `{frames[-1].line}`" if frames else ""
