"""Computed operands of products go to buffers, since every block that they stream past would compute them again."""

from collections.abc import Callable, Sequence

import torch

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Fold, Index, Load, Reduce
from torch_kband.lower import stages
from torch_kband.lower.frame import dot_sides
from torch_kband.lower.pairwise import buffered
from torch_kband.lower.writer import KernelDraft


class OperandBuffers:
    """Asking for a new one adds the function that fills it to the draft."""

    def __init__(self, draft: KernelDraft, batch: Sequence[Index], name: str) -> None:
        self._draft, self._batch, self._name = draft, batch, name
        self._buffers: dict[Expr, Load] = {}

    def loaded(self, operand: Expr, streamed: Index, feature: Index) -> Expr:
        indices = (*(index for index in self._batch if index in operand.free), streamed, feature)
        if isinstance(operand, Load) or operand.names() or operand.depth or operand.free != set(indices):
            return operand
        if operand not in self._buffers:
            dtype = getattr(torch, self._draft.arithmetic.operands(operand).dtype)
            stage = buffered(f"{self._name}_operand{len(self._buffers)}", indices, operand, dtype)
            stages.write_map(self._draft, stage)
            self._buffers[operand] = stage.target
        return self._buffers[operand]

    def in_dots(self, expr: Expr, row: Index, column: Index, streamed: Index) -> Expr:
        """With the side of each dot product that varies with `streamed`, which is the row or the column, loaded."""

        def rule(node: Expr, _: Callable[[Expr], Expr]) -> Expr | None:
            if isinstance(node, Reduce) and node.op == "sum" and {row, column} <= node.free:
                feature, body = rewrite.opened(node)
                if sides := dot_sides(body, row, column):
                    return rewrite.reduce(
                        "sum", feature, build.mul(*(self.loaded(x, streamed, feature) for x in sides))
                    )
            return node if isinstance(node, Fold) else None

        return rewrite.transform(expr, rule)
