"""A marked call enters the graph as one operator, which runs the Python function if kband leaves it there."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torch_kband.backend.dynamic.forms import Form, Results, laid_out
from torch_kband.backend.library import Namespace, hashed_name
from torch_kband.region.graph import TensorSpec

NAMESPACE = "kband_op"
_namespace = Namespace(NAMESPACE)

Flat = Callable[..., Sequence[torch.Tensor]]
# The function's results by quicker means, or None. If its flag is set, only their gradients will be used.
Quick = Callable[[Sequence[torch.Tensor], bool], Sequence[torch.Tensor] | None]


@dataclass(frozen=True)
class Signature:
    """All that compiled code knows of the operator."""

    inputs: tuple[TensorSpec | Form, ...]
    outputs: tuple[TensorSpec, ...] | Results
    devices: tuple[torch.device, ...]  # of the outputs
    differentiable: tuple[int, ...] = ()  # the outputs that have gradients
    reached: tuple[int, ...] = ()  # the inputs that get them


def define(function: Flat, signature: Signature, content: str, quick: Quick = lambda *_: None) -> torch._ops.OpOverload:
    """Forward and backward are both calls by name, so cached code holds nothing of them but the signature.

    Within a process no name is used twice.
    """
    stem = hashed_name("call", f"{signature} {content}")
    outputs = signature.outputs

    def forward(*inputs: torch.Tensor) -> list[torch.Tensor]:
        specs = outputs.at(outputs.sizes_of(inputs)) if isinstance(outputs, Results) else outputs
        with torch.no_grad():
            values = _unshared(found, inputs) if (found := quick(inputs, False)) else function(*inputs)
            # Detached, because autograd forbids writing to a view that an operator made.
            return [laid_out(x, spec).detach() for x, spec in zip(values, specs)]

    def results(*inputs: torch.Tensor) -> list[torch.Tensor]:
        if isinstance(outputs, Results):
            return outputs.empty(inputs, signature.devices)
        return [spec.empty(device) for spec, device in zip(outputs, signature.devices)]

    with _namespace.lock:
        name = next(name for number in itertools.count() if (name := f"{stem}_{number}") not in _namespace.operators)
        operator = _register(name, len(signature.inputs), forward, results)
        if signature.reached:
            _register_gradients(operator, name, function, quick, signature)
        else:
            _namespace.library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return operator


def _register(name: str, count: int, real: Flat, fake: Flat) -> torch._ops.OpOverload:
    return _namespace.define(name, count, {"CompositeExplicitAutograd": torch.compiler.disable(real)}, fake)


def _register_gradients(operator: Any, name: str, function: Flat, quick: Quick, signature: Signature) -> None:
    count = len(signature.inputs)

    def differentiate(inputs: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], again: bool) -> Any:
        outputs, wanted = (
            (not again and quick(inputs, True)) or function(*inputs),
            [inputs[n] for n in signature.reached],
        )
        # At some sizes a part may be unused.
        pairs = [(outputs[n], x) for n, x in zip(signature.differentiable, incoming) if outputs[n].requires_grad]
        if not pairs:
            return list(map(torch.zeros_like, wanted))
        ends, seeds = zip(*pairs)
        return torch.autograd.grad(ends, wanted, seeds, create_graph=again, materialize_grads=True)

    def recompute(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with _autograd_restored():
            inputs = [x.detach().requires_grad_(n in signature.reached) for n, x in enumerate(tensors[:count])]
            gradients = differentiate(inputs, tensors[count:], again=False)
        return _unshared([x.contiguous() for x in gradients], tensors)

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

    torch.library.register_autograd(operator, backward, setup_context=save, lib=_namespace.library)


@contextmanager
def _autograd_restored() -> Iterator[None]:
    """An operator's kernel runs with autograd's dispatch keys switched off."""
    views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with views, torch.inference_mode(False), torch.enable_grad():
        yield


def _unshared(results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each at the start of a memory of its own, as an operator's results have to be."""
    taken, own = {x.untyped_storage().data_ptr() for x in inputs}, []
    for x in results:
        own.append(x.clone() if x.storage_offset() or x.data_ptr() in taken else x)
        taken.add(own[-1].data_ptr())
    return own
