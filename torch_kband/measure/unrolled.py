"""What is known of Inductor's code for an unrolled loop without compiling it."""

from collections.abc import Mapping
from typing import Any

from torch_kband.measure.roles import Flow
from torch_kband.region.activity import sources_of
from torch_kband.region.graph import PRODUCTS, Loop, Region

_OPERATIONS_A_SECOND = 10  # that Inductor compiles, the worker's start included
_WITH_BACKWARD = 3  # operations for each one of the forward pass
_FUSED_AT_MOST = 64  # the default of its max_fusion_size
_JOINED_AT_MOST = 8  # and of max_pointwise_cat_inputs: more rows are each stored by a node of their own
# Milliseconds that no machine beats.
_LAUNCH, _LAUNCH_IN_A_GRAPH, _VIEW = 2e-3, 5e-4, 2e-4
_FUSING_PRODUCTS = ("coordinate_descent_tuning", "triton.native_matmul")


def steps_compiled_in(region: Region, seconds: float) -> int:
    """About how long its loops may be."""
    operations = sum(not step.is_view for loop in region.forward.loops for step in loop.body.steps)
    operations *= _WITH_BACKWARD if region.gradient else 1
    return int(seconds * _OPERATIONS_A_SECOND / max(operations, 1))


def overhead_milliseconds(region: Region, options: Mapping[str, Any]) -> float:
    """What a whole call takes at least, however small its tensors are."""
    launches = views = 0.0
    active = sources_of(region.forward, region.gradient.wanted if region.gradient else ())
    for loop in region.forward.loops:
        rows, products = _stateful_counts(loop)
        rows += sum(bool(active[ref.number]) for ref in set(loop.sequences))  # each has a row of gradients
        rows *= loop.length > options.get("max_pointwise_cat_inputs", _JOINED_AT_MOST)
        products *= not any(options.get(name) for name in _FUSING_PRODUCTS)
        launches += loop.length * max(rows / options.get("max_fusion_size", _FUSED_AT_MOST), min(products, 1))
        views += loop.length * rows  # the host makes one of the result for each row
    return launches * _LAUNCH_IN_A_GRAPH if options.get("triton.cudagraphs") else launches * _LAUNCH + views * _VIEW


def _stateful_counts(loop: Loop) -> tuple[int, int]:
    """Of the rows and the matrix products that read the state, since others may be shared between steps."""
    body, count = loop.body, len(loop.carries)
    flow = Flow(body)
    stateful = {number for carry in range(count) for number in flow.follow(carry, lambda *_: True)[1]}
    sums = [list(step.refs())[-2:] for step in body.steps if step.name in PRODUCTS]
    products = sum(
        body.specs[x.number].shape[-1] > 1 and not stateful.isdisjoint((x.number, y.number)) for x, y in sums
    )
    return len({ref.number for ref in body.outputs[count:]} & stateful), products
