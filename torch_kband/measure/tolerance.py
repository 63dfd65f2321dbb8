"""How far one output may be from the truth."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_kband.region.graph import Region

EAGER_MULTIPLE = 4
GROSS = 0.25  # an error this large, at the element's scale, is no rounding: the value is lost
_ANY_FINITE = 1e300
_MOST_UNDECIDED = 1 / 16  # of the elements may hang on a value within rounding of a threshold
_NEIGHBOURS = 16  # on each side
_FILL = -6e4  # a lowest value under this one fills masked places, and says nothing of the scale


class Fault(Exception):
    """Why a kernel is refused."""


class Unusable(Exception):
    """Why a draw can tell nothing about a kernel."""


class IllConditioned(Unusable):
    """The formula magnifies its own roundings on a draw."""


@dataclass(frozen=True)
class Errors:
    rms: float  # relative to the truth's RMS
    largest: float  # relative to the scale at each element

    def within(self, bound: "Errors") -> bool:
        return self.rms <= bound.rms and self.largest <= bound.largest

    def times(self, factor: float) -> "Errors":
        return Errors(self.rms * factor, self.largest * factor)


@dataclass(frozen=True)
class Limits:
    floor: Errors
    cap: Errors

    def around(self, eager: Errors) -> Errors:
        wanted = eager.times(EAGER_MULTIPLE)
        return Errors(
            min(max(wanted.rms, self.floor.rms), self.cap.rms),
            min(max(wanted.largest, self.floor.largest), self.cap.largest),
        )


# In roundings. A 16-bit kernel rounds a few times and sums in float32; a float32 kernel rounds in every sum.
_NARROW = Limits(Errors(2, 16), Errors(5, 64))
_TF32 = Limits(Errors(4, 32), Errors(10, 128))
_WIDE = Limits(Errors(128, 1024), Errors(2048, 24576))
TF32_ROUNDING = 2.0**-10  # tensor cores truncate


def limits_for(region: Region, output: torch.dtype) -> Limits:
    dtypes = [region.precision, output] if output.is_floating_point else [region.precision]
    choices = [(_NARROW if dtype.itemsize <= 2 else _WIDE, torch.finfo(dtype).eps / 2) for dtype in dtypes]
    if region.allow_tf32 and region.precision == torch.float32:
        choices.append((_TF32, TF32_ROUNDING))
    limits, rounding = max(choices, key=lambda choice: choice[1])
    return Limits(limits.floor.times(rounding), limits.cap.times(rounding))


class Expected:
    """The truth of a floating output, and the bound on a kernel's distance from it.

    Where the truth is NaN or infinite a kernel must be so too if `strict`, and may hold anything otherwise.
    If the truth is a small difference, the size of its `terms` sets the scale. A gap up to `leeway` is none.
    """

    def __init__(
        self,
        truth: torch.Tensor,
        dtype: torch.dtype,
        limits: Limits,
        strict: bool,
        terms: torch.Tensor | None = None,
        leeway: torch.Tensor | None = None,
    ) -> None:
        self.truth = truth = torch.atleast_1d(truth.double())
        self.limits, self.bound, self.strict = limits, limits.cap, strict
        self._eager: torch.Tensor | None = None
        self._either: torch.Tensor | None = None
        self._leeway = leeway
        info = torch.finfo(dtype)
        # A GPU flushes float32 subnormals to zero, and narrower formats have few of them.
        self._slack = info.tiny * (1 if info.tiny < 1e-30 else info.eps)
        finite = truth.isfinite()
        values = truth.where(finite, 0)
        if values.abs().max() > 1.001 * info.max:
            raise Unusable(f"the truth overflows {dtype}")
        if not strict and finite.sum() < finite.numel() / 4:
            raise Unusable("the truth is mostly not finite")
        lowest = values.min().item()
        self._ordinary = finite & (values > 0.999 * lowest) if lowest < _FILL else finite
        squares = values.where(self._ordinary, 0).square()
        if terms is not None:
            squares = squares.maximum(terms.double().square())
        self._norm = squares.sum().sqrt().item()
        # Rows differ in scale (the first of a softmax is 50 times the RMS), and which axis is a row is not known.
        whole = self._norm / math.sqrt(max(int(self._ordinary.sum()), 1))
        self._lines = [squares.mean(axis, keepdim=True).sqrt().clamp(min=whole) for axis in range(truth.dim())]
        self.informative = whole > 1e3 * self._slack

    def scale_by_neighbours(self) -> None:
        """For a truth that fades along its longest axis, whose RMS along all of that axis is too small a scale."""
        axis = self.truth.shape.index(max(self.truth.shape))
        squares = self.truth.where(self._ordinary, 0).square().movedim(axis, -1)
        means = torch.nn.functional.avg_pool1d(
            squares.reshape(-1, squares.shape[-1]), 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS, count_include_pad=False
        )
        self._lines.append(means.sqrt_().view(squares.shape).movedim(-1, axis))

    def calibrate(self, eager: torch.Tensor, single: torch.Tensor) -> None:
        """Tighten the bound by eager's own error. `single` is the formula run in float32."""
        eager = torch.atleast_1d(eager)
        single_gap, eager_gap = self._gap(torch.atleast_1d(single), self.truth), self._gap(eager, self.truth)
        # A formula that destroys rows gets most of them grossly wrong. Ill conditioning spoils many more a little.
        lost, spoilt = (self._rows_over(single_gap, limit) for limit in (GROSS, self.limits.cap.largest / 2))
        destroyed = lost | spoilt if 2 * lost.sum() > spoilt.sum() else torch.zeros_like(lost)
        if destroyed.sum() > destroyed.numel() / 2:
            raise Unusable("in float32 the formula loses most of its result")
        # A kernel as good as the float32 run needs some room under the cap.
        if not self._errors(single_gap.masked_fill(destroyed, 0)).within(self.limits.cap.times(0.5)):
            raise Unusable("the formula is too ill-conditioned in float32")
        self.bound = self.limits.around(self._errors(eager_gap.masked_fill(destroyed, 0)))
        either = destroyed | self._rows_over(eager_gap, GROSS)
        if either.any():
            self._eager, self._either = eager, either

    def calibrate_loop(
        self, eager: torch.Tensor, single: Callable[[], torch.Tensor], tipped: torch.Tensor | None
    ) -> None:
        """A loop destroys no rows, so eager's values excuse nothing. Only `tipped` is as right as the truth."""
        if tipped is not None:
            tipped = torch.atleast_1d(tipped)
            self._eager, self._either = tipped, self._gap(tipped, self.truth) > 0
            _refuse_undecided(self._relative(self._gap(tipped, self.truth)) > self.limits.floor.largest)
        errors = self._errors(self._least_gap(eager))
        # Eager is no more exact than float32, so a good eager result spares that run.
        room = self.limits.cap.times(1 / EAGER_MULTIPLE)
        if not (errors.within(room) or self._errors(self._least_gap(single())).within(room)):
            raise IllConditioned("the recurrence is chaotic, or too ill-conditioned in float32")
        self.bound = self.limits.around(errors)

    def calibrate_hard(self, eager: torch.Tensor, nudged: torch.Tensor, least: float) -> None:
        """On a hard draw, rounding alone can move a result far. `nudged` is the result for inputs one rounding off."""
        both = [self._errors(self._gap(torch.atleast_1d(x), self.truth)) for x in (eager, nudged)]
        noise, cap = Errors(max(least, *(x.rms for x in both)), max(x.largest for x in both)), self.limits.cap
        if not math.isfinite(noise.rms + noise.largest):
            raise Unusable("eager is not finite")
        if not noise.times(EAGER_MULTIPLE).within(cap):
            # Single elements then tell little, but they must still be finite.
            self.bound = Errors(max(EAGER_MULTIPLE * noise.rms, cap.rms), _ANY_FINITE)

    def check(self, output: torch.Tensor) -> float:
        """The relative RMS error, or a `Fault`."""
        output = torch.atleast_1d(output)
        gap = self._least_gap(output)
        errors = self._errors(gap)
        if errors.within(self.bound):
            return errors.rms
        place = tuple(int(n) for n in torch.unravel_index(self._relative(gap).argmax().cpu(), gap.shape))
        most = "any finite" if self.bound.largest >= _ANY_FINITE else f"{self.bound.largest:.2g}"
        raise Fault(
            f"has RMS error {errors.rms:.2g} (bound {self.bound.rms:.2g}) and largest error {errors.largest:.2g} "
            f"(bound {most}): at {list(place)} it is {output[place].item():.6g}, "
            f"not {self.truth[place].item():.6g}"
        )

    def _least_gap(self, values: torch.Tensor) -> torch.Tensor:
        values = torch.atleast_1d(values)
        gap = self._gap(values, self.truth)
        if self._eager is not None and self._either is not None:
            gap = torch.where(self._either, gap.minimum(self._gap(values, self._eager.double())), gap)
        return gap

    def _gap(self, values: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        values = values.double()
        slack = self._slack if self._leeway is None else self._leeway + self._slack
        gap = (values - target).abs_().sub_(slack).clamp_(min=0).nan_to_num_(nan=math.inf, posinf=math.inf)
        gap.masked_fill_(~(target.isfinite() | values.isfinite()), 0)
        return gap if self.strict else gap.masked_fill_(~self.truth.isfinite(), 0)

    def _relative(self, gap: torch.Tensor) -> torch.Tensor:
        scale = self.truth.abs().nan_to_num_(nan=0, posinf=0)
        for line in self._lines:
            torch.maximum(scale, line, out=scale)
        return (gap / scale).masked_fill_(gap == 0, 0)

    def _errors(self, gap: torch.Tensor) -> Errors:
        norm = gap.where(self._ordinary, 0).norm().item()
        return Errors(norm / self._norm if self._norm else math.inf if norm else 0.0, self._relative(gap).max().item())

    def _rows_over(self, gap: torch.Tensor, limit: float) -> torch.Tensor:
        over = self._relative(gap) > limit
        return over.any(-1, keepdim=True) if over.dim() > 1 else over


def _refuse_undecided(differs: torch.Tensor) -> None:
    if differs.sum() > _MOST_UNDECIDED * differs.numel():
        raise IllConditioned("too much of the result hangs on values within rounding of a threshold")


class ExpectedIntegers:
    """Equal to the truth or, where rounding breaks a tie the other way, to eager."""

    def __init__(self, truth: torch.Tensor) -> None:
        self.truth = self._eager = truth
        self.informative = bool(truth.any())

    def calibrate(self, eager: torch.Tensor, single: torch.Tensor) -> None:
        self._eager = eager

    def calibrate_loop(
        self, eager: torch.Tensor, single: Callable[[], torch.Tensor], tipped: torch.Tensor | None
    ) -> None:
        self._eager = single() if tipped is None else tipped
        _refuse_undecided(self._eager != self.truth)

    def check(self, output: torch.Tensor) -> float:
        wrong = (output != self.truth) & (output != self._eager)
        if wrong.any():
            raise Fault(f"differs from the truth in {int(wrong.sum())} places, first at {wrong.nonzero()[0].tolist()}")
        return 0.0
