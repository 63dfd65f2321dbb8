"""A custom op that launches Triton kernels, from its node to the call of a faster relative."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.launches.memory import Fill
from torch_kband.backend.launches.plan import PlanWriter
from torch_kband.backend.launches.recording import Recorder
from torch_kband.backend.ledger import Ledger
from torch_kband.backend.loops.programs import arguments_of, operands_of
from torch_kband.backend.ops.reads import Reads, Unfollowable
from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.shares import Share
from torch_kband.backend.splice import add_call, add_result, operator_for
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.template import parse_template
from torch_kband.region.graph import OwnKernel, Region, TensorSpec


def region_of(node: Node, reads: Reads, device: torch.device) -> Region | None:
    """None if the body does not use Triton. Raises `Kept` if it does more than a kernel file can."""
    operands = operands_of(node)
    specs = [spec for x in operands if (spec := dynamo.spec_of(x)) and dynamo.example(x).device == device]
    if len(specs) != len(operands):
        return None
    recorder = Recorder(reads, specs, device)
    try:
        outputs = _outputs(recorder.run(*arguments_of(node, recorder.inputs)), node)
        if all(isinstance(event, Fill) for event in recorder.events):
            return None
        writer = PlanWriter(recorder, outputs)
        own = OwnKernel(writer.text(), tuple(writer.configs))
        region = own.region(specs, [TensorSpec.of(x) for x in _examples(node)])
        parse_template(own.text, region)
        return region
    except KernelError as error:
        reason = f"as a kernel file it is refused: {error}"
    except Unfollowable as error:
        reason = str(error)
    except Exception as error:
        reason = f"without data it raises {type(error).__name__}: {error}"
    if not recorder.uses_triton:
        return None
    raise Kept(Cause.NOT_LIFTED, f"the custom op's Triton kernel stays as it is, because {reason}")


def replace_op(
    node: Node,
    region: Region,
    device: torch.device,
    line: str,
    ledger: Ledger,
    real_inputs: Callable[[], list[torch.Tensor] | None],
    share: Callable[[], Share],
) -> None:
    with ledger.attempt(line) as attempt:
        sizes = [prod(spec.shape) for spec in region.specs]
        if 0 in sizes:
            raise Kept(Cause.TOO_SMALL, "a tensor is empty")
        if device.type == "cuda" and sum(sizes) < ledger.min_elements:
            raise Kept(Cause.TOO_SMALL, f"its tensors have fewer than {ledger.min_elements:,} entries")

        def checked_inputs() -> list[torch.Tensor] | None:
            if (values := real_inputs()) is None and any(spec.is_integer for spec in region.inputs):
                raise Kept(Cause.NOT_LIFTED, "its kernel takes integers, and no real ones can be had to check it on")
            return values

        target = operator_for(ledger.kernel(attempt, region, device, checked_inputs, share), region, device)
        graph = node.graph
        with graph.inserting_before(node):
            call = add_call(graph, target, operands_of(node), _examples(node), node)
            result = add_result(call, 0, node) if dynamo.is_tensor(node) else call
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _examples(node: Node) -> list[torch.Tensor]:
    return [dynamo.example(node)] if dynamo.is_tensor(node) else list(dynamo.example(node))


def _outputs(result: Any, node: Node) -> list[torch.Tensor]:
    def layout(x: torch.Tensor) -> tuple[object, ...]:
        return x.shape, x.dtype, x.device, [stride for size, stride in zip(x.shape, x.stride()) if size > 1]

    outputs = list(result) if isinstance(result, tuple | list) else [result]
    if not (outputs and all(isinstance(x, torch.Tensor) for x in outputs)):
        raise Unfollowable("it returns something other than tensors")
    if list(map(layout, outputs)) != list(map(layout, _examples(node))):
        raise Unfollowable("its results are not laid out as its fake implementation says")
    return outputs
