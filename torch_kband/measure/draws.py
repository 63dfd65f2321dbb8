"""Inputs on which to check a kernel."""

import zlib
from collections.abc import Sequence
from enum import Enum

import torch

from torch_kband.kernel.runner import copy_into
from torch_kband.measure.roles import GATES, MASKED, MASKS, Kind, Role, find_roles
from torch_kband.region.graph import Region, TensorSpec


class Draw(Enum):
    REAL = "the real inputs"
    FRESH = "fresh inputs"
    SYNTHETIC = "synthetic inputs"
    MASKS = "other masks"
    WEAK = "weak decay"
    STRONG = "strong decay"
    EXTREME = "extreme decay"
    UNIT = "rows of unit length"
    POSITIVE = "positive inputs"
    LARGE = "inputs 4 times as large"
    HUGE = "inputs 64 times as large"
    SMALL = "inputs 1024 times as small"
    RAISED = "inputs with a high mean"
    LOWERED = "inputs with a very low mean"
    REPEATED = "inputs with many equal values"
    MASKED_OUT = "logits of which some are minus infinity"
    FROM_THE_END = "negative indices, which count from the end"


# For formulas that diverge, or leave their domain, on normal values.
FALLBACKS = (Draw.UNIT, Draw.POSITIVE)

# For kernels that nobody derived. They show shortcuts that are harmless on mild data only.
_SCALES = {Draw.LARGE: 4.0, Draw.HUGE: 64.0, Draw.SMALL: 2.0**-10}
_SHIFTS = {Draw.RAISED: 8.0, Draw.LOWERED: -128.0}
HARD = (*_SCALES, *_SHIFTS, Draw.REPEATED, Draw.MASKED_OUT, Draw.FROM_THE_END)
_MASKED_SHARE = 1 / 16

# A log gate of -1.4 overflows exp(-cumsum) in a chunk of 64.
_LOG_DECAYS = {Draw.STRONG: (1.4, 2.0), Draw.EXTREME: (10.0, 20.0)}
# Which sign of a logit decays strongly depends on the formula, so both are drawn.
_LOGITS = {Draw.WEAK: 8.0, Draw.STRONG: -8.0, Draw.EXTREME: 2.0}


def is_unbounded(role: Role) -> bool:
    """Whether the hard draws change such an input."""
    return role.kind in (Kind.DATA, Kind.GATE_LOGIT) or (role.kind is Kind.LOG_GATE and not role.summed)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an expanded tensor."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


class Drawer:
    """Makes each draw for one region. The real inputs may be those of the same function at another length."""

    def __init__(self, region: Region, real: Sequence[torch.Tensor] | None, device: torch.device) -> None:
        self.region, self.device = region, device
        ranks = [len(spec.shape) for spec in region.inputs]
        self.real = real if real is not None and [x.dim() for x in real] == ranks else None
        self.roles = find_roles(region, self.real)
        self._longest = max((size for spec in region.inputs for size in spec.shape), default=1)
        self._generator = torch.Generator(device)

    def variations(self) -> list[Draw]:
        """The draws that differ from the fresh one in gates or masks, the most telling first."""
        kinds = {role.kind for role in self.roles}
        decays = [Draw.WEAK, Draw.STRONG, Draw.EXTREME] if kinds.intersection(GATES) else []
        return decays + ([Draw.MASKS] if kinds.intersection(MASKS) else [])

    def hard_draws(self) -> list[Draw]:
        applies = {
            Draw.MASKED_OUT: any(role.logit and is_unbounded(role) for role in self.roles),
            Draw.FROM_THE_END: any(role.wraps and role.limit > 1 for role in self.roles),
        }
        return [draw for draw in HARD if applies.get(draw, True)]

    def draw(self, draw: Draw) -> list[torch.Tensor]:
        """The same values in every process, with the strides of the region's specs."""
        self._generator.manual_seed(zlib.crc32(draw.value.encode()))
        inputs = []
        for number, (spec, role) in enumerate(zip(self.region.inputs, self.roles)):
            tensor = spec.empty(self.device)
            if tensor.numel():
                real = self.real[number] if self.real is not None and self.real[number].numel() else None
                values = real if draw is Draw.REAL else self._values(draw, spec, role, real)
                assert values is not None
                copy_into(tensor, values)
            inputs.append(tensor)
        return inputs

    def _values(self, draw: Draw, spec: TensorSpec, role: Role, real: torch.Tensor | None) -> torch.Tensor:
        shape = tuple(1 if stride == 0 else size for size, stride in zip(spec.shape, spec.strides))
        if real is not None:
            real = _fit(real.float() if real.is_floating_point() else real, shape)
        keep_real = draw not in (Draw.SYNTHETIC, *FALLBACKS)
        if role.kind in MASKS:
            if real is not None and keep_real and draw is not Draw.MASKS:
                return real
            return self._mask(draw, shape, role, real)
        if role.kind is Kind.INDEX:
            if real is not None and role.limit == 1:
                return real
            wraps = draw is Draw.FROM_THE_END and role.wraps and role.limit > 1
            return self._integers(-role.limit if wraps else 0, role.limit, shape)
        if draw in HARD and is_unbounded(role):
            values = self._hard(draw, shape, real)
            masks = draw is Draw.MASKED_OUT and role.logit
            return values.masked_fill(self._uniform(shape) < _MASKED_SHARE, -torch.inf) if masks else values
        if role.kind in GATES and draw in _LOGITS:
            return self._gate(draw, shape, role)
        if real is not None and keep_real and _is_varied(real):
            return self._resample(real)
        if role.kind in GATES:
            return self._gate(draw, shape, role)
        if draw is Draw.POSITIVE or torch.Size(shape).numel() == 1:
            return 0.1 + 0.9 * self._uniform(shape)
        values = self._normal(shape)
        return values / values.norm(dim=-1, keepdim=True) if draw is Draw.UNIT else values

    def _hard(self, draw: Draw, shape: tuple[int, ...], real: torch.Tensor | None) -> torch.Tensor:
        values, sign = self._normal(shape), 0
        if real is not None and _is_varied(real):
            # Real inputs can be far milder now than later, so only their sign and a size above 1 are kept.
            sign = 1 if real.min() >= 0 else -1 if real.max() <= 0 else 0
            values = values * real.double().square().mean().sqrt().clamp(min=1).float()
        if draw is Draw.REPEATED:
            values = values.round().clamp(-1, 1)
        values = values * _SCALES.get(draw, 1.0) + _SHIFTS.get(draw, 0.0)
        return sign * values.abs() if sign else values

    def _resample(self, real: torch.Tensor) -> torch.Tensor:
        """Whole rows, which keeps unit keys unit."""
        rows = real.reshape(-1, real.shape[-1] if real.numel() > real.shape[-1] else 1)
        return rows[self._integers(0, len(rows), (len(rows),))].reshape(real.shape)

    def _gate(self, draw: Draw, shape: tuple[int, ...], role: Role) -> torch.Tensor:
        if role.kind is Kind.GATE_LOGIT:
            return _LOGITS.get(draw, 0.0) + self._normal(shape)
        if draw is Draw.WEAK or draw in _LOG_DECAYS:
            # Under weak decay the first token still counts at the last.
            low, high = _LOG_DECAYS.get(draw, (0.0, 2 / self._longest))
            rate = low + (high - low) * self._uniform(shape)
        else:
            rate = torch.nn.functional.softplus(self._normal(shape) - 3)
        return (-rate).exp() if role.kind is Kind.GATE else role.sign * rate

    def _mask(self, draw: Draw, shape: tuple[int, ...], role: Role, real: torch.Tensor | None) -> torch.Tensor:
        if role.kind is Kind.INTEGER:
            low, high = (int(real.min()), int(real.max())) if real is not None else (0, 0)
            if len(shape) < 2 and low == high:  # lengths, most likely
                return self._integers(1, self._longest + 1, shape)
            if low < high and (low, high) != (0, 1):
                return self._integers(low, high + 1, shape)
        if role.kind is not Kind.BIAS:
            return self._pattern(shape)
        if draw is not Draw.MASKS:
            return self._normal(shape)
        lowest = real.min().item() if real is not None else 0.0
        return torch.where(self._pattern(shape), 0.0, lowest if lowest <= MASKED else -torch.inf)

    def _pattern(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Blocks that are all true, all false or mixed, so that a kernel that skips blocks meets each sort."""
        blocks = [1 if axis < len(shape) - 2 else min(128, _power_below(size // 4)) for axis, size in enumerate(shape)]
        sort = self._integers(0, 4, tuple(-(-size // block) for size, block in zip(shape, blocks))).to(torch.uint8)
        for axis, (size, block) in enumerate(zip(shape, blocks)):
            sort = sort.repeat_interleave(block, axis).narrow(axis, 0, size)
        coins = torch.randint(0, 2, shape, generator=self._generator, device=self.device, dtype=torch.uint8)
        return torch.where(sort < 2, sort, coins).bool()

    def _normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def _uniform(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def _integers(self, low: int, high: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.device)


def _power_below(size: int) -> int:
    return 1 << max(size.bit_length() - 1, 0)


def _is_varied(values: torch.Tensor) -> bool:
    return bool(values.isfinite().all() and values.min() < values.max())


def _fit(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Cut each axis to its new size, or repeat it up to that."""
    for axis, size in enumerate(shape):
        if size <= values.shape[axis]:
            values = values.narrow(axis, 0, size)
        else:
            values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
    return values
