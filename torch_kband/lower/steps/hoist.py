"""Products in a step that do not read the state, moved to a kernel that is parallel over time."""

from dataclasses import replace

import torch

from torch_kband.formula import rewrite
from torch_kband.formula.nodes import Expr, Index, Load, Output, Reduce, Tensor
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.steps.independence import Walk, padded_size
from torch_kband.lower.steps.state_frame import StateFrame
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
    folds = hoistable(walk)
    for indices in dict.fromkeys(folds.values()):
        stages = []
        for fold in (fold for fold, own in folds.items() if own == indices):
            buffer = Tensor(draft.unused_name("hoisted"), _spec(indices), True)
            loads[fold] = target = Load(buffer, indices, torch.float32)
            stages.append(Output(target, fold))
            draft.learn_sizes(*walk.targets, fold)
            draft.add_stage_buffer(stages[-1])
        lanes = {x: min(_TILE, padded_size(x.extent)) if x in (form.time, indices[-1]) else 1 for x in indices[::-1]}
        frame = StateFrame(draft, Walk(Recurrence(form.time, (), (), tuple(stages)), indices), lanes, _TILE)
        for stage in stages:
            frame.store(stage)
        comment = "Products that do not read the state, for all steps at once."
        frame.writer.finish(draft.unused_name("before_steps"), comment, warps)
    carries = tuple(replace(carry, update=rewrite.replace(carry.update, loads)) for carry in form.carries)
    outputs = tuple(Output(output.target, rewrite.replace(output.value, loads)) for output in form.outputs)
    return Walk(replace(form, carries=carries, outputs=outputs), walk.independent)
