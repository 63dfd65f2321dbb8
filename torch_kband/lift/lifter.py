"""A region as a formula. Each output is asked for its element, and each rule asks its own arguments in turn."""

import torch

from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.integers import index_over
from torch_kband.formula.nodes import Const, Expr, Formula, Load, Output, Tensor
from torch_kband.lift import layout, pointwise, reductions  # noqa: F401  (they fill the table of rules)
from torch_kband.lift.call import RULES, Call, Indices
from torch_kband.region.graph import Ref, Region, Step, TensorSpec

MAX_ELEMENTS_ASKED = 5000
MAX_NESTING = 12


def lift(region: Region) -> Formula:
    """One assignment for each output, over indices named `o<output>_<dimension>`."""
    lifter = _Lifter(region)
    outputs = []
    for number, (ref, spec) in enumerate(zip(region.outputs, region.output_specs)):
        indices = tuple(index_over(f"o{number}_{dim}", size) for dim, size in enumerate(spec.shape))
        try:
            value = lifter.element(ref, indices)
        except RecursionError:
            raise Unsupported("the chain of operations is too long") from None
        outputs.append(Output(Load(Tensor(f"out{number}", spec), indices, spec.dtype), value))
    return tuple(outputs)


class _Lifter:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.makers: list[tuple[Step, int]] = [(s, part) for s in region.steps for part in range(len(s.results))]
        self.done: dict[tuple[Ref, Indices], Expr] = {}

    def element(self, ref: Ref, indices: Indices) -> Expr:
        if (ref, indices) not in self.done:
            if len(self.done) > MAX_ELEMENTS_ASKED:
                raise Unsupported("the formula is too large")
            spec = self.region.specs[ref.number]
            _check_tensor(spec)
            self.done[ref, indices] = _checked(self._element(ref, spec, indices), spec.dtype)
        return self.done[ref, indices]

    def _element(self, ref: Ref, spec: TensorSpec, indices: Indices) -> Expr:
        if ref.number < len(self.region.inputs):
            varying = tuple(index if stride else Const(0) for index, stride in zip(indices, spec.strides))
            return Load(Tensor(f"in{ref.number}", spec), varying, spec.dtype)
        step, part = self.makers[ref.number - len(self.region.inputs)]
        if step.name not in RULES:
            raise Unsupported(f"there is no rule for aten.{step.name}")
        return RULES[step.name](Call(self.region, step, part, indices, self.element))


def _check_tensor(spec: TensorSpec) -> None:
    if 0 in spec.shape:
        raise Unsupported("a tensor is empty")
    if spec.dtype.is_complex or (spec.dtype.is_floating_point and spec.dtype.itemsize not in (2, 4)):
        raise Unsupported(f"kernels do not compute in {spec.dtype}")


def _checked(value: Expr, dtype: torch.dtype) -> Expr:
    if value.depth > MAX_NESTING:
        raise Unsupported(f"reductions nest more than {MAX_NESTING} deep")
    if value.kind == "int" and dtype.itemsize < 4:  # a formula's integers do not wrap
        limits, (low, high) = torch.iinfo(dtype), bounds(value)
        if low < limits.min or high > limits.max:
            raise Unsupported(f"arithmetic that may overflow {dtype}")
    return value
