"""A region without a loop as a recurrence: each running operation (cumsum and its like) becomes a carry.

A carry follows one running operation at a fixed lag behind the step. So a shifted, padded or reversed reader only
decides the lag, and where its own result is stored.
"""

from functools import partial

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op, Output, Tensor, kind_of
from torch_kband.formula.outputs import substituted, unmerged
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lift.call import DIFFERENTIABLE, Indices
from torch_kband.lift.decays import with_decays
from torch_kband.lift.lifter import Lifter, whole
from torch_kband.lift.totals import NEUTRAL, RUNNING, Total
from torch_kband.region.graph import Ref, Region, Step, TensorSpec

MAX_CARRIES = 16
_OTHER_WAYS = "its running operations do not all go one way along one axis"


class _ReadsAhead(Exception):
    def __init__(self, steps: int) -> None:
        self.steps = steps


def has_running(region: Region) -> bool:
    return any(step.name in RUNNING for step in region.steps)


def lift_running(region: Region) -> Recurrence:
    """Raises `Unsupported`. Indices are named as by `lift_recurrence`."""
    wait = 0
    for _ in range(MAX_CARRIES):
        try:
            return _RunningLifter(region).recurrence(wait)
        except _ReadsAhead as ahead:
            wait += ahead.steps
        except RecursionError:
            raise Unsupported("the chain of operations is too long") from None
    raise Unsupported(f"it has more than {MAX_CARRIES} running operations")


def _row(tensor: Tensor, step: Step, indices: Indices) -> Expr:
    """A running operation's result, with its own axis first."""
    if not indices:
        raise Unsupported(f"aten.{step.name} of a scalar")
    dim = _dim(step)
    load = Load(tensor, (indices[dim], *indices[:dim], *indices[dim + 1 :]), torch.float32)
    return build.cast(load, kind_of(step.results[0].dtype))


def _dim(step: Step) -> int:
    return int(dict(step.arguments)["dim"]) % max(len(step.results[0].shape), 1)


class _RunningLifter:
    time: Index

    def __init__(self, region: Region) -> None:
        self.steps: dict[Tensor, Step] = {}  # by the name that the formula has for all rows of the result
        self.totals: dict[tuple[Tensor, int], Total] = {}  # by lag, each after those that it reads
        given, number = {}, len(region.inputs)
        for step in region.steps:
            if step.name in RUNNING:
                shape, dim = step.results[0].shape, _dim(step)
                spec = TensorSpec.contiguous((*shape[dim : dim + 1], *shape[:dim], *shape[dim + 1 :]), torch.float32)
                rows = Tensor(f"rows{len(self.steps)}", spec, True)
                self.steps[rows], given[Ref(number)] = step, partial(_row, rows, step)
            number += len(step.results)
        self.lifter = Lifter(region, given)

    def recurrence(self, wait: int) -> Recurrence:
        """The outputs are stored `wait` steps later than their own reads ask for."""
        paces = {output: self._pace(output) for output in unmerged(self.lifter.outputs())}
        ends = [pace[0].extent + pace[2] + wait for pace in paces.values() if pace]
        ends += [bounds(x)[1] + 1 + wait for output, pace in paces.items() if not pace for x in self._positions(output)]
        if max(ends, default=0) < 2:
            raise Unsupported("no running operation takes more than one step")
        self.time = Index("t", max(ends))
        outputs, finals = [], []
        for output, pace in paces.items():
            if pace:
                index, forward, delay = pace
                count = integers.shifted(self.time, -delay - wait)
                [output] = substituted((output,), {index: count if forward else integers.mirrored(count, index.extent)})
                outputs.append(Output(output.target, self._carried(output.value)))
            else:
                finals.append(Output(output.target, self._carried(output.value, is_final=True)))
        return with_decays(self.time, list(self.totals.values()), outputs, finals)

    def _positions(self, output: Output) -> list[Expr]:
        return [load.indices[0] for load in output.value.loads() if load.tensor in self.steps]

    def _pace(self, output: Output) -> tuple[Index, bool, int] | None:
        """Its index along time, whether that runs forward, and how many steps pass before its first entry is known."""
        parts = [integers.linear_parts(position) for position in self._positions(output)]
        if not any(coefficients for coefficients, _ in parts):
            return None
        match list({tuple(coefficients.items()) for coefficients, _ in parts}):
            case [((Index() as index, 1 | -1 as sign),)] if index in output.target.free:
                first = max(offset for _, offset in parts) - (index.extent - 1) * (sign < 0)
                return index, sign > 0, max(first, 0)
        raise Unsupported(_OTHER_WAYS)

    def _carried(self, expr: Expr, is_final: bool = False) -> Expr:
        def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
            match node:
                case Load(rows, (position, *others)) if rows in self.steps:
                    return Load(self._holder(rows, position, is_final), tuple(map(visit, others)), torch.float32)
                case Op("where" | "join", (condition, Load(rows) as load, fill)) if rows in self.steps:
                    # A carry is neutral until its first term, as padding in front usually is.
                    if fill is NEUTRAL[RUNNING[self.steps[rows].name]]:
                        return visit(load) if condition is integers.nonnegative(load.indices[0]) else None
            return None

        return rewrite.transform_opened(expr, rule)

    def _holder(self, rows: Tensor, position: Expr, is_final: bool) -> Tensor:
        """The state that holds this row."""
        coefficients, offset = integers.linear_parts(position)
        if coefficients != ({} if is_final else {self.time: 1}):
            raise Unsupported(_OTHER_WAYS)
        if is_final:
            return self._total(rows, self.time.extent - 1 - offset).before.tensor
        if offset > 0:
            raise _ReadsAhead(offset)
        if offset == -1 and rows.spec.shape[0] >= self.time.extent:
            return self._total(rows, 0).before.tensor
        return self._total(rows, -offset).after

    def _total(self, rows: Tensor, lag: int) -> Total:
        if (rows, lag) not in self.totals:
            step, position = self.steps[rows], integers.shifted(self.time, -lag)
            op, spec = RUNNING[step.name], TensorSpec.contiguous(rows.spec.shape[1:], torch.float32)
            name = rows.name.removeprefix("rows") + (f"lag{lag}" if lag else "")
            before = whole(Tensor(f"state{name}", spec, True), f"s{name}")
            term = self._carried(self._term(step, position, before.indices))
            differentiable, limits = DIFFERENTIABLE in dict(step.arguments), [integers.nonnegative(position)]
            if differentiable:  # nothing reads a total past its end, but a cotangent of 0 would meet its NaNs
                limits += integers.within(position, rows.spec.shape[0])
            term = build.where(build.all_of(limits), term, NEUTRAL[op])
            self.totals[rows, lag] = Total(op, before, Tensor(f"next{name}", spec, True), term, None, differentiable)
            if len(self.totals) > MAX_CARRIES:
                raise Unsupported(f"it has more than {MAX_CARRIES} running operations")
        return self.totals[rows, lag]

    def _term(self, step: Step, position: Expr, others: Indices) -> Expr:
        dim, result = _dim(step), step.results[0]
        source = dict(step.arguments)["self"]
        along = position if result.shape[dim] > 1 else Const(0)
        term = build.cast(self.lifter.element(source, (*others[:dim], along, *others[dim:])), kind_of(result.dtype))
        if result.dtype == torch.float64:
            raise Unsupported(f"kernels do not compute in {result.dtype}")
        if term.kind == "int":  # carries are float32, which has to hold every total exactly
            largest = max(map(abs, bounds(term)))
            most = {"cumsum": 2**24 // result.shape[dim], "cumprod": 1}.get(step.name, 2**24)
            if largest > most:
                raise Unsupported(f"aten.{step.name} of integers that may be large")
        return build.cast(term, "float")
