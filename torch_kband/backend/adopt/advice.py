"""Where Dynamo has traced through a mixer that `adopt` would have made one node."""

import re
from pathlib import PurePath

from torch.fx import GraphModule

from torch_kband.backend.adopt import mixers

_CALL = re.compile(r'File "(.*)", line \d+, in (\w+)')


def advice_for(module: GraphModule) -> list[str]:
    """One sentence for each such mixer."""
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    places = {node.meta.get("stack_trace") or "": node for graph in graphs for node in graph.nodes}
    names: dict[str, None] = {}
    for trace, node in places.items():
        if mixers.__file__ not in trace:
            calls = [name for file, name in _CALL.findall(trace) if PurePath(file).name.startswith("modeling_")]
            layers = [getattr(cls, "__name__", "") for _, cls in node.meta.get("nn_module_stack", {}).values()]
            names |= dict.fromkeys([*calls, *(f"{layer}.forward" for layer in layers)])
    gain = "torch_kband.adopt(model) makes it one op, which compiles sooner and gets a kernel for the whole recurrence"
    return [f"Dynamo traces every step of {name}. {gain}" for name in names if name in mixers.MIXERS]
