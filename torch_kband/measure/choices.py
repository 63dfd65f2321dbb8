"""Outputs that are positions chosen by size, as from topk, sort and argmax. Where values tie, several are right."""

from dataclasses import dataclass

import torch

from torch_kband.measure.defined import leaves_ties_open
from torch_kband.measure.tolerance import Fault
from torch_kband.region.graph import Ref, Region, Step
from torch_kband.region.run import call_arguments, step_operator

_CHOOSERS = frozenset({"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median"})
_COPIES = frozenset({"_to_copy", "clone"})
_WIDE_ROUNDINGS = 64  # a float32 kernel rounds in every sum, and its exponentials are approximate
_TYPICAL_ERRORS = 8  # times eager's median error in the row


@dataclass(frozen=True)
class Choice:
    step: Step
    moves: tuple[Step, ...]  # the views between that step and the output

    @property
    def values(self) -> Ref:
        return next(self.step.refs())


def find_choices(region: Region) -> dict[int, Choice]:
    """By output number."""
    makers = dict(enumerate(((step, n) for step in region.steps for n in range(len(step.results))), len(region.inputs)))
    choices = {}
    for number, ref in enumerate(region.outputs):
        moves: list[Step] = []
        while ref.number in makers and region.specs[ref.number].dtype in (torch.int64, torch.int32, torch.int16):
            step, position = makers[ref.number]
            if step.name in _CHOOSERS and position == (0 if step.name.startswith("arg") else 1):
                choices[number] = Choice(step, tuple(reversed(moves)))
                break
            if step.is_view and len(step.results) == 1 and step.name != "as_strided":
                moves.append(step)
            elif step.name not in _COPIES:
                break
            ref = next(step.refs())
    return choices


def depends_on_ties(region: Region) -> bool:
    """Whether anything is computed from an index that torch may choose among equal values."""
    indices, count = set[int](), len(region.inputs)
    for step in region.steps:
        if any(ref.number in indices for ref in step.refs()):
            if not (step.is_view or step.name in _COPIES) or step.results[0].dtype.is_floating_point:
                return True
            indices.update(range(count, count + len(step.results)))
        elif leaves_ties_open(step):
            indices.add(count + 1)
        count += len(step.results)
    return False


class ExpectedChoice:
    """Each position holds the truth's value, within rounding, and none occurs twice in a row."""

    def __init__(self, choice: Choice, truth: torch.Tensor, values: torch.Tensor, eager_values: torch.Tensor) -> None:
        named = dict(choice.step.arguments)
        self._stable, self._truth = bool(named.get("stable")), truth.flatten().long()
        self.informative = bool(truth.any())
        shape, axis = choice.step.results[-1].shape, named.get("dim", -1 if "sort" in choice.step.name else None)
        if axis is None or not values.dim():
            values, eager_values, axis = values.flatten(), eager_values.flatten(), 0
        self._values, self._eager = (
            x.movedim(axis, -1).reshape(-1, values.shape[axis]) for x in (values, eager_values)
        )
        # Number the step's results row by row, and send those numbers through the same views.
        places = torch.arange(torch.Size(shape).numel(), device=truth.device)
        self._count = len(places) // len(self._values)
        others = values.movedim(axis, -1).shape[:-1]
        places = places.reshape(*others, self._count).movedim(-1, axis).reshape(shape)
        for step in choice.moves:
            args, kwargs = call_arguments(step, {ref: places for ref in step.refs()}.__getitem__, truth.device)
            places = step_operator(step)(*args, **kwargs)
        self._places, self._rows = places.flatten(), places.flatten() // self._count
        self._slack = _slack(self._values, self._eager)
        self._eagers_choice = self._truth

    def calibrate(self, eager: torch.Tensor, single: torch.Tensor) -> None:
        self._eagers_choice = eager.flatten().long()

    def check(self, output: torch.Tensor) -> float:
        chosen = output.flatten().long()

        def refuse_any(wrong: torch.Tensor, what: str) -> None:
            if wrong.any():
                first = int(wrong.nonzero()[0])
                place = [int(n) for n in torch.unravel_index(torch.tensor(first), output.shape or (1,))]
                found = f"at {place} it is {int(chosen[first])}, and the truth is {int(self._truth[first])}"
                raise Fault(f"{what} in {int(wrong.sum())} places: {found}")

        refuse_any((chosen < 0) | (chosen >= self._values.shape[1]), "is out of range, or never written,")
        ours, theirs = self._values[self._rows, chosen], self._values[self._rows, self._truth]
        right = (ours == theirs) | (ours.isnan() & theirs.isnan())
        if self._slack is not None:
            right |= self._eager[self._rows, chosen] == self._eager[self._rows, self._eagers_choice]
            right |= (ours - theirs).abs() <= self._slack[self._rows, chosen] + self._slack[self._rows, self._truth]
        refuse_any(~right, "chooses a value that does not tie with the truth's")
        # Results that no output shows get distinct negative numbers.
        whole = -1 - torch.arange(len(self._values) * self._count, device=chosen.device)
        rows = whole.index_put((self._places,), chosen).view(-1, self._count)
        ordered, order = rows.sort(stable=True)
        repeated = torch.zeros_like(rows, dtype=torch.bool).scatter(1, order[:, 1:], ordered.diff() == 0)
        refuse_any(repeated.flatten()[self._places], "repeats an index")
        if self._stable:
            picked, swapped = self._values.gather(1, rows.clamp(min=0)), torch.zeros_like(repeated)
            swapped[:, 1:] = (picked[:, 1:] == picked[:, :-1]) & (rows.diff() < 0) & (rows[:, 1:] >= 0)
            refuse_any(swapped.flatten()[self._places], "does not keep equal values in order")
        return 0.0


def _slack(truth: torch.Tensor, eager: torch.Tensor) -> torch.Tensor | None:
    """How far rounding may move each value. None where eager has them exactly, as it has inputs and integers."""
    if not eager.is_floating_point():
        return None
    error = (eager.double() - truth).abs_().nan_to_num_(nan=0, posinf=0)
    if not error.any():
        return None
    info = torch.finfo(eager.dtype)
    rounding = info.eps / 2 * (1 if eager.element_size() <= 2 else _WIDE_ROUNDINGS)
    slack = torch.maximum(error, rounding * truth.abs().nan_to_num_(nan=0, posinf=0))
    underflow = info.tiny * (1 if info.tiny < 1e-30 else info.eps)
    return slack.maximum(_TYPICAL_ERRORS / 2 * error.median(-1, keepdim=True).values).add_(underflow)
