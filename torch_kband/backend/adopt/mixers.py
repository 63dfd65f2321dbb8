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

from torch_kband.backend.adopt import recurrences
from torch_kband.backend.marking import mark

Function = Callable[..., Any]


@dataclass(frozen=True)
class Mixer:
    twin: Function | None = None  # None for a function that is a token loop itself
    dropped: tuple[str, ...] = ()  # keywords that only choose among ways to compute the same


MIXERS = {
    "torch_chunk_gated_delta_rule": Mixer(recurrences.delta_rule),
    "chunk_kimi_delta_attention": Mixer(recurrences.delta_rule),
    "mamba_selective_scan": Mixer(recurrences.channel_scan, ("use_mambapy", "use_associative_scan")),
    "mamba2_chunk_scan": Mixer(recurrences.head_scan),
    "rwkv_linear_attention_cpu": Mixer(),
    "_rnn_scan": Mixer(),
}
_PACKING = ("cu_seqlens", "seq_idx")  # only extension packages keep packed sequences apart
_CHOOSERS = "transformers.integrations."


def as_op(mixer: Mixer, function: FunctionType) -> Function:
    original = _in_pytorch(function)
    marked, dropped = mark(original, mixer.twin), mixer.dropped
    named, takes_all = tuple(inspect.signature(original).parameters), _reads_other_keywords(original)

    def mix(*args: Any, **kwargs: Any) -> Any:
        for name in _PACKING:
            if kwargs.get(name) is not None:
                return function(*args, **kwargs)
        # Models pass all their own keywords down, and some of these change at every call.
        used = {name: x for name, x in kwargs.items() if (takes_all or name in named) and name not in dropped}
        return marked(*args, **used)

    return mix


def _in_pytorch(function: FunctionType) -> FunctionType:
    """Without the wrappers that choose between it and an extension package. Anyone else's wrapper stays."""
    while function.__globals__.get("__name__", "").startswith(_CHOOSERS) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    return function


def _reads_other_keywords(function: FunctionType) -> bool:
    name = inspect.getargs(function.__code__).varkw
    used = (x.argval if isinstance(x.argval, tuple) else (x.argval,) for x in dis.get_instructions(function))
    return name is not None and any(name in names for names in used)
