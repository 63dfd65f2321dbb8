"""A way around a fault of Inductor's in torch 2.11, which ends the backward pass of models such as RWKV.

Where it fuses a sum over rows with one over columns, the first comes out flat, whatever shape the graph gave it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

_SETTING = "post_grad_custom_post_pass"
_SUM, _RESHAPE = torch.ops.aten.sum.dim_IntList, torch.ops.aten.reshape.default


class FlatSums(CustomGraphPass):
    """Makes each sum that gives a vector flat to begin with, and reshapes it afterwards, which costs nothing."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=_SUM):
            result = node.meta["val"]
            long = [dim for dim, size in enumerate(result.shape) if not statically_known_true(size == 1)]
            if len(node.args) < 3 or not node.args[2] or len(long) != 1:
                continue
            others = [dim for dim in range(result.ndim) if dim not in long]
            if not others:
                continue
            with graph.inserting_before(node):
                flat = graph.call_function(_SUM, (node.args[0], others), dict(node.kwargs))
            with result.fake_mode:
                flat.meta = node.meta | {"val": result.reshape(-1)}
            node.target, node.kwargs = _RESHAPE, {}
            node.args = (flat, [-1 if dim in long else 1 for dim in range(result.ndim)])

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def with_flat_sums(options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor has room for one such pass, and the user's own goes first."""
    return dict(options) if options.get(_SETTING, getattr(config, _SETTING)) else {**options, _SETTING: FlatSums()}
