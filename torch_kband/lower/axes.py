"""Finding which index of a formula is the row, and which could be the channel, from how each is used."""

from collections.abc import Iterator, Mapping

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Affine, Const, Expr, Formula, Index, Load, Op, Output, Reduce, Scan


def substituted(formula: Formula, values: Mapping[Index, Expr]) -> Formula:
    def place(target: Load) -> Load:
        return Load(target.tensor, tuple(rewrite.substitute(x, values) for x in target.indices), target.precision)

    return tuple(Output(place(output.target), rewrite.substitute(output.value, values)) for output in formula)


def output_indices(formula: Formula) -> list[Index]:
    """Outermost in memory first."""
    found = []
    for output in formula:
        steps = {
            index: stride * abs(factor)
            for position, stride in zip(output.target.indices, output.target.tensor.spec.strides)
            for index, factor in integers.linear_parts(position)[0].items()
            if isinstance(index, Index)
        }
        found += sorted(steps, key=lambda index: -steps[index])
    return list(dict.fromkeys(found))


def with_plain_indices(formula: Formula) -> Formula:
    """Undo the merging of axes by a last reshape, and give the outputs the same indices where they agree."""
    while merged := _merged_index(formula):
        index, size = merged
        outer, inner = Index(f"{index.name}a", index.extent // size), Index(f"{index.name}b", size)
        formula = substituted(formula, {index: integers.affine([(outer, size), (inner, 1)])})
    for number in range(1, len(formula)):
        earlier, own = formula[:number], formula[number : number + 1]
        unused, same = output_indices(earlier), {}
        for index in output_indices(own):
            shared = {x: len(_uses(x, earlier) & _uses(index, own)) for x in unused if x.extent == index.extent}
            if any(shared.values()):
                same[index] = max(shared, key=lambda x: shared[x])
                unused.remove(same[index])
        formula = substituted(formula, same)
    return formula


def _merged_index(formula: Formula) -> tuple[Index, int] | None:
    for load in (load for output in formula for load in output.value.loads()):
        for position in load.indices:
            match position:
                case Op("mod", (Index(name, extent) as index, Const(size))) if name[0] != "_" and extent % size == 0:
                    return index, size
    return None


def _uses(index: Index, formula: Formula) -> set[tuple[str, int]]:
    loads = (load for output in formula for load in output.value.loads())
    return {(load.tensor.name, dim) for load in loads for dim, at in enumerate(load.indices) if index in at.free}


def _outer_reductions(formula: Formula) -> Iterator[tuple[Index, Expr]]:
    for output in formula:
        yield from (rewrite.opened(node) for node in output.value.walk(into_folds=False) if isinstance(node, Reduce))


def find_row(formula: Formula) -> Index:
    """The output index that meets the summed one: in a comparison, across a dot product, or in separate operands."""
    reductions = list(_outer_reductions(formula))

    def crosses(expr: Expr, row: Index, column: Index) -> bool:
        uses = {(row in load.free, column in load.free) for load in expr.loads()}
        return {(True, False), (False, True)} <= uses

    def evidence(row: Index) -> tuple[bool, bool, bool]:
        compared = dotted = apart = False
        for column, body in reductions:
            addresses = {position for load in body.loads() for position in load.indices}
            for node in body.walk():
                if {row, column} <= node.free:
                    compared |= isinstance(node, Affine) and node not in addresses and not node.reads_data
                    dotted |= isinstance(node, Reduce) and crosses(node, row, column)
                    dotted |= isinstance(node, Scan) and crosses(node.body, row, node.index)
            apart |= crosses(body, row, column)
        return compared, dotted, apart

    candidates = {row: found for row in output_indices(formula) if any(found := evidence(row))}
    if not candidates:
        raise Unsupported("no result is a sum or maximum over one axis of the score matrix")
    return max(candidates, key=lambda row: (candidates[row], row.extent))


def channel_candidates(formula: Formula, row: Index) -> list[Index]:
    """The indices that the sums vary with, innermost in memory first."""
    summed = frozenset().union(*(body.free for _, body in _outer_reductions(formula)))
    return [index for index in reversed(output_indices(formula)) if index is not row and index in summed]
