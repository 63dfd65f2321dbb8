"""A marked call enters the graph as one operator, which runs the Python function if kband leaves it there."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torch_kband.region.graph import TensorSpec

NAMESPACE = "kband_op"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_registering = threading.Lock()
_names: set[str] = set()

Flat = Callable[..., Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Signature:
    """All that compiled code knows of the operator."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    devices: tuple[torch.device, ...]  # of the outputs
    differentiable: tuple[int, ...] = ()  # the outputs that have gradients
    reached: tuple[int, ...] = ()  # the inputs that get them


def define(function: Flat, signature: Signature, content: str) -> torch._ops.OpOverload:
    """Compile caches know an operator by name alone.

    Forward and backward are both calls by name, so cached code holds nothing of them but the signature, which the name
    is a hash of. Within a process no name is used twice.
    """
    stem = "call_" + hashlib.sha256(f"{signature} {content}".encode()).hexdigest()[:20]

    def forward(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with torch.no_grad():
            # Detached, because autograd forbids writing to a view that an operator made.
            return [_laid_out(x, spec).detach() for x, spec in zip(function(*inputs), signature.outputs)]

    def results(*_: torch.Tensor) -> list[torch.Tensor]:
        return [spec.empty(device) for spec, device in zip(signature.outputs, signature.devices)]

    with _registering:
        name = next(name for number in itertools.count() if (name := f"{stem}_{number}") not in _names)
        _names.add(name)
        operator = _register(name, len(signature.inputs), forward, results)
        if signature.reached:
            _register_gradients(operator, name, function, signature)
        else:
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return operator


def _register(name: str, count: int, real: Flat, fake: Flat) -> torch._ops.OpOverload:
    parameters = ", ".join(f"Tensor in{number}" for number in range(count))
    _library.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _register_gradients(operator: Any, name: str, function: Flat, signature: Signature) -> None:
    count = len(signature.inputs)

    def differentiate(inputs: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], again: bool) -> Any:
        outputs, wanted = function(*inputs), [inputs[number] for number in signature.reached]
        return torch.autograd.grad([outputs[n] for n in signature.differentiable], wanted, incoming, create_graph=again)

    def recompute(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with _autograd_restored():
            inputs = [x.detach().requires_grad_(n in signature.reached) for n, x in enumerate(tensors[:count])]
            gradients = differentiate(inputs, tensors[count:], again=False)
        return [x.clone(memory_format=torch.contiguous_format) for x in gradients]  # autograd's may share memory

    def results(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensors[number].new_empty(tensors[number].shape) for number in signature.reached]

    gradients_of = _register(f"{name}_backward", count + len(signature.differentiable), recompute, results)

    def save(ctx: Any, inputs: Sequence[torch.Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    def backward(ctx: Any, incoming: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
        incoming = [incoming[number] for number in signature.differentiable]
        if torch.is_grad_enabled():  # for a second derivative; views, because one input may come from another
            gradients = differentiate([x.view_as(x) for x in ctx.saved_tensors], incoming, again=True)
        else:
            gradients = gradients_of(*ctx.saved_tensors, *incoming)
        found = dict(zip(signature.reached, gradients))
        return tuple(found.get(number) for number in range(count))

    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


@contextmanager
def _autograd_restored() -> Iterator[None]:
    """An operator's kernel runs with autograd's dispatch keys switched off."""
    views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with views, torch.inference_mode(False), torch.enable_grad():
        yield


def _laid_out(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if tensor.stride() == spec.strides and not tensor.storage_offset():
        return tensor
    result = spec.empty(tensor.device)
    repeats = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in spec.strides)
    result[repeats].copy_(tensor[repeats])
    return result
