"""The sizes at which a family's kernels are derived, and the sizes that those kernels then serve."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, takewhile

from torch_kband.region.family import Family, Sizes

# The longest length and the largest other size. Each pair is for when the one before it gives no kernel.
CEILINGS = ((1_400_000, 4_500), (150_000, 4_500), (19_000, 1_200), (2_400, 300), (300, 300))
# Many short sequences, or a few long ones. A trace holds no tensor of more than 2**63 bytes, so none has both.
LOPSIDED = ((9_400, 1_400_000), (1_400_000, 70), (150_000, 19))
_SHARES = (1.0, 0.87, 0.71, 0.58)  # of a ceiling
_EVEN_SHARE = 0.79
_TRIALS = 12


@dataclass(frozen=True)
class Corner:
    """What is proved from the bounds of indices at these sizes holds at smaller ones."""

    sizes: Sizes
    ordered: tuple[tuple[int, int], ...]  # pairs of sizes of which the first must not exceed the second

    def condition(self, names: Sequence[str]) -> str:
        facts = [f"{name} <= {size}" for name, size in zip(names, self.sizes)]
        return " and ".join(facts + [f"{names[a]} <= {names[b]}" for a, b in self.ordered])

    def covers(self, sizes: Sizes) -> bool:
        return all(a <= b for a, b in zip(sizes, self.sizes)) and all(sizes[a] <= sizes[b] for a, b in self.ordered)


def corner(sizes: Sizes, lengths: Sequence[int]) -> Corner:
    """Which of two lengths is the longer decides the sign of their difference, and so what can be proved."""
    return Corner(sizes, tuple((a, b) if sizes[a] <= sizes[b] else (b, a) for a, b in combinations(lengths, 2)))


def samples(family: Family, lengths: Sequence[int], ceiling: tuple[int, int]) -> list[Sizes]:
    """The largest first, and last an even one. The `lengths` rise in the order given, as far as their ranges allow."""
    found, rng = list[Sizes](), random.Random(0)
    for share in (*_SHARES, _EVEN_SHARE):
        sizes: list[int] = []
        for number, (size, by) in enumerate(zip(family.free, family.multiples)):
            most = ceiling[0] * 0.9 ** lengths[::-1].index(number) if number in lengths else ceiling[1]
            most, least = size.clamped(max(int(most), 2 * size.least)), size.least
            target = least + (most - least) * share * (1.0 if share == 1 else rng.uniform(0.96, 1.0))
            # A number such as `size % 2` shows itself only if the samples have no remainder in common.
            earlier = [other[number] // by for other in found]
            counts = _odd_ones(int(target) // by) if share != _EVEN_SHARE else _even_ones(int(target) // by, earlier)
            sizes.append(size.clamped(next(x * by for x in counts if x * by not in sizes), by))
        found.append(tuple(sizes))
    return list(dict.fromkeys(found))


def spread(family: Family, least: Sizes, lengths: Sequence[int], unit: int = 1) -> list[Sizes]:
    """Small sizes with many remainders, whatever the ranges. The lengths are multiples of `unit`."""
    rng = random.Random(unit)
    steps = [math.lcm(by, unit if number in lengths else 1) for number, by in enumerate(family.multiples)]
    return [
        tuple(step * (-(-low // step) + rng.randrange(1, 256)) for step, low in zip(steps, least))
        for _ in range(_TRIALS)
    ]


def _even_ones(most: int, earlier: Sequence[int]) -> Iterator[int]:
    doubled = (2 * half for half in takewhile(lambda half: 2 * half <= most, _odd_ones(most // 2)))
    yield from (value for value in islice(doubled, 16) if math.gcd(*(value - other for other in earlier)) == 1)
    yield from _odd_ones(most)


def _odd_ones(most: int) -> Iterator[int]:
    """Primes, falling, whose quotient by one tile size is no multiple of another, whichever way it is rounded."""
    for value in range(most, 2, -1):
        if not re.search("0000|1111", f"{value:b}") and all(value % x for x in range(2, math.isqrt(value) + 1)):
            yield value
    yield from range(max(most, 1), 2**31)
