"""The right answer on one draw: the whole region in float64 or, where that does not fit, sampled rows of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from torch_kband.measure.choices import ExpectedChoice, find_choices
from torch_kband.measure.defined import Ties, run_defined
from torch_kband.measure.draws import is_unbounded
from torch_kband.measure.roles import MASKED, MASKS, Kind, Role
from torch_kband.measure.thresholds import has_threshold
from torch_kband.measure.tolerance import TF32_ROUNDING, Expected, ExpectedIntegers, Fault, Unusable, limits_for
from torch_kband.region.graph import Region

_NORMALISERS = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "amax"})
_MOST_SCORES = 2  # each stays in memory to the end of the run
FILLS = 1e8  # a score of this size fills a masked place
_LARGE, _MOST_SPREAD = 1e6, 1e4  # a loop diverges if a result passes the first, and the second times its median
_MOST_NAN = 1 / 16
_SAMPLES = 1 << 16


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    # This call sets torch's older flags and its newer ones alike. Reading them raises when they disagree.
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


class Sampled:
    """Some rows of one output. Each is divided by its own scale, or the largest would hide the others."""

    def __init__(
        self, region: Region, dtype: torch.dtype, rows: list[tuple[Any, torch.Tensor]], strict: bool, finite: bool
    ) -> None:
        self._indices = [index for index, _ in rows]
        scales = torch.stack([row.nan_to_num(0, 0, 0).square().mean().sqrt() for _, row in rows])
        typical = scales[scales > 0].median() if scales.any() else 1.0
        # An error under the dtype's smallest normal number is no error.
        smallest = torch.finfo(dtype).tiny if dtype.is_floating_point else 1.0
        self._scales = scales.clamp(min=max(float(typical), smallest))
        truth = self._join([row for _, row in rows])
        self._expected = Expected(truth, torch.float32, limits_for(region, dtype), strict)
        self._finite = finite and bool(truth.isfinite().all())
        self.informative = self._expected.informative

    def check(self, output: torch.Tensor) -> float:
        if self._finite and not output.float().isfinite().all():
            raise Fault("is not finite everywhere")
        try:
            return self._expected.check(self._join([output[index].double() for index in self._indices]))
        except Fault as fault:
            raise Fault(f"{fault} (counting along sampled rows, each divided by its scale)") from None

    def _join(self, rows: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([row.flatten() / scale for row, scale in zip(rows, self._scales)])


# By output number; an empty output has none.
Reference = dict[int, Expected | ExpectedIntegers | ExpectedChoice | Sampled]


def whole_reference(
    region: Region,
    inputs: Sequence[torch.Tensor],
    roles: Sequence[Role],
    real: bool,
    hard: bool = False,
    ties: Ties = Ties.AS_TORCH,
) -> Reference:
    choices, count = find_choices(region), len(region.outputs)
    with_values = replace(region, outputs=(*region.outputs, *(choice.values for choice in choices.values())))
    truths = run_defined(with_values, inputs if region.loops else with_exact_resets(inputs, roles), torch.float64, ties)
    if region.loops and not real and any(map(diverges, truths[:count])):
        raise Unusable("the recurrence diverges, or leaves its domain")
    reference: dict[int, Expected | ExpectedIntegers | ExpectedChoice] = {}
    for number, (truth, spec) in enumerate(zip(truths, region.output_specs)):
        if truth.numel() and spec.dtype.is_floating_point:
            reference[number] = Expected(truth, spec.dtype, limits_for(region, spec.dtype), strict=real)
        elif truth.numel():
            reference[number] = ExpectedIntegers(truth)
    with tf32(region.allow_tf32):
        eager = run_defined(with_values, inputs, None, ties)
    for (number, choice), values, eager_values in zip(choices.items(), truths[count:], eager[count:]):
        if not real and (values.isnan().any() or (values.isfinite() & ~eager_values.isfinite()).any()):
            raise Unusable("the values to choose from are not finite")
        if number in reference:
            reference[number] = ExpectedChoice(choice, truths[number], values, eager_values)
    if region.loops and not hard:
        _calibrate_loop(reference, region, inputs, eager, ties)
        return {**reference}
    with tf32(False):
        if hard:
            single, least_noise = _disturbed(region, inputs, roles, ties)
        else:
            single = eager if region.precision == torch.float64 else run_defined(region, inputs, torch.float32, ties)
    for number, expected in reference.items():
        if hard and isinstance(expected, Expected):
            expected.calibrate_hard(eager[number], single[number], least_noise)
        else:
            expected.calibrate(eager[number], single[number])
    return {**reference}


def diverges(truth: torch.Tensor) -> bool:
    """The last steps of a growing state would set a scale at which no error in the others shows."""
    if not (truth.is_floating_point() and truth.numel()):
        return False
    if truth.isnan().sum() > _MOST_NAN * truth.numel():  # one NaN in a state leaves all later steps unchecked
        return True
    sizes = truth.abs().nan_to_num_(0, 0).flatten()
    largest = float(sizes.max())
    sample = sizes[:: len(sizes) // _SAMPLES | 1]
    return largest > _LARGE and not largest <= _MOST_SPREAD * float(sample[sample > 0].median())


def _calibrate_loop(
    reference: Mapping[int, Expected | ExpectedIntegers | ExpectedChoice],
    region: Region,
    inputs: Sequence[torch.Tensor],
    eager: list[torch.Tensor],
    ties: Ties,
) -> None:
    graphs = (region, *(loop.body for loop in region.loops))
    jumps = any(has_threshold(graph, step) for graph in graphs for step in graph.steps)
    tipped = run_defined(region, inputs, torch.float64, ties, tip=True) if jumps else None
    is_wide = all(x.dtype.itemsize >= 4 for graph in graphs for x in graph.specs if x.dtype.is_floating_point)

    @cache
    def single() -> list[torch.Tensor]:
        with tf32(False):
            return eager if is_wide and not region.allow_tf32 else run_defined(region, inputs, torch.float32, ties)

    for number, expected in reference.items():
        if isinstance(expected, ExpectedChoice):
            expected.calibrate(eager[number], eager[number])
        else:
            own = partial(lambda number: single()[number], number)
            expected.calibrate_loop(eager[number], own, tipped[number] if tipped else None)


def _disturbed(
    region: Region, inputs: Sequence[torch.Tensor], roles: Sequence[Role], ties: Ties
) -> tuple[list[torch.Tensor], float]:
    """The results for nudged inputs, and one rounding of the largest score in a softmax.

    Eager subtracts a score from itself exactly. A kernel that keeps a log-sum-exp, or computes scores twice, does not.
    """
    wide, count = torch.promote_types(region.precision, torch.float32), len(region.outputs)
    scores = [next(step.refs()) for step in region.steps if step.name in _NORMALISERS][:_MOST_SCORES]
    results = run_defined(
        replace(region, outputs=(*region.outputs, *scores)), nudged(region, inputs, roles), wide, ties
    )
    sizes = [x.abs() for x in results[count:] if x.numel()]
    largest = max((float(x.masked_fill_(~(x < FILLS), 0).max()) for x in sizes), default=0.0)
    return results[:count], largest * torch.finfo(wide).eps / 2


def nudged(region: Region, inputs: Sequence[torch.Tensor], roles: Sequence[Role]) -> list[torch.Tensor]:
    """Each value moved by about one rounding, as by a kernel that scales an operand before a product."""
    rounding = torch.finfo(region.precision).eps / 2
    if region.allow_tf32:
        rounding = max(rounding, TF32_ROUNDING)
    generator = torch.Generator(inputs[0].device).manual_seed(0)

    def nudge(x: torch.Tensor, role: Role) -> torch.Tensor:
        if role.ranked and torch.equal(x, x.sign()):
            return x  # the draw of ties: parting them would pass a wrong rule for ties off as noise
        noise = torch.rand(x.shape, generator=generator, device=x.device, dtype=torch.float64)
        return noise.mul_(2 * rounding).add_(1 - rounding).mul_(x.double())

    return [nudge(x, role) if is_unbounded(role) else x for x, role in zip(inputs, roles)]


def sampled_reference(region: Region, inputs: Sequence[torch.Tensor], roles: Sequence[Role], real: bool) -> Reference:
    from torch_kband.lift.sampling import sample_rows

    # No float32 run can show ill conditioning here. Its known cause is a long sum of log gates.
    cap = limits_for(region, region.precision).cap.rms
    for x, role in zip(inputs, roles):
        if role.kind is Kind.LOG_GATE and x.float().abs().mean() * max(x.shape, default=1) * 2.0**-24 > cap / 2:
            raise Unusable("the sum of the gates is too large for float32")
    rows: dict[int, list[tuple[Any, torch.Tensor]]] = {}
    for number, index, values in sample_rows(region, inputs, 0):
        rows.setdefault(number, []).append((index, values))
    finite = not real and not any(role.kind in MASKS for role in roles)
    return {n: Sampled(region, region.output_specs[n].dtype, rows[n], real, finite) for n in rows}


def with_exact_resets(inputs: Sequence[torch.Tensor], roles: Sequence[Role]) -> list[torch.Tensor]:
    """A log gate of -1e30 or -inf wipes out a sum even in float64. One of -1e4 is the same reset, and does not."""
    return [x.double().clamp(min=MASKED) if role.kind is Kind.LOG_GATE else x for x, role in zip(inputs, roles)]
