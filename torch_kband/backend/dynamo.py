"""Reading what Dynamo leaves on a graph and on a compiled function. Its private API is used here alone."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_symbols
from torch.utils._pytree import tree_leaves

from torch_kband.region.graph import TensorSpec

Autocasts = tuple[tuple[Any, ...], ...]  # the arguments of each autocast block around a node, outermost first
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
SYMBOLIC = "a size or number is symbolic; compile with dynamic=False for one kernel a shape"
SET_GRAD_MODE = torch._C._set_grad_enabled
_RESHAPES = frozenset(
    {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "resize_", "resize_as_", "as_strided_"}
    | {"set_"}
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n?(.*)')


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}".removesuffix(": ")


@dataclass(frozen=True)
class Compile:
    """The arguments of a call of `torch.compile`."""

    backend: Any = None
    mode: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    dynamic: bool = False  # from the first call on


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(node: Node) -> bool:
    value = example(node)
    return isinstance(value, FakeTensor) and value.layout == torch.strided and not value.is_nested


def is_unpacked(node: Node) -> bool:
    """Whether it is a call with several results. Such a call is read as part of each `getitem` that takes one."""
    several = node.op != "placeholder" and isinstance(example(node), tuple | list)
    return several and all(user.target is operator.getitem for user in node.users)


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def is_erased(node: Node) -> bool:
    return node._erased


def reshapes(node: Node) -> bool:
    """Whether it changes a tensor's sizes in place. Dynamo's example of that tensor then has only the last ones."""
    return node.op.startswith("call") and name_of(node) in _RESHAPES


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_checkpoint(node: Node) -> bool:
    return name_of(node) == "tag_activation_checkpoint"


def bodies_of(node: Node) -> list[Graph]:
    """The graphs that a higher-order call runs."""
    names = [str(source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    values = [operator.attrgetter(name)(node.graph.owning_module) for name in names]
    return [value.graph for value in values if isinstance(value, GraphModule)]


def may_have_tangents(graph: Graph) -> bool:
    enters = any(node.op == "call_function" and name_of(node) == "_make_dual" for node in graph.nodes)
    return enters or torch.autograd.forward_ad._current_level >= 0


def is_fused_attention(node: Node) -> bool:
    return node.target is torch.nn.functional.scaled_dot_product_attention


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def is_symbolic(node: Node) -> bool:
    value = example(node)
    if isinstance(value, FakeTensor) and not value._has_symbolic_sizes_strides:  # the usual case, and far quicker
        return False
    return any(isinstance(x, (torch.Tensor, *SYMBOLS)) and has_free_symbols(x) for x in tree_leaves(value))


def concrete(value: Any) -> Any:
    """A symbol's value in the traced call, read without adding a guard. None if data decides it."""
    return value.node.hint if isinstance(value, SYMBOLS) else value


def must_stay_dynamic(argument: Any) -> bool:
    """After `mark_dynamic`, a guard on its size is an error."""
    return bool(getattr(argument, "_dynamo_dynamic_indices", None))


def keep_dynamic(x: torch.Tensor, dims: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(x, list(dims))


def reads_a_size_from_data(node: Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def symbols_in(value: Any) -> set[Any]:
    return {s for x in tree_leaves(value) if isinstance(x, (torch.Tensor, *SYMBOLS)) for s in free_symbols(x)}


def spec_of(node: Node) -> TensorSpec | None:
    tensor = example(node)
    shape, strides = tuple(map(concrete, tensor.shape)), tuple(map(concrete, tensor.stride()))
    offset = concrete(tensor.storage_offset())
    if None in (*shape, *strides, offset):
        return None
    return TensorSpec(shape, strides, tensor.dtype, offset * tensor.element_size() % 16 == 0)


def memory_of(node: Node) -> int:
    """Equal for tensors that share memory."""
    storage = example(node).untyped_storage()
    return int(getattr(storage, "kband_stands_for", storage)._cdata)


def inherit_memory(new: Node, old: Node) -> None:
    """For a node that takes another's place: the examples of later views still lie in the old one's memory."""
    storage = example(old).untyped_storage()
    example(new).untyped_storage().kband_stands_for = getattr(storage, "kband_stands_for", storage)


def line_of(node: Node) -> Line | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return Line(frames[-1][0], int(frames[-1][1]), frames[-1][2].strip()) if frames else None


def line_text(node: Node) -> str:
    return str(line_of(node) or "unknown line")


def trace_to(line: str) -> str | None:
    """A stack trace of which `line_of` gives this line."""
    parts = re.fullmatch(r"(.*?):(\d+)(?:: (.*))?", line, re.DOTALL)
    return parts and f'  File "{parts[1]}", line {parts[2]}, in loop\n    {parts[3] or ""}\n'


def autocasts_of(graph: Graph, open_blocks: Autocasts = ()) -> dict[Node, Autocasts]:
    found: dict[Node, Autocasts] = {}
    for node in graph.nodes:
        if node.target is ENTER_AUTOCAST:
            open_blocks = (*open_blocks, node.args)
        elif node.target is EXIT_AUTOCAST:
            open_blocks = open_blocks[:-1]
        found[node] = open_blocks
    return found


@contextmanager
def under(autocasts: Autocasts) -> Iterator[None]:
    with ExitStack() as stack:
        for arguments in autocasts:
            stack.enter_context(torch.autocast(*arguments))
        yield


def call(node: Any, args: Any, kwargs: Any) -> Any:
    """Of a node, or of anything else that has its `target`."""
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


@contextmanager
def on_examples(node: Node, gradients: bool = False) -> Iterator[None]:
    """Calls inside give example values like this tensor's, with no casts by autocast."""
    tensor = example(node)
    unhooked = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()  # as a checkpoint sets them
    with tensor.fake_mode, torch.set_grad_enabled(gradients), torch._C._DisableAutocast(), unhooked:
        yield


def version_of(tensor: torch.Tensor) -> int:
    """Rises with each write to it or to a view of it."""
    return tensor._version


def backends_in(backend: Any) -> Iterator[Any]:
    """From Dynamo's outermost wrapper to the function itself."""
    while backend:
        yield backend
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None)


def uncompiled(fn: Callable[..., Any]) -> tuple[Callable[..., Any], Compile | None]:
    """What runs `fn` without `torch.compile`, and the outermost such call that was made on it."""
    if isinstance(fn, torch._dynamo.OptimizedModule):  # Dynamo would take its forward, and skip its hooks
        plain, inner = uncompiled(fn._orig_mod)
        return plain, _compile_of(fn.dynamo_ctx) or inner
    if isinstance(fn, torch.nn.Module):
        forward, of_forward = uncompiled(fn.forward)
        if fn._compiled_call_impl:  # by `Module.compile`
            return fn._call_impl, uncompiled(fn._compiled_call_impl)[1]
        if of_forward is None:
            return fn, None
        has_hooks = fn._forward_pre_hooks or fn._forward_hooks
        return torch._dynamo.external_utils.wrap_inline(fn) if has_hooks else forward, of_forward
    if isinstance(fn, MethodType):
        plain, found = uncompiled(fn.__func__)
        return MethodType(plain, fn.__self__) if found else fn, found
    if isinstance(fn, FunctionType) and (plain := torch._dynamo.eval_frame.innermost_fn(fn)) is not fn:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))
        if "self" in cells and (found := _compile_of(cells["self"].cell_contents)):
            return plain, found
    return fn, None


def _compile_of(context: Any) -> Compile | None:
    for wrapper in backends_in(getattr(context, "callback", None)):
        if isinstance(wrapper, torch._TorchCompileWrapper):
            given = wrapper.kwargs
            return Compile(wrapper.compiler_fn, given.get("mode"), given.get("options", {}), bool(wrapper.dynamic))
        if isinstance(wrapper, torch._TorchCompileInductorWrapper):
            return Compile(wrapper)
    return None


def code_being_compiled() -> CodeType:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code


def forget(code: CodeType) -> None:
    """Drop Dynamo's compiled versions of a function, so that they do not count towards its recompile limit."""
    torch._dynamo.eval_frame.reset_code(code)


def stall_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)
