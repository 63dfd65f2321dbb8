"""Kernels whose batch and length are run-time arguments, with the sizes and layouts that they serve."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sizes import Layout

FORMAT = 1

Place = tuple[int, int]  # an input and one of its dimensions


@dataclass(frozen=True)
class SizedLayout:
    """Of one tensor, as size expressions of the free sizes."""

    shape: tuple[str, ...]
    strides: tuple[str, ...]
    stride_limits: tuple[int, ...]  # any stride up to this will do as well; -1 where the kernel counts on its own


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    condition: str  # a size expression that holds where it is to be used
    examples: tuple[tuple[int, ...], ...]  # sizes at which the gate ran it, enough of them to name all its binaries


@dataclass(frozen=True)
class SizedKernel:
    layouts: tuple[SizedLayout, ...]  # of the inputs, then the outputs
    variants: tuple[Variant, ...]  # the last one whose condition holds is used

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **json.loads(json.dumps(asdict(self)))}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "SizedKernel":
        if data["format"] != FORMAT:
            raise KernelError("another release of torch_kband stored this kernel")
        layouts = (SizedLayout(**{name: tuple(value) for name, value in x.items()}) for x in data["layouts"])
        variants = (
            Variant(Kernel.from_dict(x["kernel"]), x["condition"], tuple(map(tuple, x["examples"])))
            for x in data["variants"]
        )
        return SizedKernel(tuple(layouts), tuple(variants))


def size_name(place: Place) -> str:
    return f"in{place[0]}.shape[{place[1]}]"


def holding(places: Sequence[Place], sizes: Sequence[int]) -> dict[str, Layout]:
    """Just enough of the inputs' layouts to work out expressions of the free sizes."""
    values, rank = dict(zip(places, sizes)), 1 + max(dim for _, dim in places)
    return {f"in{n}": Layout(tuple(values.get((n, dim), 0) for dim in range(rank)), ()) for n, _ in places}
