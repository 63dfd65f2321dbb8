"""The right answer on one draw: the whole region in float64 or, where that does not fit, sampled rows of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_kband.measure.roles import MASKED, MASKS, Kind, Role
from torch_kband.measure.tolerance import Expected, ExpectedIntegers, Fault, Unusable, limits_for
from torch_kband.region.graph import Region
from torch_kband.region.run import run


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


Reference = dict[int, Expected | ExpectedIntegers | Sampled]  # by output number; an empty output has none


def whole_reference(region: Region, inputs: Sequence[torch.Tensor], roles: Sequence[Role], real: bool) -> Reference:
    reference: dict[int, Expected | ExpectedIntegers] = {}
    for number, (truth, spec) in enumerate(zip(run(region, _exact(inputs, roles), torch.float64), region.output_specs)):
        if truth.numel() and spec.dtype.is_floating_point:
            reference[number] = Expected(truth, spec.dtype, limits_for(region, spec.dtype), strict=real)
        elif truth.numel():
            reference[number] = ExpectedIntegers(truth)
    with tf32(region.allow_tf32):
        eager = run(region, inputs)
    with tf32(False):
        single = eager if region.precision == torch.float64 else run(region, inputs, torch.float32)
    for number, expected in reference.items():
        expected.calibrate(eager[number], single[number])
    return {**reference}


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


def _exact(inputs: Sequence[torch.Tensor], roles: Sequence[Role]) -> list[torch.Tensor]:
    """A log gate of -1e30 or -inf wipes out a sum even in float64. One of -1e4 is the same reset, and does not."""
    return [x.double().clamp(min=MASKED) if role.kind is Kind.LOG_GATE else x for x, role in zip(inputs, roles)]
