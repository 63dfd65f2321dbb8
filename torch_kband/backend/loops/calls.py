"""What a node does, told from its name and example alone. A long loop has too many nodes to trace one by one."""

import operator
import re
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kband.backend import dynamo

_OWN_MODULES = re.compile(r"(torch(\.(nn\.functional|functional|special|linalg|_tensor|_C(\._\w+)?))?|_?operator)$")
_UPDATES = frozenset(
    {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior", "ixor"}
    | {"ilshift", "irshift"}
)
_EFFECTS = re.compile(
    r"^rand|dropout|bernoulli|multinomial|poisson|gumbel|rrelu|attention|batch_norm|instance_norm|requires_grad"
    r"|^(normal|uniform|exponential|cauchy|geometric|log_normal)_?$|_dual|_batch_dim|_for_grad|_data|foreach"
)
_COSTLY = re.compile(
    r"linear|^(add)?mm$|conv|cum|sort|topk|embedding|fft|linalg_(?!(vector_)?norm)|softmax|scatter|strided"
)


@cache
def _is_plain(target: Any) -> bool:
    name = str(getattr(target, "__name__", target)).split(".")[0]
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        is_torch = str(target).startswith("aten.")
    else:
        is_torch = isinstance(target, str) or bool(_OWN_MODULES.match(getattr(target, "__module__", None) or ""))
    return is_torch and not _EFFECTS.search(name)


def is_plain(node: Node) -> bool:
    """Whether it is one of torch's calls on tensors, with no effect but on the tensors that `written` names."""
    if node.op not in ("call_function", "call_method"):
        return False
    if dynamo.name_of(node) == "dropout" and is_alias(node):  # in evaluation
        return not written(node)
    gives_tensors = dynamo.is_tensor(node) or dynamo.is_unpacked(node) or node.target is operator.setitem
    return gives_tensors and _is_plain(node.target) and not dynamo.reshapes(node)


def is_cheap(node: Node) -> bool:
    """Whether it may be worth showing to `carve`, which has the last word."""
    name = dynamo.name_of(node)
    if name in ("matmul", "bmm", "einsum") and any(_is_weight(source) for source in node.all_input_nodes):
        return False
    return is_plain(node) and not _COSTLY.search(name) and not dynamo.is_symbolic(node)


def _is_weight(node: Node) -> bool:
    return isinstance(dynamo.example(node), torch.nn.Parameter) and dynamo.example(node).dim() == 2


def is_autocast(node: Node) -> bool:
    return node.target in (dynamo.ENTER_AUTOCAST, dynamo.EXIT_AUTOCAST)


def is_one_of_several(node: Node) -> bool:
    return node.target is operator.getitem and isinstance(dynamo.example(node.all_input_nodes[0]), tuple | list)


def tensors_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return [node for node in found if dynamo.is_tensor(node)]


def read(node: Node) -> set[int]:
    """The memories of its operands."""
    return {dynamo.memory_of(source) for source in node.all_input_nodes if dynamo.is_tensor(source)}


def written(node: Node) -> set[int]:
    """The memories that a plain call changes."""
    name = dynamo.name_of(node)
    targets = [node.kwargs["out"]] if "out" in node.kwargs else []
    is_update = name.strip("_") in _UPDATES or (name[-1:] == "_" and name[-2:] != "__" and name not in ("and_", "or_"))
    # A function of `torch.nn.functional` may take `inplace` by position.
    by_flag = getattr(node.target, "__module__", None) == "torch.nn.functional" and name != "dropout"
    if is_update or node.kwargs.get("inplace") or (by_flag and any(x is True for x in node.args) and is_alias(node)):
        targets += node.args[:1] or list(node.kwargs.values())[:1]
    return {dynamo.memory_of(target) for target in tensors_in(targets)} if targets else set()


def may_write(node: Node) -> set[int]:
    return written(node) if is_plain(node) else read(node)


def is_alias(node: Node) -> bool:
    """Whether its result is a view or another name of an operand."""
    if not dynamo.is_tensor(node):
        return False
    return dynamo.memory_of(node) in read(node.all_input_nodes[0] if is_one_of_several(node) else node)
