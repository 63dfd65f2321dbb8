"""Which dimensions of a region's tensors grow with its loops. They are followed outward from the loops."""

from collections.abc import Iterator
from fractions import Fraction
from math import prod
from typing import Any

from torch_kband.region.graph import PRODUCTS, Region, Step

Axis = tuple[int, int]  # a tensor's number, and one of its dimensions
Link = tuple[Axis, Axis, Fraction]  # the first grows this many times as fast as the second

_ONE = Fraction(1)
_RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"})


def growth(region: Region) -> dict[Axis, Fraction]:
    """By how much each such dimension grows when the loops take one more step."""
    found: dict[Axis, Fraction] = {}
    links: list[Link] = []
    guesses: list[Link] = []
    count = len(region.inputs)
    for step in region.steps:
        results = range(count, count + len(step.results))
        if loop := step.loop:
            timed = (*(ref.number for ref in loop.sequences), *results[len(loop.carries) :])
            found |= {(number, 0): _ONE for number in timed}
        elif step.name in _RESHAPES:
            for link, is_sure in _reshape_links(region, next(step.refs()).number, count):
                (links if is_sure else guesses).append(link)
        else:
            links += [link for result in results for link in _links(region, step, result)]
        count = results.stop
    _spread(found, links)

    def could_be_time(whole: Axis, part: Axis) -> bool:
        is_open = all(number != part[0] for number, _ in found)
        return whole in found and is_open and region.specs[part[0]].shape[part[1]] in _lengths(region)

    # A reshape joins or splits dimensions. If nothing else says which of the parts is time, its size has to.
    while guess := next((x for x in guesses if x[1] in found), None) or next(
        (x for x in reversed(guesses) if could_be_time(*x[:2])), None
    ):
        guesses.remove(guess)
        _spread(found, [*links, guess])
    return found


def _lengths(region: Region) -> set[int]:
    return {loop.length for loop in region.loops}


def _spread(found: dict[Axis, Fraction], links: list[Link]) -> None:
    size = 0
    while size < len(found):
        size = len(found)
        for first, second, ratio in (*links, *reversed(links)):
            if first in found:
                found.setdefault(second, found[first] / ratio)
            elif second in found:
                found[first] = found[second] * ratio


def _reshape_links(region: Region, source: int, result: int) -> Iterator[tuple[Link, bool]]:
    before, after = region.specs[source].shape, region.specs[result].shape
    for i, old in enumerate(before):
        for j, new in enumerate(after):
            starts = prod(before[:i]), prod(after[:j])
            if min(old, new) > 1 and starts[0] < starts[1] * new and starts[1] < starts[0] * old:
                if old > new:
                    yield ((source, i), (result, j), Fraction(old, new)), False
                else:
                    yield ((result, j), (source, i), Fraction(new, old)), old == new and starts[0] == starts[1]


def _links(region: Region, step: Step, result: int) -> Iterator[Link]:
    named, after = dict(step.arguments), region.specs[result].shape
    operands = [ref.number for ref in step.refs()]
    if step.name.startswith(("new_", "as_strided")):
        return
    if step.name in PRODUCTS and len(after) > 1:
        left, right, rows, columns = *operands[-2:], len(after) - 2, len(after) - 1
        yield from (((left, dim), (result, dim), _ONE) for dim in range(rows + 1))
        yield from (((right, dim), (result, dim), _ONE) for dim in (*range(rows), columns))
        yield (left, columns), (right, rows), _ONE
        operands = operands[:-2]
    for number in operands:
        before = region.specs[number].shape
        for dim, to in enumerate(destinations(step.name, named, len(before), len(after))):
            if to is None:
                continue
            if number in _stretched_along(region, step, named, dim, len(before)):
                stride = named.get("step", 1)
                # A short slice, such as the last few steps, keeps its size.
                is_long = 2 * after[to] * stride >= before[dim] and (named.get("start") or 0) >= 0
                if after[to] > 1 and (step.name != "slice" or is_long or after[to] in _lengths(region)):
                    yield (number, dim), (result, to), Fraction(stride)
            elif before[dim] == after[to] > 1:
                yield (number, dim), (result, to), _ONE


def _stretched_along(region: Region, step: Step, named: dict[str, Any], dim: int, rank: int) -> list[int]:
    """The operands whose size along `dim` the step changes by a constant, or by a stride."""
    operands = [ref.number for ref in step.refs()]
    if step.name == "constant_pad_nd":
        return operands
    if step.name in ("slice", "unfold") and dim == named["dim" if step.name == "slice" else "dimension"] % rank:
        return operands
    if step.name == "cat" and dim == named["dim"] % rank:
        return [max(operands, key=lambda number: prod(region.specs[number].shape))]
    return []


def destinations(name: str, named: dict[str, Any], before: int, after: int) -> list[int | None]:
    """For each dimension of an operand of that rank, the one of the result that it becomes."""
    dims = list(range(before))
    if name == "permute":
        order = [dim % before for dim in named["dims"]]
        return [order.index(dim) for dim in dims]
    if name in ("transpose", "t") and before:
        first, second = named.get("dim0", 0) % before, named.get("dim1", -1) % before
        return [{first: second, second: first}.get(dim, dim) for dim in dims]
    if name == "unfold":
        return [*dims]
    if name == "stack":
        return [dim + (dim >= named["dim"] % after) for dim in dims]
    if after < before:
        listed = named.get("dim")
        gone = {dim % before for dim in ((listed,) if isinstance(listed, int) else listed or dims)}
        kept = [dim for dim in dims if dim not in gone]
        return [kept.index(dim) if dim in kept and len(kept) == after else None for dim in dims]
    return [dim + after - before for dim in dims]
