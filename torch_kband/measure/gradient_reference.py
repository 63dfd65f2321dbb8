"""The right gradients on one draw: autograd in float64, each judged at its own scale unless it has none."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch

from torch_kband.measure.cases import unusable_if_eager_raises
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.defined import Disturbance, Ties, run_defined
from torch_kband.measure.disturbances import JITTER, Jitter, blunted, has_kinks
from torch_kband.measure.draws import HARD
from torch_kband.measure.gradient_plans import Tensors, Whole
from torch_kband.measure.reference import diverges, nudged, tf32, with_exact_resets
from torch_kband.measure.roles import Role
from torch_kband.measure.tolerance import TF32_ROUNDING, Expected, Fault, Unusable, limits_for

_CANCELLING = 8  # times as large as the gradient must its terms be, to set the scale
_FEW = 64  # elements, of which all can be small by chance
_SAMPLES = 6  # of the noise, over all elements of a gradient
_FLIP = 3  # a kernel on the wrong side of a kink is twice as far off as the mean of both sides, and some cancel

# For a gradient's number and its truth: the size that it has on ordinary inputs, where that is to set the scale.
Usual = Callable[[int, torch.Tensor], torch.Tensor | None]


class ExpectedGradient:
    """Each wider bound costs further runs, so it is looked for only when the one before does not do."""

    def __init__(self, runs: "_Runs", number: int) -> None:
        self._runs, self._number, self._expected = runs, number, runs.tightest(number)
        self._is_calibrated = self._is_excused = False

    @property
    def informative(self) -> bool:
        return self._expected.informative

    def calibrate(self) -> None:
        """Raises `Unusable`."""
        try:
            with unusable_if_eager_raises():
                self._expected = self._runs.expect(self._number)
        except Unusable:
            self._expected, self._is_excused = self._runs.excused(self._number, None), True
        self._is_calibrated = True

    def check(self, output: torch.Tensor) -> float:
        try:
            return self._expected.check(output)
        except Fault:
            if self._is_excused:
                raise
        if self._is_calibrated:
            self._expected, self._is_excused = self._runs.excused(self._number, self._expected), True
        else:
            self.calibrate()
        return self.check(output)


class GradientReference:
    """Raises `Unusable` if the draw can tell nothing. In a loop, that is so if it tells nothing of one gradient.

    If `lazy`, eager is run only for a gradient that misses the tightest bound, and it is its check that may raise.
    """

    def __init__(
        self,
        plan: Whole,
        inputs: Tensors,
        roles: Sequence[Role],
        usual: Usual,
        draw: Draw,
        ties: Ties,
        lazy: bool = False,
    ) -> None:
        # The runs do not refer to this object: a cycle would keep the tensors of a finished case in memory.
        runs, is_loop = _Runs(plan, inputs, roles, usual, draw, ties), bool(plan.gradient.forward.loops)
        self.truths = runs.truths
        if is_loop and draw is not Draw.REAL and any(map(diverges, self.truths)):
            raise Unusable("the recurrence or its gradient diverges, or is not defined")
        self.expected: dict[int, ExpectedGradient] = {}
        self.dropped: dict[int, str] = {}
        for number in (n for n, truth in enumerate(self.truths) if truth.numel()):
            try:
                expected = ExpectedGradient(runs, number)
                if not lazy:
                    expected.calibrate()
                self.expected[number] = expected
            except Unusable as reason:
                if is_loop and draw not in HARD:
                    raise
                self.dropped[number] = str(reason)
        runs.others.pop(False, None)  # a case may be kept for long
        if self.dropped and not self.expected:
            raise Unusable(next(iter(self.dropped.values())))


class _Runs:
    def __init__(
        self, plan: Whole, inputs: Tensors, roles: Sequence[Role], usual: Usual, draw: Draw, ties: Ties
    ) -> None:
        self._plan, self._inputs, self._roles, self._usual = plan, inputs, roles, usual
        self._draw, self._hard, self._ties, self._forward = draw, draw in HARD, ties, plan.gradient.forward
        self._specs = plan.gradient.region.output_specs
        self.truths = self._exact()
        self.others: dict[bool, Tensors] = {}  # by whether they are eager's

    def _run(
        self, inputs: Tensors, widen: torch.dtype | None, disturb: Disturbance | None = None, tip: bool = False
    ) -> Tensors:
        with tf32(self._forward.allow_tf32 and widen is None):
            return self._plan.run(inputs, partial(run_defined, widen=widen, ties=self._ties, tip=tip, disturb=disturb))

    def _exact(self, disturb: Disturbance | None = None, tip: bool = False) -> Tensors:
        inputs, count = self._inputs, len(self._roles)
        exact = inputs if self._forward.loops else [*with_exact_resets(inputs, self._roles), *inputs[count:]]
        return self._run(exact, torch.float64, disturb, tip)

    def _other(self, number: int, eager: bool) -> torch.Tensor:
        """Eager's gradient, or that in float32: on a hard draw, for inputs that are one rounding off."""
        if eager not in self.others:
            forward, inputs = self._forward, self._inputs
            if self._hard and not eager:
                inputs = [*nudged(forward, inputs, self._roles), *inputs[len(self._roles) :]]
            found = self._run(inputs, None if eager else torch.promote_types(forward.precision, torch.float32))
            self.others[eager] = [x.to(spec.dtype) if eager else x for x, spec in zip(found, self._specs)]
        return self.others[eager][number]

    def tightest(self, number: int, terms: torch.Tensor | None = None, leeway: torch.Tensor | None = None) -> Expected:
        """With the least bound that eager's error could lead to."""
        limits = limits_for(self._forward, dtype := self._specs[number].dtype)
        # A NaN from autograd is mostly 0 times infinity in a masked place, which a kernel may well leave out.
        expected = Expected(self.truths[number], dtype, limits, False, terms, leeway)
        expected.bound = limits.cap if self._hard else limits.floor
        if self._draw is Draw.LAST:
            expected.scale_by_neighbours()
        return expected

    def expect(self, number: int, terms: torch.Tensor | None = None, leeway: torch.Tensor | None = None) -> Expected:
        eager, single = self._other(number, eager=True), partial(self._other, number, eager=False)
        expected = self.tightest(number, terms, leeway)
        if self._hard:
            expected.calibrate_hard(eager, single(), 0.0)
        elif self._forward.loops:
            expected.calibrate_loop(eager, single, None)
        else:
            expected.calibrate(eager, single())
        return expected

    def excused(self, number: int, plain: Expected | None) -> Expected:
        truth = _finite(self.truths[number])
        terms, usual = self._terms[number], self._usual(number, truth)
        if truth.numel() >= _FEW and terms.norm() <= _CANCELLING * truth.norm():
            terms = torch.zeros_like(terms)
        terms, leeway = terms if usual is None else terms.maximum(usual), self._leeways[number]
        if plain and leeway is None and not terms.any():
            return plain
        try:
            with unusable_if_eager_raises():
                return self.expect(number, terms, leeway)
        except Unusable:
            if plain is None:
                raise
            return plain

    @cached_property
    def _terms(self) -> Tensors:
        """For each gradient, how far one rounding of each of its terms moves it, over the size of a rounding."""
        count = max(-(-_SAMPLES // truth.numel()) for truth in self.truths if truth.numel())
        squares = [torch.zeros_like(truth) for truth in self.truths]
        for seed in range(count):
            for total, moved, truth in zip(squares, self._exact(Jitter(self._forward, seed)), self.truths):
                total += _finite(moved - truth).square_()
        return [(total / count).sqrt_().div_(JITTER).float() for total in squares]

    @cached_property
    def _leeways(self) -> list[torch.Tensor | None]:
        """How far each gradient moves if values within rounding of a kink or a threshold fall on its other side."""
        forward = self._forward
        if not has_kinks(forward):
            return [None] * len(self.truths)
        rounding = max(torch.finfo(forward.precision).eps / 2, TF32_ROUNDING * forward.allow_tf32)
        moved = self._exact(partial(blunted, rounding), tip=True)
        gaps = [torch.atleast_1d(_finite(x - truth).abs_().float()) for x, truth in zip(moved, self.truths)]
        rows = [gap.square().mean(-1, keepdim=True).sqrt() if gap.dim() > 1 else gap for gap in gaps]
        return [_FLIP * gap.maximum(row) if gap.any() else None for gap, row in zip(gaps, rows)]


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)
