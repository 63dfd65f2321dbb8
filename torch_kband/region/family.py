"""One function at many sizes: the regions of a graph whose batch or length changes from call to call."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from torch_kband.region.graph import Region

Sizes = tuple[int, ...]  # a value for each free size

MOST_FREE = 6
_KEPT_REGIONS = 128
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 3, 6, 12)  # that a reshape may ask a size to be
_NAMING_SIZES = (1091, 1153, 1217, 1283, 1361, 1423)  # primes, so that none is taken for another or for a tile


class Unrecorded(Exception):
    """A family that was read from a file does not know its region at these sizes. That is not to say it has none."""


@dataclass(frozen=True)
class FreeSize:
    """The size `inputs[input].shape[dim]`. Other sizes and strides may follow from it."""

    input: int
    dim: int
    traced: int  # in the call that was compiled
    least: int = 1
    most: int | None = None

    def clamped(self, value: int, multiple: int = 1) -> int:
        """The nearest multiple in its range."""
        count = max(-(-value // multiple), -(-self.least // multiple))
        return multiple * (count if self.most is None else min(count, self.most // multiple))


class Family:
    """`region_at` gives None where the function is another one, or cannot be traced.

    It is asked for a few dozen sizes while compiling, huge ones too, and hardly ever later. `rules` spells out the
    function's numbers that are no polynomials in the sizes: a few regions cannot tell `T // 2` from `(T - 1) // 2`.
    """

    def __init__(
        self, free: Sequence[FreeSize], region_at: Callable[[Sizes], Region | None], rules: Sequence[str] = ()
    ) -> None:
        self.free, self.rules = tuple(free), tuple(rules)
        self._region_at = lru_cache(_KEPT_REGIONS)(region_at)

    @property
    def traced(self) -> Sizes:
        return tuple(size.traced for size in self.free)

    def admits(self, sizes: Sizes) -> bool:
        return all(size.clamped(value) == value for size, value in zip(self.free, sizes))

    def at(self, sizes: Sizes) -> Region | None:
        return self._region_at(tuple(sizes)) if self.admits(sizes) else None

    def near(self, sizes: Sequence[int]) -> Sizes:
        """The nearest sizes that are in range and are multiples of what they have to be."""
        return tuple(size.clamped(value, by) for size, value, by in zip(self.free, sizes, self.multiples))

    @cached_property
    def multiples(self) -> Sizes:
        """For each size, the least step at which there are regions."""

        def least_step(number: int, size: FreeSize) -> int:
            for by in (by for by in _MULTIPLES if size.traced % by == 0):
                first = size.clamped(_NAMING_SIZES[number % MOST_FREE], by)
                pair = (first, first + by if size.clamped(first + by) == first + by else size.clamped(first - by, by))
                if all(self.at((*self.traced[:number], value, *self.traced[number + 1 :])) for value in pair):
                    return by
            return 1

        return tuple(least_step(number, size) for number, size in enumerate(self.free))

    @cached_property
    def key(self) -> str:
        """Equal for equal functions and ranges, whatever the sizes of the traced call."""
        count = len(self.free)
        rising = [_NAMING_SIZES[number % MOST_FREE] for number in range(count)]
        falling = [3 * value + 2 for value in reversed(rising)]
        huge = [[*rising[:n], 1000 * rising[n] + 1, *rising[n + 1 :]] for n in range(count)]  # past any `min(size, c)`
        regions = [self.at(self.near(sizes)) for sizes in (rising, falling, *huge)]
        regions = regions if any(regions) else [self.at(self.traced)]
        places = [(size.input, size.dim, size.least, size.most) for size in self.free]
        content = ("family", places, [x and x.key for x in regions], *self.rules)
        return hashlib.sha256(repr(content).encode()).hexdigest()
