"""The values that an index may take when it is clamped, shifted or otherwise changed before its use, found by trial."""

from collections.abc import Callable, Mapping

import torch

from torch_kband.measure.defined import check_indices
from torch_kband.measure.footprint import available_bytes, peak_bytes
from torch_kband.measure.tolerance import Unusable
from torch_kband.region.graph import Region

Ranges = Mapping[int, range]  # by input number
_LONGEST_LOOP = 256  # each trial runs it


def can_try(region: Region, device: torch.device) -> bool:
    is_short = all(loop.length <= _LONGEST_LOOP for loop in region.loops)
    return is_short and 2 * peak_bytes(region) <= available_bytes(device)


def indices_fit(region: Region, inputs: list[torch.Tensor]) -> bool:
    try:
        check_indices(region, inputs)
    except Unusable:
        return False
    except RuntimeError as error:
        if "CUDA" in str(error) and not isinstance(error, torch.OutOfMemoryError):
            raise
        return False
    return True


def widest(start: Ranges, most: Ranges, is_safe: Callable[[Ranges], bool]) -> dict[int, range]:
    """Grows safe ranges up, and then down. They take turns, so that an index leaves room for its offset."""
    found = dict(start)
    for upward in (True, False):
        strides, growing = dict.fromkeys(found, 1), set(found)
        while strides:
            for number, stride in list(strides.items()):
                now, bound = found[number], most[number]
                if upward:
                    wider = range(now.start, max(min(now.stop + stride, bound.stop), now.stop))
                else:
                    wider = range(min(max(now.start - stride, bound.start), now.start), now.stop)
                if wider != now and is_safe(found | {number: wider}):
                    found[number] = wider
                else:
                    growing.discard(number)
                strides[number] = 2 * stride if number in growing else stride // 2
                if not strides[number]:
                    del strides[number]
    return found
