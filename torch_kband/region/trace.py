"""Recording the ATen calls of a function as a region. Private dispatch API is used here and in `rolling.ghosts`."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_kband.region.graph import Here, Ref, Region, Step, TensorSpec, TorchName

_PLAIN = (bool, int, float, str, torch.dtype, type(None))
_thread = threading.local()


class Untraceable(Exception):
    """The function does something that a region cannot hold."""


@dataclass(frozen=True)
class Trace:
    region: Region  # in-place calls appear as their pure twins
    written: frozenset[int]  # the inputs whose memory was changed
    faithful: bool  # False if a write to a view, or a call outside ATen, makes the region differ from the function
    foreign: bool  # it calls an operator outside ATen, which may do anything
    random: bool


def pure_name(name: str) -> str:
    return name.replace("__i", "__", 1) if name.startswith("__") else name.removesuffix("_")


def pure_overload(name: str, in_place: Any) -> str | None:
    """The overload with the same parameters. Its name can differ: the twin of pow_.Scalar is pow.Tensor_Scalar."""

    def parameters(schema: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema.arguments if not argument.is_out]

    packet = getattr(torch.ops.aten, name, None)
    schemas = {overload: getattr(packet, overload)._schema for overload in packet.overloads()} if packet else {}
    pure = (overload for overload, schema in schemas.items() if not schema.is_mutable)
    return next((overload for overload in pure if parameters(schemas[overload]) == parameters(in_place)), None)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.tensors = list(inputs)  # keeps them alive, so that their ids stay theirs
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self.steps: list[Step] = []
        self.written: set[int] = set()
        self.stale: set[int] = set()
        self.faithful, self.foreign, self.random = True, False, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if func.namespace == "prim":
            return result
        schema = func._schema
        named = {argument.name: argument.default_value for argument in schema.arguments if not argument.kwarg_only}
        named |= dict(zip(named, args)) | kwargs
        name, overload = func.__name__.split(".")
        if name == "lift_fresh":
            self._record_constant(args[0], result)
            return result
        targets = [named.get(arg.name) for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        if targets:
            name = pure_name(name)
            overload = "" if any(arg.is_out for arg in schema.arguments) else pure_overload(name, schema) or ""
            is_own = name == "squeeze" and bool(self.steps) and args[0] is self.tensors[-1]  # as `vector @ matrix` does
            self.faithful &= bool(overload) and (is_own or torch.Tag.inplace_view not in func.tags)
        if "running_mean" in named and named.get("training"):  # batch norm's schemas do not admit that they write
            targets += [named["running_mean"], named["running_var"]]
            self.faithful = False
        self.random |= torch.Tag.nondeterministic_seeded in func.tags
        self.foreign |= func.namespace != "aten"
        self.faithful &= bool(results) and not self.foreign
        self._record(name, overload, named, results)
        dtypes = {x.dtype for x in named.values() if isinstance(x, torch.Tensor)} - {torch.bool}
        if targets and self.faithful and len(dtypes) > 1:  # the pure twin would promote
            self._record("_to_copy", "default", {"self": result, "dtype": results[0].dtype}, results[:1])
        for target in tree_leaves(targets):
            if isinstance(target, torch.Tensor):
                self._note_write(target)
        return result

    def _record(self, name: str, overload: str, named: dict[str, Any], results: list[torch.Tensor]) -> None:
        arguments = tuple((key, self._encode(value)) for key, value in named.items())
        self.steps.append(Step(name, overload, arguments, tuple(TensorSpec.of(result) for result in results)))
        for result in results:
            self.numbers[id(result)] = len(self.tensors)
            self.tensors.append(result)

    def _record_constant(self, constant: torch.Tensor, result: torch.Tensor) -> None:
        if isinstance(constant, FakeTensor) or constant.numel() != 1:
            self.faithful = False
            value = 0
        else:
            with unset_fake_temporarily():
                value = constant.flatten().tolist()[0]
        named = {"size": tuple(result.shape), "fill_value": value, "dtype": result.dtype, "device": result.device}
        self._record("full", "default", named, [result])

    def _note_write(self, target: torch.Tensor) -> None:
        memory = target.untyped_storage()._cdata
        sharing = [number for number, x in enumerate(self.tensors) if x.untyped_storage()._cdata == memory]
        self.written.update(number for number in sharing if number < len(self.inputs))
        self.stale.update(number for number in sharing if number != self.numbers.get(id(target)))

    def _encode(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            number = self.numbers.get(id(value), -1)
            self.faithful &= number >= 0 and number not in self.stale
            return Ref(number)
        if isinstance(value, torch.device):
            return Here()
        if isinstance(value, torch.layout | torch.memory_format):
            return TorchName(str(value).removeprefix("torch."))
        if isinstance(value, list | tuple):
            return tuple(self._encode(item) for item in value)
        self.faithful &= isinstance(value, _PLAIN)
        return value if isinstance(value, _PLAIN) else None


@contextmanager
def without_data(devices: Sequence[torch.device]) -> Iterator[None]:
    """Tensors made inside on these devices have shapes and no data, and Dynamo's own tracing state is left alone."""
    on_meta = bool(devices) and all(device.type == "meta" for device in devices)
    if not hasattr(_thread, "mode"):  # making one costs as much as a short trace
        _thread.mode = FakeTensorMode()
        _thread.mode.cache_enabled = False  # each call is traced once, so filling the cache is all cost
    with (
        torch._guards.tracing(None),
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.no_grad(),
        _unlogged(),
        nullcontext() if on_meta else _thread.mode,
    ):
        yield


@contextmanager
def _unlogged() -> Iterator[None]:
    """torch logs a traceback for each call that fails on fake tensors. Here that is an answer, not an error."""
    logger, thread = logging.getLogger(FakeTensor.__module__), threading.get_ident()

    def is_foreign(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_foreign)
    try:
        yield
    finally:
        logger.removeFilter(is_foreign)


def _empty(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    if spec.aligned:
        return spec.empty(device)
    return torch.empty(spec.span + 1, dtype=spec.dtype, device=device).as_strided(spec.shape, spec.strides, 1)


def trace(fn: Callable[..., Any], specs: Sequence[TensorSpec], devices: Sequence[torch.device]) -> Trace:
    """What `fn` does to tensors like these, under the autocast state of the caller."""
    with without_data(devices):
        inputs = [_empty(spec, device) for spec, device in zip(specs, devices)]
        try:
            with _Recorder(inputs) as recorder:
                result = fn(*inputs)
        except Exception as error:
            raise Untraceable(f"{type(error).__name__}: {error}") from error
    outputs = tuple(recorder._encode(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
    allow_tf32 = any(device.type == "cuda" for device in devices) and tf32_allowed()
    region = Region(tuple(specs), tuple(recorder.steps), outputs, allow_tf32)
    return Trace(region, frozenset(recorder.written), recorder.faithful, recorder.foreign, recorder.random)


def tf32_allowed() -> bool:
    # The older flags raise once this one has been set, while this one follows them.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def trace_region(fn: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Region:
    traced = trace(fn, [TensorSpec.of(x) for x in inputs], [x.device for x in inputs])
    if not traced.faithful:
        raise Untraceable("the function writes through a view or calls something outside ATen")
    return traced.region
