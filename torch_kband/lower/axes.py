"""Finding which index of a formula is the row, and which could be the channel, from how each is used."""

from collections.abc import Iterator

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Affine, Expr, Fold, Formula, Index, Reduce, Scan
from torch_kband.formula.outputs import substituted, unmerged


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
    formula = unmerged(formula)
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


def _uses(index: Index, formula: Formula) -> set[tuple[str, int]]:
    loads = (load for output in formula for load in output.value.loads())
    return {(load.tensor.name, dim) for load in loads for dim, at in enumerate(load.indices) if index in at.free}


def _outer_reductions(formula: Formula) -> Iterator[tuple[Index, Expr]]:
    for output in formula:
        yield from (rewrite.opened(node) for node in output.value.walk(into_folds=False) if isinstance(node, Reduce))


def _are_apart(expr: Expr, first: Index, second: Index) -> bool:
    """Whether each index is read by a load that the other is not."""
    return {(True, False), (False, True)} <= {(first in load.free, second in load.free) for load in expr.loads()}


def meet_in_a_dot(expr: Expr, row: Index, column: Index) -> bool:
    folds = (node for node in expr.walk() if isinstance(node, Fold) and {row, column} <= node.free)
    return any(_are_apart(fold.body, row, fold.index if isinstance(fold, Scan) else column) for fold in folds)


def _are_compared(expr: Expr, row: Index, column: Index) -> bool:
    addresses = {position for load in expr.loads() for position in load.indices}
    sums = (node for node in expr.walk() if isinstance(node, Affine) and not node.reads_data)
    return any({row, column} <= node.free and node not in addresses for node in sums)


def find_row(formula: Formula) -> Index:
    """The output index that meets the summed one: in a comparison, across a dot product, or in separate operands."""
    reductions = list(_outer_reductions(formula))

    def evidence(row: Index) -> list[bool]:
        tests = (_are_compared, meet_in_a_dot, _are_apart)
        return [any(test(body, row, column) for column, body in reductions) for test in tests]

    candidates = {row: found for row in output_indices(formula) if any(found := evidence(row))}
    if not candidates:
        raise Unsupported("no result is a sum or maximum over one axis of the score matrix")
    return max(candidates, key=lambda row: (candidates[row], row.extent))


def channel_candidates(formula: Formula, row: Index) -> list[Index]:
    """The indices that the sums vary with, innermost in memory first."""
    summed = frozenset().union(*(body.free for _, body in _outer_reductions(formula)))
    return [index for index in reversed(output_indices(formula)) if index is not row and index in summed]
