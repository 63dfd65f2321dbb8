"""A function without a loop, opened so that its regions are found."""

from dataclasses import dataclass
from operator import getitem

from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.loops.emit import Emitter


@dataclass(frozen=True)
class Opened:
    """Its node stays in the graph, unused, until it is known whether a region inside is replaced."""

    node: Node
    emitter: Emitter
    paths: dict[Node, tuple[int, ...]]  # where in the node's result each of its former users found its tensor

    @staticmethod
    def of(node: Node, emitter: Emitter) -> "Opened":
        def path(part: Node) -> tuple[int, ...]:
            return () if part is node else (*path(part.all_input_nodes[0]), int(str(part.args[1])))

        return Opened(node, emitter, {old: path(old) for old in emitter.span.outputs})

    def close(self) -> None:
        emitter, graph = self.emitter, self.node.graph
        if any(map(dynamo.is_erased, emitter.added)):
            emitter.erase_span()
        else:
            own = set(emitter.added)
            for old, path in self.paths.items():
                part = self.node
                for index in path:  # reading the graph has erased the unused ones
                    with graph.inserting_after(part):
                        part = graph.call_function(getitem, (part, index))
                part.meta = dict(old.meta)
                emitter.new[old].replace_all_uses_with(part, lambda user: user not in own)
            emitter.undo()
        if graph.owning_module:
            graph.owning_module.recompile()
