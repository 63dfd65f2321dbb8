"""Which values of a load's indices reach one element of its tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op


@dataclass(frozen=True)
class Preimage:
    values: dict[Index, Expr]  # of the load's indices, from the element's and the summed ones
    condition: Expr  # false where those values do not reach the element
    summed: tuple[Index, ...]


def preimage(load: Load, element: Sequence[Expr]) -> Preimage:
    """The element's indices must differ from the load's."""
    open_indices = sorted(load.free, key=lambda index: index.name)
    values: dict[Index, Expr] = {index: index for index in open_indices}
    conditions: list[Expr] = []

    def settle(index: Index, value: Expr) -> None:
        open_indices.remove(index)
        values.update({own: rewrite.substitute(old, {index: value}) for own, old in values.items()})
        conditions[:] = [rewrite.substitute(condition, {index: value}) for condition in conditions]
        conditions.extend(integers.within(value, index.extent))

    def positions() -> list[Expr]:
        return [rewrite.substitute(position, values) for position in load.indices]

    while divided := _divided(positions(), open_indices):
        index, size = divided
        outer, inner = Index(f"{index.name}a", -(-index.extent // size)), Index(f"{index.name}b", size)
        open_indices += [outer, inner]
        settle(index, integers.affine([(outer, size), (inner, 1)]))
    for dim, at in enumerate(element):
        while solved := _solved(positions()[dim], at, open_indices):
            settle(*solved)
    conditions += [build.apply("eq", position, at) for position, at in zip(positions(), element) if position is not at]
    return Preimage(values, build.all_of(conditions), tuple(open_indices))


def reads_each_once(load: Load) -> bool:
    """Whether each position counts through its dimension with indices of its own, as the digits of a number do."""
    digits: list[Expr] = []
    for position, size in zip(load.indices, load.tensor.spec.shape):
        (parts, offset), reach = integers.linear_parts(position), 1
        for part, step in sorted(parts.items(), key=lambda pair: pair[1]):
            if not isinstance(part, Index) or step != reach or part in digits:
                return False
            digits.append(part)
            reach *= part.extent
        if offset or reach != size:
            return False
    return True


def _divided(positions: list[Expr], indices: list[Index]) -> tuple[Index, int] | None:
    for node in (node for position in positions for node in position.walk()):
        match node:
            case Op("floordiv" | "mod", (Index() as index, Const(size))) if index in indices:
                return index, size
    return None


def _solved(position: Expr, at: Expr, indices: list[Index]) -> tuple[Index, Expr] | None:
    """One more index that position = at decides."""
    coefficients, _ = integers.linear_parts(position)
    hidden = {index for part in coefficients if not isinstance(part, Index) for index in part.free}
    plain = [index for index in indices if index in coefficients and index not in hidden]
    if not plain:
        return None
    index = max(plain, key=lambda index: (abs(coefficients[index]), index.extent))
    step = coefficients[index]
    finer = {other: coefficients[other] for other in plain if other is not index}
    if sum(abs(factor) * (other.extent - 1) for other, factor in finer.items()) >= abs(step):
        finer = {}  # they overlap, as the taps of a convolution do, so the others stay open
    rest = integers.affine([(at, 1), (position, -1), (index, step), *finer.items()])
    rest = rest if step > 0 else integers.affine([(rest, -1)])
    least = sum(min(factor * (1 if step > 0 else -1), 0) * (other.extent - 1) for other, factor in finer.items())
    return index, integers.floordiv(integers.shifted(rest, -least), abs(step))
