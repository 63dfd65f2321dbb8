"""All buffers of a call share one allocation, and those that are never live together share memory."""

from collections.abc import Sequence

from torch_kband.kernel.plan import Kernel

_ALIGNMENT = 512


class Workspace:
    """Packed for buffers of the `usual` bytes, and right for any others."""

    def __init__(self, kernel: Kernel, usual: Sequence[int]) -> None:
        uses = [[n for n, x in enumerate(kernel.launches) if buffer.name in x.arguments] for buffer in kernel.buffers]

        def meet(first: int, second: int) -> bool:
            return bool(uses[first] and uses[second]) and max(uses[first][0], uses[second][0]) <= min(
                uses[first][-1], uses[second][-1]
            )

        spans: dict[int, tuple[int, int]] = {}
        for number in sorted(range(len(usual)), key=lambda number: -usual[number]):
            start, size = 0, _padded(usual[number])
            for low, high in sorted(span for other, span in spans.items() if meet(number, other)):
                start = start if start + size <= low else max(start, high)
            spans[number] = (start, start + size)
        order = sorted(spans, key=spans.__getitem__)
        self._beneath = [(x, [other for other in order[:n] if meet(x, other)]) for n, x in enumerate(order)]

    def offsets(self, buffer_bytes: Sequence[int]) -> list[int]:
        """Where each buffer starts, and then the size of the whole."""
        starts, ends = [0] * len(buffer_bytes), [0] * len(buffer_bytes)
        for number, others in self._beneath:
            starts[number] = start = max(map(ends.__getitem__, others), default=0)
            ends[number] = start + _padded(buffer_bytes[number])
        return [*starts, max(ends, default=0)]


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
