"""Copies of the inputs that a backward pass reads after the graph has changed them in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.grad_modes import is_ever_written

_MOST_CALLS = 16  # between a graph's input and a region's, that Inductor may repeat in the backward pass

_library = torch.library.Library("kband", "FRAGMENT")
_library.define("snapshot(Tensor source) -> Tensor")
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("kband::snapshot", lambda source: source.clone(), lib=_library)
torch.library.register_autograd("kband::snapshot", lambda _, incoming: incoming, lib=_library)


def snapshot_for(node: Node) -> Callable[..., Any] | None:
    """The call that copies it, if it needs one.

    Inductor drops a needless clone. But it also drops one of a graph's input that is overwritten later, such as a
    carried state, and its backward pass then reads the new values. It cannot see into kband's own copy.
    """
    source = node
    for _ in range(_MOST_CALLS):
        if source.op in ("placeholder", "get_attr") and is_ever_written(source):
            return torch.ops.kband.snapshot.default
        operands = [x for x in source.all_input_nodes if dynamo.is_tensor(x)]
        if len(operands) != 1:
            break
        [source] = operands
    return torch.ops.aten.clone.default if is_ever_written(node) else None
