"""Small carried values that steer a matrix state and do not read it, such as a running maximum, run first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Load, Output, Tensor
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lower.matrix.alignment import own_indices, with_one_precision
from torch_kband.lower.matrix.form import largest_carry
from torch_kband.region.graph import TensorSpec


@dataclass(frozen=True)
class Parts:
    main: Recurrence
    side: Recurrence | None = None
    buffers: tuple[Output, ...] = ()  # those of the side's outputs that the main part reads


def ways_to_part(form: Recurrence) -> Iterator[Parts]:
    """With no side at all, with what the largest carry reads, and with all that does not read it."""
    form = with_one_precision(_without_delays(form))
    yield Parts(form)
    if form.carries:
        main = largest_carry(form)
        apart = [carry for carry in form.carries if main not in _needed(form, carry)]
        steering = [carry for carry in apart if carry in _needed(form, main)]
        for side in dict.fromkeys(map(tuple, (steering, apart))):
            if side or not all(form.reads_state(result.value) for result in (*form.outputs, *form.finals)):
                yield _parted(form, side, main)


def _without_delays(form: Recurrence) -> Recurrence:
    """A carry that only remembers inputs, as a token shift does, is those inputs a step earlier."""
    delays = [carry for carry in form.carries if not form.reads_state(carry.update)]
    if not delays:
        return form

    def read(expr: Expr, step: Expr) -> Expr:
        def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
            if not isinstance(node, Load) or (carry := form.carry_of(node)) not in delays or carry is None:
                return None
            time = step if node.tensor == carry.after else integers.shifted(step, -1)
            update = rewrite.moved(carry.update, {form.time: time})
            return visit(carry.at(build.where(integers.nonnegative(time), update, carry.initial), node))

        return rewrite.transform_opened(expr, rule)

    return Recurrence(
        form.time,
        tuple(replace(x, update=read(x.update, form.time)) for x in form.carries if x not in delays),
        tuple(Output(x.target, read(x.value, form.time)) for x in form.outputs),
        tuple(Output(x.target, read(x.value, Const(form.time.extent))) for x in form.finals),
    )


def _needed(form: Recurrence, carry: Carry) -> set[Carry]:
    return form.carries_behind([carry.before])


def _parted(form: Recurrence, side: tuple[Carry, ...], main: Carry) -> Parts:
    buffers: dict[Tensor, Output] = {}
    leading = max(len(own_indices(main)) - 2, 0)

    def buffered(carry: Carry, tensor: Tensor) -> Load:
        indices = own_indices(carry)
        indices.insert(leading, form.time)
        dtype = torch.float32 if carry.before.kind == "float" else tensor.spec.dtype
        buffer = Tensor(f"all_{tensor.name}", TensorSpec.contiguous(tuple(x.extent for x in indices), dtype), True)
        value = Load(tensor, carry.before.indices, carry.before.precision)
        return buffers.setdefault(tensor, Output(Load(buffer, tuple(indices), dtype), value)).target

    def from_buffers(expr: Expr, is_final: bool = False) -> Expr:
        def rule(node: Expr, _: rewrite.Visit) -> Expr | None:
            if not isinstance(node, Load) or (carry := form.carry_of(node)) not in side or carry is None:
                return None
            last: dict[Index, Expr] = {form.time: Const(form.time.extent - 1)} if is_final else {}
            return carry.at(rewrite.substitute(buffered(carry, carry.after if is_final else node.tensor), last), node)

        return rewrite.transform(expr, rule)

    def is_side(output: Output) -> bool:
        return form.carries_behind([output.value]) <= set(side)

    others = (carry for carry in form.carries if carry not in side)
    rest = Recurrence(
        form.time,
        tuple(Carry(x.before, x.after, x.initial, from_buffers(x.update)) for x in others),
        tuple(Output(x.target, from_buffers(x.value)) for x in form.outputs if not is_side(x)),
        tuple(Output(x.target, from_buffers(x.value, is_final=True)) for x in form.finals if not is_side(x)),
    )
    outputs = (*buffers.values(), *filter(is_side, form.outputs))
    return Parts(
        rest, Recurrence(form.time, side, outputs, tuple(filter(is_side, form.finals))), tuple(buffers.values())
    )
