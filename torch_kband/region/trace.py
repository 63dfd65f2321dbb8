"""Recording the ATen calls of a function as a region. The private dispatch and fake-tensor API is used here alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_kband.region.graph import Here, Ref, Region, Step, TensorSpec, TorchName

_PLAIN = (bool, int, float, str, torch.dtype, type(None))


class Untraceable(Exception):
    """The function does something that a region cannot hold."""


@dataclass(frozen=True)
class Trace:
    region: Region  # in-place calls appear as their pure twins
    written: frozenset[int]  # the inputs whose memory was changed
    faithful: bool  # False if a write to a view, or a call outside ATen, makes the region differ from the function
    foreign: bool  # it calls an operator outside ATen, which may do anything


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.tensors = list(inputs)  # keeps them alive, so that their ids stay theirs
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self.steps: list[Step] = []
        self.written: set[int] = set()
        self.stale: set[int] = set()
        self.faithful, self.foreign = True, False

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
            name = name.replace("__i", "__", 1) if name.startswith("__") else name.removesuffix("_")
            twin = getattr(getattr(torch.ops.aten, name, None), overload, None)
            self.faithful &= twin is not None and twin is not func and torch.Tag.inplace_view not in func.tags
        self.foreign |= func.namespace != "aten"
        self.faithful &= bool(results) and not self.foreign
        self._record(name, overload, named, results)
        if (
            targets
            and self.faithful
            and len({x.dtype for x in named.values() if isinstance(x, torch.Tensor)} - {torch.bool}) > 1
        ):
            self._record(
                "_to_copy", "default", {"self": result, "dtype": results[0].dtype}, results[:1]
            )  # no promotion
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
                value = constant.tolist() if constant.dim() == 0 else constant.flatten().tolist()[0]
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
def fake_tensors() -> Iterator[None]:
    """Tensors made inside have shapes and no data, and Dynamo's own tracing state is left alone."""
    with (
        torch._guards.tracing(None),
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.no_grad(),
        FakeTensorMode(),
    ):
        yield


def fake_tensor(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    offset = 0 if spec.aligned else 1
    memory = torch.empty(spec.span + offset, dtype=spec.dtype, device=device)
    return memory.as_strided(spec.shape, spec.strides, offset)


def trace(fn: Callable[..., Any], specs: Sequence[TensorSpec], devices: Sequence[torch.device]) -> Trace:
    """What `fn` does to tensors like these, under the autocast state of the caller."""
    with fake_tensors():
        inputs = [fake_tensor(spec, device) for spec, device in zip(specs, devices)]
        try:
            with _Recorder(inputs) as recorder:
                result = fn(*inputs)
        except Exception as error:
            raise Untraceable(f"{type(error).__name__}: {error}") from error
    outputs = tuple(recorder._encode(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
    allow_tf32 = any(device.type == "cuda" for device in devices) and _tf32_allowed()
    region = Region(tuple(specs), tuple(recorder.steps), outputs, allow_tf32)
    return Trace(region, frozenset(recorder.written), recorder.faithful, recorder.foreign)


def _tf32_allowed() -> bool:
    # The older flags raise once this one has been set, while this one follows them.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def trace_region(fn: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Region:
    traced = trace(fn, [TensorSpec.of(x) for x in inputs], [x.device for x in inputs])
    if not traced.faithful:
        raise Untraceable("the function writes through a view or calls something outside ATen")
    return traced.region
