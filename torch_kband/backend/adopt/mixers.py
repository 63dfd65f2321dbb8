"""The mixers that `adopt` knows, and the op that stands for each.

transformers copies a mixer under one name into every model that has it, so the name finds all relatives. A name proves
nothing: a token loop is traced as it is written, and a twin is checked against the function when it compiles.
"""

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from torch_kband.backend.adopt import recurrences
from torch_kband.backend.marking import mark

Function = Callable[..., Any]
Keywords = dict[str, Any]
# Makes one call, of the op or else of the function as it was.
Caller = Callable[[Function, Function, tuple[Any, ...], Keywords], Any]

_PACKING = ("cu_seqlens", "seq_idx")  # only extension packages keep packed sequences apart
_CACHES = ("cache", "past_key_values")
_WRAPPERS = ("transformers.integrations.", "transformers.utils.deprecation")


def _directly(op: Function, _: Function, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    return op(*args, **kwargs)


def _in_rows(op: Function, _: Function, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """A convolution leaves time innermost, where tensor cores want each head's channels."""
    is_turned = [isinstance(x, torch.Tensor) and x.dim() == 4 and x.stride(3) != 1 for x in args]
    return op(*[x.contiguous() if turned else x for x, turned in zip(args, is_turned)], **kwargs)


def _by_steps(op: Function, _: Function, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """These keywords only choose other ways to the same result."""
    return op(*args, **_without(kwargs, ("use_mambapy", "use_associative_scan")))


def _unless_one_step(keyword: str, dim: int) -> Caller:
    def call(op: Function, before: Function, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        return (before if keyword in kwargs and kwargs[keyword].shape[dim] == 1 else op)(*args, **kwargs)

    return call


def _from_no_state(op: Function, before: Function, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """For a layer that keeps its state in the cache itself, which an op must not change."""
    layer, caches = args[0], [kwargs[name] for name in _CACHES if kwargs.get(name) is not None]
    for cache in caches:
        is_known = hasattr(cache, "get_linear_cache") and hasattr(cache, "set_linear_cache")
        if not is_known or cache.get_linear_cache(layer.layer_idx) is not None:
            return before(*args, **kwargs)
    output, state = op(*args, **_without(kwargs, _CACHES))
    for cache in caches:
        cache.set_linear_cache(layer.layer_idx, state)
    return output, state


def _without(kwargs: Keywords, names: tuple[str, ...]) -> Keywords:
    return {name: x for name, x in kwargs.items() if name not in names}


@dataclass(frozen=True)
class Mixer:
    twin: Function | None  # None for a function that is a token loop itself
    call: Caller = _directly


MIXERS = {
    "torch_chunk_gated_delta_rule": Mixer(recurrences.delta_memory, _in_rows),
    "chunk_kimi_delta_attention": Mixer(recurrences.delta_memory, _in_rows),
    "mamba_selective_scan": Mixer(recurrences.channel_scan, _by_steps),
    "mamba2_chunk_scan": Mixer(recurrences.head_scan, _in_rows),
    "rwkv_linear_attention_cpu": Mixer(None),
    "_rnn_scan": Mixer(None, _unless_one_step("hidden_states", 1)),
    "xLSTMBackend.forward": Mixer(recurrences.matrix_memory, _unless_one_step("query", 2)),
    "MiniMaxLightningAttention.forward": Mixer(recurrences.fading_attention, _from_no_state),
}


def as_op(mixer: Mixer, function: FunctionType) -> Function:
    original = in_pytorch(function)
    marked, call = mark(original, mixer.twin), mixer.call
    named, takes_all = tuple(inspect.signature(original).parameters), _reads_other_keywords(original)

    def op(*args: Any, **kwargs: Any) -> Any:
        # Models pass all their own keywords down, and some of these change at every call.
        return marked(*args, **{name: x for name, x in kwargs.items() if takes_all or name in named})

    def mix(*args: Any, **kwargs: Any) -> Any:
        for name in _PACKING:
            if kwargs.get(name) is not None:
                return function(*args, **kwargs)
        return call(op, function, args, kwargs)

    return mix


def in_pytorch(function: FunctionType) -> FunctionType:
    """Without transformers' wrappers, which may choose an extension package. Anyone else's wrapper stays."""
    while function.__globals__.get("__name__", "").startswith(_WRAPPERS) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    return function


def _reads_other_keywords(function: FunctionType) -> bool:
    name = inspect.getargs(function.__code__).varkw
    used = (x.argval if isinstance(x.argval, tuple) else (x.argval,) for x in dis.get_instructions(function))
    return name is not None and any(name in names for names in used)
