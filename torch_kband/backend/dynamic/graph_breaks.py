"""Sizes that are dynamic in one graph stay so in the next."""

from torch.fx import GraphModule

from torch_kband.backend import dynamo


def pass_on_dynamic_sizes(module: GraphModule) -> None:
    """As Inductor's graphs do. Otherwise a range would be captured at fixed sizes after a graph break."""
    with module.graph.inserting_before(output := module.graph.output_node()):
        for node in filter(dynamo.is_tensor, output.all_input_nodes):
            if dims := [dim for dim, size in enumerate(dynamo.example(node).shape) if dynamo.symbols_in(size)]:
                module.graph.call_function(dynamo.keep_dynamic, (node, dims))
    module.recompile()
