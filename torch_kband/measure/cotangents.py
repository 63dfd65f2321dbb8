"""The cotangents that go with each draw of a forward region's inputs."""

import zlib

import torch

from torch_kband.kernel.runner import copy_into
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.draws import compact
from torch_kband.region.graph import Region


def cotangent_draws(region: Region) -> list[Draw]:
    """The draws that differ from others in their cotangents alone."""
    return [Draw.ONES, Draw.LAST, *[Draw.ALONE] * (len(region.inputs) - len(region.forward.inputs) > 1)]


def cotangents(region: Region, draw: Draw, device: torch.device) -> list[torch.Tensor]:
    """The same values in every process. None for a region that is no gradient."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"cotangents of {draw.value}".encode()))
    tensors = [spec.empty(device) for spec in region.inputs[len(region.forward.inputs) :]]
    # A final state may be the larger at a short length, so the rank comes first.
    smallest = min(tensors, key=lambda x: (x.numel() == 0, x.dim(), x.numel()), default=None)
    for tensor in tensors:
        values = torch.randn(compact(tensor).shape, generator=generator, device=device)
        if draw is Draw.ONES:
            values.fill_(1)
        elif draw is Draw.ALONE and tensor is not smallest:
            values.zero_()
        elif draw is Draw.LAST and values.dim() and values.numel():
            longest = max(range(values.dim()), key=lambda dim: values.shape[dim])
            values.narrow(longest, 0, values.shape[longest] - 1).zero_()
        if tensor.numel():
            copy_into(tensor, values)
    return tensors
