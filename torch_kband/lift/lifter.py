"""A region as a formula. Each output is asked for its element, and each rule asks its own arguments in turn."""

from collections.abc import Callable, Mapping

import torch

from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.integers import index_over
from torch_kband.formula.nodes import Const, Expr, Formula, Load, Output, Tensor
from torch_kband.lift import layout, pointwise, reductions  # noqa: F401  (they fill the table of rules)
from torch_kband.lift.call import JUMPS, KINKS, REMAPS, RULES, Call, Indices
from torch_kband.region.graph import EIGHT_BIT_FLOATS, Ref, Region, Step, TensorSpec

# Every rule is registered by now. The operations named here have none, but a written kernel may compute them.
KINKED, JUMPING = frozenset(KINKS | {"fmax", "fmin"}), frozenset(JUMPS | {"heaviside", "frac"})

MAX_ELEMENTS_ASKED = 5000
MAX_NESTING = 12


def lift(region: Region) -> Formula:
    """One assignment for each output, over indices named `o<output>_<dimension>`."""
    return Lifter(region).outputs()


def whole(tensor: Tensor, prefix: str) -> Load:
    """Any element of the tensor, over indices named `<prefix>_<dimension>`."""
    indices = tuple(index_over(f"{prefix}_{dim}", size) for dim, size in enumerate(tensor.spec.shape))
    return Load(tensor, indices, tensor.spec.dtype)


class Lifter:
    """`given` says what some tensors' elements are, in place of a load or a rule."""

    def __init__(self, region: Region, given: Mapping[Ref, Callable[[Indices], Expr]] | None = None) -> None:
        self.region, self.given = region, given or {}
        self.makers: list[tuple[Step, int]] = [(s, part) for s in region.steps for part in range(len(s.results))]
        self.done: dict[tuple[Ref, Indices], Expr] = {}

    def outputs(self) -> Formula:
        targets = (whole(Tensor(f"out{n}", spec), f"o{n}") for n, spec in enumerate(self.region.output_specs))
        try:
            return tuple(Output(x, self.element(ref, x.indices)) for ref, x in zip(self.region.outputs, targets))
        except RecursionError:
            raise Unsupported("the chain of operations is too long") from None

    def element(self, ref: Ref, indices: Indices) -> Expr:
        if (ref, indices) not in self.done:
            if len(self.done) > MAX_ELEMENTS_ASKED:
                raise Unsupported("the formula is too large")
            spec = self.region.specs[ref.number]
            _check_tensor(spec, self._is_read(ref))
            value = self.given[ref](indices) if ref in self.given else self.derived(ref, indices)
            if value.kind == "int" and spec.dtype.itemsize < 4 and _unpacks(value):
                value = pointwise.wrapped(value, spec.dtype)
            self.done[ref, indices] = checked(value, spec.dtype)
        return self.done[ref, indices]

    def _is_read(self, ref: Ref) -> bool:
        """Whether nothing is computed for it."""
        made = ref.number - len(self.region.inputs)
        return ref not in self.region.outputs and (made < 0 or self.makers[made][0].name in REMAPS)

    def derived(self, ref: Ref, indices: Indices) -> Expr:
        """The element by its own rule, even if it is given."""
        if ref.number < len(self.region.inputs):
            spec = self.region.inputs[ref.number]
            varying = tuple(index if stride else Const(0) for index, stride in zip(indices, spec.strides))
            return Load(Tensor(f"in{ref.number}", spec), varying, spec.dtype)
        step, part = self.makers[ref.number - len(self.region.inputs)]
        if step.name not in RULES:
            raise Unsupported(f"there is no rule for aten.{step.name}")
        return RULES[step.name](Call(self.region, step, part, indices, self.element))


def _check_tensor(spec: TensorSpec, is_read: bool) -> None:
    if 0 in spec.shape:
        raise Unsupported("a tensor is empty")
    if is_read and spec.dtype in EIGHT_BIT_FLOATS:
        return
    if spec.dtype.is_complex or (spec.dtype.is_floating_point and spec.dtype.itemsize not in (2, 4)):
        raise Unsupported(f"kernels do not compute in {spec.dtype}")


def _unpacks(value: Expr) -> bool:
    """Whether it follows from stored integers alone, as a quantized weight does."""
    return {load.kind for load in value.loads()} == {"int"} and not value.names()


def checked(value: Expr, dtype: torch.dtype) -> Expr:
    if value.depth > MAX_NESTING:
        raise Unsupported(f"reductions nest more than {MAX_NESTING} deep")
    if value.kind == "int" and dtype.itemsize < 4:  # a formula's integers do not wrap
        limits, (low, high) = torch.iinfo(dtype), bounds(value)
        if low < limits.min or high > limits.max:
            raise Unsupported(f"arithmetic that may overflow {dtype}")
    return value
