"""Products in a step that do not read the state, moved to a kernel that is parallel over time."""

from dataclasses import replace

import torch

from torch_kband.formula import rewrite
from torch_kband.formula.nodes import Expr, Index, Load, Output, Reduce, Tensor
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.independence import Walk, padded_size
from torch_kband.lower.state_frame import StateFrame, unused_name
from torch_kband.lower.writer import KernelDraft
from torch_kband.region.graph import TensorSpec

_TILE = 64
_LARGEST_BUFFER = 2**28  # elements


def hoistable(walk: Walk) -> dict[Expr, tuple[Index, ...]]:
    """The outermost such sums, each with the indices of its buffer."""
    form, found = walk.form, dict[Expr, tuple[Index, ...]]()

    def rule(node: Expr, _: rewrite.Visit) -> Expr | None:
        if not isinstance(node, Reduce) or form.time not in node.free or form.reads_state(node):
            return None
        indices = tuple(index for index in (form.time, *walk.independent, *walk.mixed) if index in node.free)
        if len(indices) == len(node.free) and _spec(indices).span <= _LARGEST_BUFFER:
            found[node] = indices
        return node

    for value in [x.update for x in form.carries] + [x.value for x in form.outputs]:
        rewrite.transform(value, rule)
    return found


def _spec(indices: tuple[Index, ...]) -> TensorSpec:
    return TensorSpec.contiguous(tuple(index.extent for index in indices), torch.float32)


def write_hoisted(draft: KernelDraft, walk: Walk, warps: int) -> Walk:
    """Gives the walk that is left."""
    form, loads = walk.form, dict[Expr, Expr]()
    for fold, indices in hoistable(walk).items():
        name = unused_name(draft, "hoisted")
        loads[fold] = target = Load(Tensor(name, _spec(indices), True), indices, torch.float32)
        stage = Output(target, fold)
        draft.learn_sizes(*walk.targets, fold)
        lanes = {x: min(_TILE, padded_size(x.extent)) if x in (form.time, indices[-1]) else 1 for x in indices[::-1]}
        frame = StateFrame(draft, Walk(Recurrence(form.time, (), (), (stage,)), indices), lanes, _TILE)
        frame.store(stage)
        draft.add_stage_buffer(stage)
        frame.writer.finish(f"fill_{name}", "A product that does not read the state, for all steps at once.", warps)
    carries = tuple(replace(carry, update=rewrite.replace(carry.update, loads)) for carry in form.carries)
    outputs = tuple(Output(output.target, rewrite.replace(output.value, loads)) for output in form.outputs)
    return Walk(replace(form, carries=carries, outputs=outputs), walk.independent)
