"""Writing all of a recurrence's carries and outputs over the same indices."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op, Output, Tensor
from torch_kband.formula.outputs import substituted
from torch_kband.formula.recurrence import Carry, Recurrence


def own_indices(carry: Carry) -> list[Index]:
    return [index for index in carry.before.indices if isinstance(index, Index)]


def with_one_precision(form: Recurrence) -> Recurrence:
    """A cast marks a load as fit to be rounded, and under autocast that hides which loads are equal.

    States lose their marks. In the updates, an input with a mark anywhere has it everywhere.
    """
    own = {tensor: x.before.precision for x in form.carries for tensor in (x.before.tensor, x.after)}
    loads = (load for carry in form.carries for load in carry.update.loads())
    narrowest = {load.tensor: load.precision for load in sorted(loads, key=lambda load: -load.precision.itemsize)}

    def marked(expr: Expr, precisions: Mapping[Tensor, torch.dtype]) -> Expr:
        others = (x for x in expr.loads() if precisions.get(x.tensor, x.precision) != x.precision)
        return rewrite.replace(expr, {x: Load(x.tensor, x.indices, precisions[x.tensor]) for x in others})

    carries = tuple(replace(x, update=marked(x.update, narrowest | own)) for x in form.carries)
    outputs, finals = (tuple(Output(x.target, marked(x.value, own)) for x in xs) for xs in (form.outputs, form.finals))
    return replace(form, carries=carries, outputs=outputs, finals=finals)


def aligned(form: Recurrence, main: Carry, names: dict[Index, Index]) -> Recurrence:
    """`names` renames the main carry's indices. The other carries and the outputs follow, by what they read."""
    uses = {name: _uses(index, [main.update]) for index, name in names.items()}
    carries = tuple(_renamed(x, names if x is main else _matching(x, uses)) for x in form.carries)
    form = replace(form, carries=carries)
    outputs, finals = (tuple(_following(form, x) for x in group) for group in (form.outputs, form.finals))
    return replace(form, outputs=outputs, finals=finals)


def _uses(index: Index, exprs: Iterable[Expr]) -> set[tuple[str, int]]:
    loads = (load for expr in exprs for load in expr.loads())
    return {(load.tensor.name, dim) for load in loads for dim, at in enumerate(load.indices) if index in at.free}


def _matching(carry: Carry, uses: dict[Index, set[tuple[str, int]]]) -> dict[Index, Index]:
    names: dict[Index, Index] = {}
    for index in own_indices(carry):
        own = _uses(index, [carry.update])
        shared = {x: len(own & its) for x, its in uses.items() if x.extent == index.extent and x not in names.values()}
        if not any(shared.values()):
            raise Unsupported("its carried values have unrelated axes")
        names[index] = max(shared, key=lambda name: shared[name])
    return names


def _renamed(carry: Carry, names: dict[Index, Index]) -> Carry:
    before = rewrite.substitute(carry.before, names)
    assert isinstance(before, Load)
    return Carry(before, carry.after, rewrite.substitute(carry.initial, names), rewrite.substitute(carry.update, names))


def _following(form: Recurrence, output: Output) -> Output:
    """The output at the positions that make its loads of the state plain."""
    taken = {form.time, *(index for carry in form.carries for index in own_indices(carry))}
    while values := next(filter(None, _solutions(form, output, taken)), None):
        [output] = substituted((output,), values)
    return output


def _solutions(form: Recurrence, output: Output, taken: set[Index]) -> Iterable[dict[Index, Expr] | None]:
    for load in output.value.loads():
        if carry := form.carry_of(load):
            for own, position in zip(carry.before.indices, load.indices):
                loose = position.free and position.free <= output.target.free - taken
                if loose and isinstance(own, Index) and own not in output.target.free:
                    yield _solved(position, own)


def _solved(position: Expr, own: Index) -> dict[Index, Expr] | None:
    """Values of the position's indices for which it is `own`, if they then cover their ranges exactly."""
    match position:
        case Op("floordiv", (Index(name, extent) as index, Const(group))) if extent == own.extent * group:
            return {index: integers.affine([(own, group), (Index(f"{name}g", group), 1)])}
        case Op("mod", (Index(name, extent) as index, Const(size))) if size == own.extent and extent % size == 0:
            return {index: integers.affine([(integers.index_over(f"{name}g", extent // size), size), (own, 1)])}
    coefficients, offset = integers.linear_parts(position)
    values, span, rest = dict[Index, Expr](), 1, integers.shifted(own, 0)
    for part, factor in sorted(coefficients.items(), key=lambda term: term[1]):
        if not isinstance(part, Index) or factor != span:
            return None
        values[part], rest = integers.mod(rest, part.extent), integers.floordiv(rest, part.extent)
        span *= part.extent
    return values if offset == 0 and span == own.extent else None
