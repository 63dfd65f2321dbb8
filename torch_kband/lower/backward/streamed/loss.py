"""The outputs, weighted by their cotangents, as one number for each row.

Where the outputs are linear in the weighted sums of values, those sums are never formed:
sum_e g[i,e] * sum_j w[i,j] * v[j,e] is the plain sweep of w[i,j] * (g[i] . v[j]).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Named, Op
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.pairwise import MAX_SWEEPS, Pairwise, Sweep

Seed = tuple[Expr, Expr]  # a value and its cotangent


@dataclass(frozen=True)
class Loss:
    shape: Pairwise  # its outputs no longer count
    seeds: tuple[Seed, ...]  # over the results of its sweeps


@dataclass(frozen=True)
class _Part:
    """result * along * factor. Without a result, `along` is all of it."""

    result: Expr | None
    along: Expr  # may vary with the channel; reads no result
    factor: Expr = build.ONE  # does not vary with the channel


class _NotLinear(Exception):
    pass


def loss_of(shape: Pairwise, wiring: Wiring) -> Loss:
    seeds = []
    for output in shape.outputs:
        if cotangent := wiring.cotangent(output.target):
            # Programs that differ in an index that the output lacks all hold the same element. One of them counts.
            repeats = (index for index in (*shape.batch, shape.row) if index not in output.target.free)
            is_first = build.all_of(integers.at_least(Const(0), index) for index in repeats)
            seeds.append((output.value, build.where(is_first, cotangent, build.ZERO)))
    try:
        return _projected(shape, shape.channel, seeds) if shape.channel else Loss(shape, tuple(seeds))
    except _NotLinear:
        return Loss(shape, tuple(seeds))


def overlap(sweep: Sweep, cotangent: Expr, channel: Index) -> Expr:
    """The sweep's weight, times the dot product of its value with the cotangent of its result."""
    assert sweep.value
    return build.mul(rewrite.reduce("sum", channel, build.mul(cotangent, sweep.value)), sweep.weight)


def _projected(shape: Pairwise, channel: Index, seeds: list[Seed]) -> Loss:
    vectors: dict[Expr, Sweep] = {sweep.result: sweep for sweep in shape.sweeps if sweep.value}
    scalars, found = dict[tuple[Expr, Expr], Sweep](), list[Seed]()
    for value, cotangent in seeds:
        for part in _parts(value, vectors, channel):
            if part.result is None:
                found.append((part.along, cotangent))
                continue
            sweep, key = vectors[part.result], (part.result, build.mul(cotangent, part.along))
            if key not in scalars:
                result = Named(f"overlap{len(scalars) or ''}", (*shape.batch, shape.row))
                scalars[key] = replace(sweep, result=result, weight=overlap(sweep, key[1], channel), value=None)
            found.append((build.mul(scalars[key].result, part.factor), build.ONE))
    sweeps = (*(sweep for sweep in shape.sweeps if not sweep.value), *scalars.values())
    return Loss(replace(shape, sweeps=sweeps), tuple(found))


def _parts(expr: Expr, vectors: Collection[Expr], channel: Index) -> list[_Part]:
    def has_vector(node: Expr) -> bool:
        return any(name in vectors for name in node.names())

    def inner(node: Expr) -> list[_Part]:
        return _parts(node, vectors, channel) if node is not build.ZERO else []

    def changed(parts: list[_Part], by: Expr, change: rewrite.Visit) -> list[_Part]:
        if has_vector(by) or (channel in by.free and by.names()):
            raise _NotLinear
        is_along = channel in by.free
        return [
            replace(x, along=change(x.along)) if is_along or not x.result else replace(x, factor=change(x.factor))
            for x in parts
        ]

    if expr in vectors:
        return [_Part(expr, build.ONE)]
    match expr:
        case _ if not has_vector(expr):
            parts = [_Part(None, expr)]
        case Op("add", (left, right)):
            parts = inner(left) + inner(right)
        case Op("sub", (left, right)):
            parts = inner(left) + inner(build.scale(-1, right))
        case Op("mul", (left, right)):
            linear, other = (left, right) if has_vector(left) else (right, left)
            parts = changed(inner(linear), other, lambda x: build.mul(x, other))
        case Op("div", (left, right)):
            parts = changed(inner(left), right, lambda x: build.div(x, right))
        case Op("where" | "join", (condition, then, otherwise)):
            parts = changed(inner(then), condition, lambda x: build.where(condition, x, build.ZERO))
            parts += changed(inner(otherwise), condition, lambda x: build.where(condition, build.ZERO, x))
        case _:
            raise _NotLinear
    if len(parts) > MAX_SWEEPS:
        raise _NotLinear
    return parts
