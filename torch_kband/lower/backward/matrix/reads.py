"""The reads of a state as a backward pass wants them: as few as it can, and with outputs that are linear in them."""

from dataclasses import replace

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Named, Output
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.matrix.form import MatrixForm, Read


def given_part(form: MatrixForm, wiring: Wiring) -> MatrixForm:
    """Without the results that have no cotangent, and what only those need."""

    def given(results: tuple[Output, ...]) -> tuple[Output, ...]:
        return tuple(result for result in results if wiring.cotangent(result.target))

    form = _pruned(replace(form, outputs=given(form.outputs), finals=given(form.finals)))
    scaled = _pruned(_with_scales_inside(form))
    return scaled if _count(scaled) == _count(form) else form


def _count(form: MatrixForm) -> int:
    return sum(len(state.reads) for state in form.states)


def _pruned(form: MatrixForm) -> MatrixForm:
    needed = {name for output in form.outputs for name in output.value.names()}
    for name, _, body in reversed(form.across):
        needed.update(body.names() if name in needed else ())
    return replace(
        form,
        states=tuple(replace(x, reads=tuple(read for read in x.reads if read[0] in needed)) for x in form.states),
        row_values=tuple(row for row in form.row_values if row[0] in needed),
        across=tuple(reduction for reduction in form.across if reduction[0] in needed),
    )


def _with_scales_inside(form: MatrixForm) -> MatrixForm:
    """A read times a factor for each step, such as a query's norm, as a further read with that scale.

    The factor's gradient then comes with the query's, and no function has to compute the reads again for it.
    """
    rows = dict[Expr, Expr](form.row_values)
    owners: dict[Expr, tuple[int, Read]] = {
        name: (number, read) for number, state in enumerate(form.states) for name, read in state.reads
    }
    further: list[dict[Read, Named]] = [{} for _ in form.states]

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        parts = rewrite.factors(node)
        reads = [part for part in parts if part in owners]
        if len(reads) != 1:
            return None
        [name], inlined = reads, [rewrite.replace(part, rows) for part in parts]
        steps = name.free - {form.value}
        is_inside = [part.reads_data and part.free <= steps and not part.names() for part in inlined]
        if not any(is_inside):
            return None
        assert isinstance(name, Named)
        number, read = owners[name]
        scale = rewrite.product([read.scale, *(part for part, inside in zip(inlined, is_inside) if inside)])
        scaled = Named(f"{name.name}_scaled{len(further[number]) or ''}", name.indices)
        rest = (visit(part) for part, inside in zip(parts, is_inside) if not inside and part is not name)
        return build.mul(further[number].setdefault(replace(read, scale=scale), scaled), rewrite.product(rest))

    outputs = tuple(Output(x.target, rewrite.transform(x.value, rule)) for x in form.outputs)
    states = (
        replace(state, reads=(*state.reads, *((name, read) for read, name in own.items())))
        for state, own in zip(form.states, further)
    )
    return replace(form, states=tuple(states), outputs=outputs)
