"""The Python body of a user's `torch.library.custom_op`. That module's private API is used here alone."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.ops.frames import guard_compiled_code
from torch_kband.backend.ops.reads import Checklist, Reads, Unfollowable, is_constant
from torch_kband.backend.ops.sandbox import Sandbox
from torch_kband.backend.report import Cause, Kept
from torch_kband.region.trace import Untraceable


def open_custom_op(node: Node) -> tuple[Callable[..., Any], Reads] | None:
    """Dynamo guards nothing that the body reads. So its reads are recorded when it is traced, and guarded here."""
    target = node.target
    name = getattr(target, "_qualified_op_name" if isinstance(target, torch._ops.OpOverloadPacket) else "_name", None)
    definition = OPDEFS.get(name) if isinstance(name, str) else None
    devices = {dynamo.example(x).device.type for x in node.all_input_nodes if dynamo.is_tensor(x)}
    if definition is None or not devices:
        return None
    device = next(iter(devices - {"cpu"}), "cpu")
    kernel = _kernel(definition, device)
    if kernel is None or is_constant(kernel):  # one of torch's own
        return None
    if definition._opoverload._schema.is_mutable:
        raise Kept(Cause.NOT_LIFTED, f"the custom op {name} writes to its arguments")
    if _casts(definition, device):
        raise Kept(Cause.NOT_LIFTED, f"the custom op {name} has an autocast rule of its own")
    reads = Reads(kernel)

    def body(*args: Any, **kwargs: Any) -> Any:
        try:
            return Sandbox(reads, {}).call((), args, kwargs)
        except Unfollowable as reason:
            raise Untraceable(f"the custom op {name} stays closed, because {reason}") from None

    checklist = cache(lambda: Checklist(reads, ()))  # made at the first check, when all tracing is over

    def holds() -> bool:
        return checklist().holds(_kernel(definition, device))

    def was_replaced() -> bool:
        """An op that stays reads for itself, and a guard would only make Dynamo compile again."""
        return not node.users or any(not user.users and user.op != "output" for user in node.users)

    guard_compiled_code(holds, f"what the custom op {name} reads is unchanged", was_replaced)
    return body, reads


def _kernel(definition: Any, device: str) -> Any:
    registered = device if device in definition._backend_fns else None
    if registered not in definition._backend_fns:
        return None
    if registered in definition._disabled_kernel:
        return definition._init_fn
    wrapper = definition._backend_fns[registered].__wrapped__
    return wrapper.__closure__[wrapper.__code__.co_freevars.index("fn")].cell_contents


def _casts(definition: Any, device: str) -> bool:
    by_device = getattr(definition, "_autocast_dtype", {})  # torch 2.11 has an attribute for each device
    return bool(by_device.get(device) or getattr(definition, f"_autocast_{device}_dtype", None))
