"""Inputs on which to check a kernel."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from torch_kband.kernel.runner import copy_into
from torch_kband.measure.catalogue import FALLBACKS, Draw
from torch_kband.measure.ranges import Ranges, can_try, indices_fit, widest
from torch_kband.measure.roles import GATES, MASKED, MASKS, WHOLE, Kind, Role, find_roles
from torch_kband.region.graph import Region, TensorSpec

# For kernels that nobody derived. They show shortcuts that are harmless on mild data only.
_SCALES = {Draw.LARGE: 4.0, Draw.HUGE: 64.0, Draw.SMALL: 2.0**-10}
_SHIFTS = {Draw.RAISED: 8.0, Draw.LOWERED: -128.0}
# Very negative dot products: where scores set the decay, it is then weak. Any two of four inputs differ in one draw.
_SIGN_RUNS = {Draw.OPPOSED: 1, Draw.OPPOSED_PAIRS: 2}
_DISCRETE = (Draw.FEW, Draw.MANY, Draw.SIGNED, Draw.WIDE)
HARD = (*_SCALES, *_SHIFTS, *_SIGN_RUNS, Draw.UNEVEN, Draw.REPEATED, Draw.MASKED_OUT, Draw.FROM_THE_END, *_DISCRETE)
_FEW, _WIDE, _WIDE_KEYS = 8, 2**17, 2**62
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
        self.roles = self._find_roles()
        self._longest = max((size for spec in region.inputs for size in spec.shape), default=1)
        self._generator = torch.Generator(device)

    def _find_roles(self) -> list[Role]:
        return find_roles(self.region, self.real)

    def variations(self) -> list[Draw]:
        """The draws that differ from the fresh one in gates or masks, the most telling first."""
        kinds = {role.kind for role in self.roles}
        decays = [Draw.WEAK, Draw.STRONG, Draw.EXTREME] if kinds.intersection(GATES) else []
        return decays + ([Draw.MASKS] if kinds.intersection(MASKS) else [])

    def fallbacks(self) -> list[Draw]:
        integers = any(role.kind is Kind.INTEGER for role in self.roles)
        return [*FALLBACKS, *((Draw.MANY, Draw.WIDE) if integers else ())]

    def hard_draws(self) -> list[Draw]:
        integers = any(role.kind is Kind.INTEGER for role in self.roles)
        ranged = integers or bool(self._ranges)
        soft = any(map(_is_float_mask, self.region.inputs, self.roles))
        unbounded = sum(map(is_unbounded, self.roles))
        applies = {
            **{draw: unbounded > run for draw, run in _SIGN_RUNS.items()},
            Draw.FEW: ranged or any(role.compared for role in self.roles),
            Draw.UNEVEN: bool(self.region.own_kernel),
            Draw.MANY: integers,
            Draw.SIGNED: ranged or soft,
            Draw.WIDE: integers,
            Draw.MASKED_OUT: any(role.logit and is_unbounded(role) for role in self.roles),
            Draw.FROM_THE_END: any(role.wraps and role.limit > 1 and not role.changed for role in self.roles),
        }
        return [draw for draw in HARD if applies.get(draw, True)]

    def draw(self, draw: Draw) -> list[torch.Tensor]:
        """The same values in every process, with the strides of the region's specs."""
        return self._draw(draw, self._ranges)

    @cached_property
    def _ranges(self) -> Ranges:
        """Of the indices that are changed before their use. Without one, such an index keeps its real values."""
        numbers = [number for number, role in enumerate(self.roles) if role.changed]
        if not numbers or not can_try(self.region, self.device):
            return {}
        inputs = self._draw(Draw.FRESH, {})

        def is_safe(ranges: Ranges) -> bool:
            # At random for differences of indices, and at either end for sums.
            for part in (slice(None), slice(1), slice(-1, None)):
                for number, values in ranges.items():
                    compact(inputs[number]).random_(values[part].start, values[part].stop, generator=self._generator)
                if not indices_fit(self.region, inputs):
                    return False
            return True

        reach = {n: 4 * max(self._longest, self.roles[n].limit) for n in numbers}
        most = {n: _within(range(-reach[n], reach[n]), self.region.inputs[n].dtype) for n in numbers}
        starts = [dict.fromkeys(numbers, range(value, value + 1)) for value in (0, 1)]
        if self.real is not None and all(self.real[n].numel() for n in numbers):
            starts.insert(0, {n: range(int(self.real[n].min()), int(self.real[n].max()) + 1) for n in numbers})
        start = next(filter(is_safe, starts), None)
        return widest(start, most, is_safe) if start else {}

    def _draw(self, draw: Draw, ranges: Ranges) -> list[torch.Tensor]:
        self._generator.manual_seed(zlib.crc32(draw.value.encode()))
        inputs = []
        for number, (spec, role) in enumerate(zip(self.region.inputs, self.roles)):
            tensor = spec.empty(self.device)
            if tensor.numel():
                real = self.real[number] if self.real is not None and self.real[number].numel() else None
                values = real if draw is Draw.REAL else self._values(draw, number, real, ranges.get(number))
                assert values is not None
                if role.divisor and draw is not Draw.REAL:
                    values = values.masked_fill(values == 0, 1)
                if role.ascending and draw is not Draw.REAL:
                    values = values.to(spec.dtype).sort().values
                copy_into(tensor, values)
            inputs.append(tensor)
        return inputs

    def _values(self, draw: Draw, number: int, real: torch.Tensor | None, safe: range | None) -> torch.Tensor:
        spec, role = self.region.inputs[number], self.roles[number]
        shape = tuple(1 if stride == 0 else size for size, stride in zip(spec.shape, spec.strides))
        if real is not None:
            real = fitted(real.float() if real.is_floating_point() else real, shape)
        keep_real = draw not in (Draw.SYNTHETIC, *FALLBACKS)
        if draw in _DISCRETE and role.kind is Kind.INTEGER:
            return self._discrete(draw, shape, role, _within(range(-_WIDE_KEYS, _WIDE_KEYS), spec.dtype))
        if draw is Draw.SIGNED and _is_float_mask(spec, role):
            return self._normal(shape)
        if draw is Draw.FEW and _is_float_mask(spec, role) and role.compared:
            return self._among([x + by * max(abs(x), 1) / 64 for x in role.compared for by in (-1, 0, 1)], shape)
        if role.kind in MASKS:
            if real is not None and keep_real and draw is not Draw.MASKS:
                return real
            if role.multiplied:
                return self._integers(torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max + 1, shape)
            return self._mask(draw, shape, role, real)
        if role.kind is Kind.INDEX:
            limit = min(role.limit, torch.iinfo(spec.dtype).max + 1)
            return self._index(draw, shape, replace(role, limit=limit), real, safe)
        if draw in HARD and is_unbounded(role):
            values = self._hard(draw, shape, real, sum(map(is_unbounded, self.roles[:number])))
            masks = draw is Draw.MASKED_OUT and role.logit
            return values.masked_fill(self._uniform(shape) < _MASKED_SHARE, -torch.inf) if masks else values
        if role.kind in GATES and draw in _LOGITS:
            return self._gate(draw, shape, role)
        if real is not None and keep_real and is_varied(real):
            return self._resample(real)
        if role.kind in GATES:
            return self._gate(draw, shape, role)
        if draw is Draw.POSITIVE or torch.Size(shape).numel() == 1:
            return 0.1 + 0.9 * self._uniform(shape)
        values = self._normal(shape)
        return values / values.norm(dim=-1, keepdim=True) if draw is Draw.UNIT else values

    def _index(
        self, draw: Draw, shape: tuple[int, ...], role: Role, real: torch.Tensor | None, safe: range | None
    ) -> torch.Tensor:
        if role.changed and (safe is None or (real is not None and draw is Draw.FRESH)):
            return real if real is not None else self._integers(0, 1, shape)
        safe = safe or range(-role.limit if role.wraps else 0, role.limit)
        usual = range(max(safe.start, 0), safe.stop) or safe
        if role.distinct is not None:
            values = self._distinct(usual, shape, role.distinct)
            if values is not None and draw is Draw.FROM_THE_END and role.wraps and not role.changed:
                return values - role.limit * self._integers(0, 2, shape)
            if values is not None:
                return values
            if real is not None:
                return real
        if draw is Draw.FEW or (draw is Draw.SIGNED and role.changed):
            return self._discrete(draw, shape, role, safe)
        chosen = safe if draw is Draw.FROM_THE_END and role.limit > 1 and not role.changed else usual
        return self._integers(chosen.start, chosen.stop, shape)

    def _distinct(self, values: range, shape: tuple[int, ...], axis: int) -> torch.Tensor | None:
        """None if there are too few values."""
        size = torch.Size(shape).numel()
        axis = WHOLE if -axis > len(shape) else axis
        count = size if axis == WHOLE else shape[axis]
        if count > len(values):
            return None
        # Ascending values that a running count sets apart, and then shuffled: no row of all values is ever stored.
        rows = self._integers(values.start, values.stop - count + 1, (size // count, count)).sort().values
        rows = (rows + torch.arange(count, device=self.device)).gather(1, self._uniform(rows.shape).argsort())
        if axis == WHOLE:
            return rows.reshape(shape)
        return rows.reshape(*shape[:axis], *shape[axis:][1:], count).movedim(-1, axis)

    def _discrete(self, draw: Draw, shape: tuple[int, ...], role: Role, safe: range) -> torch.Tensor:
        if draw is Draw.FEW:
            near = [int(x) + by for x in role.compared for by in (-1, 0, 1)]
            choices = [x for x in (*range(_FEW), *near, -1) if x in safe]
            if role.kind is Kind.INDEX:
                # A number such as ignore_index lies outside the range. If eager does not take it, the draw is dropped.
                choices += [safe[-1], *(int(x) for x in role.compared if not role.changed and x < 0)]
            return self._among(choices, shape)
        reach = (_WIDE_KEYS if role.ranked else _WIDE) if draw is Draw.WIDE else self._longest + 1
        low = -reach if draw is Draw.SIGNED or (draw is Draw.WIDE and role.ranked) else 0
        chosen = range(max(low, safe.start), min(reach, safe.stop)) or safe
        return self._integers(chosen.start, chosen.stop, shape)

    def _among(self, choices: Sequence[float], shape: tuple[int, ...]) -> torch.Tensor:
        return torch.tensor(choices, device=self.device)[self._integers(0, len(choices), shape)]

    def _hard(self, draw: Draw, shape: tuple[int, ...], real: torch.Tensor | None, place: int) -> torch.Tensor:
        values, sign = self._normal(shape), 0
        if real is not None and is_varied(real):
            # Real inputs can be far milder now than later, so only their sign and a size above 1 are kept.
            sign = 1 if real.min() >= 0 else -1 if real.max() <= 0 else 0
            values = values * real.double().square().mean().sqrt().clamp(min=1).float()
        if draw is Draw.REPEATED:
            values = values.round().clamp(-1, 1)
        values = values * _SCALES.get(draw, 1.0) + _SHIFTS.get(draw, 0.0)
        if draw in _SIGN_RUNS:
            values += (-1) ** (place // _SIGN_RUNS[draw])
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


def _is_float_mask(spec: TensorSpec, role: Role) -> bool:
    return role.kind is Kind.MASK and spec.dtype.is_floating_point


def _within(values: range, dtype: torch.dtype) -> range:
    return range(max(values.start, torch.iinfo(dtype).min), min(values.stop, torch.iinfo(dtype).max + 1))


def _power_below(size: int) -> int:
    return 1 << max(size.bit_length() - 1, 0)


def is_varied(values: torch.Tensor) -> bool:
    return bool(values.isfinite().all() and values.min() < values.max())


def fitted(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Cut each axis to its new size, or repeat it up to that."""
    for axis, size in enumerate(shape):
        if size <= values.shape[axis]:
            values = values.narrow(axis, 0, size)
        else:
            values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
    return values
