"""Small carried values that steer a matrix state and do not read it, such as a running maximum, run first."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torch_kband.formula import rewrite
from torch_kband.formula.nodes import Const, Expr, Index, Load, Output, Tensor
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lower.matrix.alignment import own_indices
from torch_kband.lower.matrix.form import largest_carry
from torch_kband.region.graph import TensorSpec


@dataclass(frozen=True)
class Parts:
    main: Recurrence
    side: Recurrence | None = None
    buffers: tuple[Output, ...] = ()  # those of the side's outputs that the main part reads


def ways_to_part(form: Recurrence) -> Iterator[Parts]:
    """With no side at all, with what the largest carry reads, and with all that does not read it."""
    yield Parts(form)
    if len(form.carries) > 1:
        main = largest_carry(form)
        apart = [carry for carry in form.carries if main not in _needed(form, carry)]
        steering = [carry for carry in apart if carry in _needed(form, main)]
        yield from (_parted(form, side, main) for side in dict.fromkeys(map(tuple, (steering, apart))) if side)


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
