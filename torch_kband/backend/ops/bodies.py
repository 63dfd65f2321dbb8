"""The Python function that a node of Dynamo's graph hides."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.ops import scans
from torch_kband.backend.ops.custom_ops import open_custom_op
from torch_kband.backend.ops.reads import Reads
from torch_kband.backend.report import Kept, RegionReport
from torch_kband.region.graph import Region

if TYPE_CHECKING:
    from torch_kband.backend.dynamic.recordings import Recordings

Verify = Callable[[Sequence[Any], Mapping[str, Any]], None]
_SCANS: dict[str, Callable[..., Any]] = {"scan": scans.scan, "associative_scan": scans.associative_scan}


@dataclass(frozen=True)
class Body:
    # Takes the node's arguments, with a get_attr node as the module it names, and returns what the node returns.
    function: Callable[..., Any]
    line: str  # the user's "file:number: code"
    # Given real arguments, raises `Kept` if `function` is a twin that differs from what the node runs.
    verify: Verify | None = None
    program: Region | None = None  # `function` rolled already: its inputs are the node's arguments, in order
    is_marked: bool = False  # the node is kband's own, and Inductor would have compiled the function
    reads: Reads | None = None  # of a custom op: what its body reads, all of which is guarded
    recordings: "Recordings | None" = None  # of a marked function that has free sizes, in the place of `program`


_ATTRIBUTE = "_kband_body"
_thread = threading.local()


def body_of(node: Node) -> Body | None:
    """None if the node hides nothing. Raises `Kept` if what it hides must stay closed."""
    if node.op != "call_function":
        return None
    if isinstance(node.target, torch._ops.HigherOrderOperator) and dynamo.name_of(node) in _SCANS:
        return Body(_SCANS[dynamo.name_of(node)], dynamo.line_text(node))
    if isinstance(node.target, torch._ops.OpOverload | FunctionType) and _ATTRIBUTE in vars(node.target):
        return vars(node.target)[_ATTRIBUTE]
    opened = open_custom_op(node)
    return Body(opened[0], dynamo.line_text(node), reads=opened[1]) if opened else None


def register(target: Callable[..., Any], body: Body) -> None:
    vars(target)[_ATTRIBUTE] = body


def decline(line: str, why: Kept) -> None:
    vars(_thread).setdefault("declined", {})[line, str(why)] = None


def take_declined() -> list[RegionReport]:
    """The marked calls that did not become a node, since this thread last asked."""
    return [RegionReport(line, reason=reason) for line, reason in vars(_thread).pop("declined", ())]
