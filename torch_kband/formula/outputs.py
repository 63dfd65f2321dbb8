"""Changing the indices that a formula's outputs are written over."""

from collections.abc import Mapping

from torch_kband.formula import integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Formula, Index, Load, Op, Output


def substituted(formula: Formula, values: Mapping[Index, Expr]) -> Formula:
    def place(target: Load) -> Load:
        return Load(target.tensor, tuple(rewrite.substitute(x, values) for x in target.indices), target.precision)

    return tuple(Output(place(output.target), rewrite.substitute(output.value, values)) for output in formula)


def unmerged(formula: Formula) -> Formula:
    """Undo the merging of axes by a last reshape."""
    while merged := _merged_index(formula):
        index, size = merged
        outer, inner = Index(f"{index.name}a", index.extent // size), Index(f"{index.name}b", size)
        formula = substituted(formula, {index: integers.affine([(outer, size), (inner, 1)])})
    return formula


def _merged_index(formula: Formula) -> tuple[Index, int] | None:
    for load in (load for output in formula for load in output.value.loads()):
        for position in load.indices:
            match position:
                case Op("mod", (Index(name, extent) as index, Const(size))) if name[0] != "_" and extent % size == 0:
                    return index, size
    return None
