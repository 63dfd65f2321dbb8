"""One real run of a marked function on made-up values, for what a trace without data or gradients cannot tell."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from torch_kband.backend.dynamo import version_of
from torch_kband.backend.ops.calls import ORIGINAL, Call, Layout, Output, layout_of
from torch_kband.backend.ops.frames import Operand
from torch_kband.backend.ops.reads import Path, Unfollowable
from torch_kband.backend.report import Cause, Kept
from torch_kband.region.graph import TensorSpec


@dataclass(frozen=True)
class Blank:
    """An operand at other sizes."""

    spec: TensorSpec
    device: torch.device
    requires_grad: bool


def differs(detail: str) -> Kept:
    return Kept(Cause.FAILED_GATE, f"its same_as twin is refused, so the original runs: {detail}")


def _made_up(operand: Operand | Blank) -> torch.Tensor:
    """Inside the domain of most functions, and of every index."""
    spec, fill = operand.spec, 0.5 if operand.spec.dtype.is_floating_point else 0
    memory = torch.full((spec.span,), fill, dtype=spec.dtype, device=operand.device)
    return memory.as_strided(spec.shape, spec.strides).detach()


def real_layout(call: Call, which: Path, operands: Sequence[Operand]) -> Layout:
    inputs = [_made_up(x) for x in operands]
    with torch.no_grad():
        return layout_of(call.run(which, inputs), inputs)


def gradient_flow(
    call: Call, layout: Layout, operands: Sequence[Operand | Blank]
) -> tuple[tuple[int, ...], tuple[int, ...], frozenset[int]]:
    """The outputs that have gradients, the inputs that get them, and the leaves of the result that have none."""
    inputs = [_made_up(x).requires_grad_(x.requires_grad) for x in operands]
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # backward never runs
        result = call.run(ORIGINAL, inputs)
    outputs = layout.pick(result)
    waiting = [x.grad_fn for x in outputs if x.grad_fn]
    seen = set(waiting)
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= new
        waiting += new
    leaves = {id(getattr(node, "variable", None)) for node in seen}
    detached = set()
    for position, (leaf, value) in enumerate(zip(layout.leaves, tree_leaves(result))):
        if isinstance(leaf, Output) and not value.requires_grad:
            detached.add(position)
        elif isinstance(leaf, Output) and not outputs[leaf.number].requires_grad:
            raise Unfollowable("it returns a tensor both with and without gradients")
    differentiable = tuple(number for number, x in enumerate(outputs) if x.requires_grad)
    return differentiable, tuple(number for number, x in enumerate(inputs) if id(x) in leaves), frozenset(detached)


def check_original(call: Call, twin: Layout, operands: Sequence[Operand]) -> None:
    """The node is laid out like the twin's result, and must be able to hold the original's if the twin is refused."""
    with torch.inference_mode(False), torch.set_grad_enabled(False):
        inputs = [_made_up(x) for x in operands]
    versions, generators = list(map(version_of, inputs)), _generator_states(inputs)
    result = call.run(ORIGINAL, inputs)
    if versions != list(map(version_of, inputs)):
        raise Unfollowable("it writes to an input")
    if not all(map(torch.equal, generators, _generator_states(inputs))):
        raise Unfollowable("it draws random numbers")
    if any(isinstance(x, torch.Tensor) and x.requires_grad for x in tree_leaves(result)):
        raise Unfollowable("it needs gradients, and cannot be followed")
    own = layout_of(result, inputs)
    if (own.tree, own.leaves, own.devices, _shapes(own)) != (twin.tree, twin.leaves, twin.devices, _shapes(twin)):
        raise differs(f"it returns {_described(twin)}, and the original {_described(own)}")


def _generator_states(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state(x.device) for x in tensors if x.is_cuda)]


def _shapes(layout: Layout) -> list[str]:
    return [f"{spec.dtype}{list(spec.shape)}" for spec in layout.specs]


def _described(layout: Layout) -> str:
    leaves = [_shapes(layout)[x.number] if isinstance(x, Output) else x for x in layout.leaves]
    return str(layout.tree.unflatten(leaves)).replace("'", "")
