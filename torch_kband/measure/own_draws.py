"""Inputs for the user's own kernel, whose graph tells nothing of what they mean."""

from dataclasses import replace

import torch

from torch_kband.measure.catalogue import Draw
from torch_kband.measure.draws import Drawer, is_unbounded
from torch_kband.measure.protocol import GateError
from torch_kband.measure.roles import Kind, Role

_STRETCHES = (16, 256, 1024, 4096, 16384)


class OwnDrawer(Drawer):
    def _find_roles(self) -> list[Role]:
        pairs = zip(self.region.inputs, super()._find_roles())
        return [Role(Kind.INDEX) if spec.is_integer else replace(role, logit=True) for spec, role in pairs]

    def _values(self, draw: Draw, number: int, real: torch.Tensor | None, safe: range | None) -> torch.Tensor:
        if self.region.inputs[number].is_integer:
            # They may be offsets or lengths, and any others could send the kernel out of bounds.
            if real is None:
                raise GateError("the kernel takes integers, and there are no real ones")
            return real
        values = super()._values(draw, number, real, safe)
        if draw is Draw.UNEVEN and is_unbounded(self.roles[number]):
            return self._uneven(values)
        if draw is not Draw.MASKED_OUT or not is_unbounded(self.roles[number]) or values.dim() < 2:
            return values
        # Padding at the start of some rows: a running maximum may survive it with one block size and not with another.
        rows, width = (*values.shape[:-1], 1), values.shape[-1]
        padding = self._integers(0, width, rows) * (self._uniform(rows) < 0.5)
        return values.masked_fill(torch.arange(width, device=self.device) < padding, -torch.inf)

    def _uneven(self, values: torch.Tensor) -> torch.Tensor:
        """On even noise, a mean or a norm over the wrong block is within a rounding of the right one."""
        flat, has_both_signs = values.flatten(), bool(values.min() < 0 < values.max())
        for length in _STRETCHES:
            count = -(-len(flat) // length)
            scales, shifts = (
                x.repeat_interleave(length)[: len(flat)] for x in (self._uniform((count,)), self._normal((count,)))
            )
            flat = flat * (2 * scales - 1).exp2() + (shifts / 2 if has_both_signs else 0)
        return flat.view(values.shape)
