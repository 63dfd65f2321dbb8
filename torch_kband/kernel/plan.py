"""What a kernel is: Triton source and a launch plan, with no host code.

Sizes in a plan are expressions, kept as text: integers, `in0.shape[2]`, `out0.stride(1)`, `+ - * // %`, and `cdiv`,
`min` and `max`. Tensors are named `in0, in1, ...` and `out0, out1, ...` in the region's order, or after a buffer.
"""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Buffer:
    """Contiguous scratch memory that lives for one call."""

    name: str
    shape: tuple[str, ...]
    dtype: str


@dataclass(frozen=True)
class Launch:
    function: str
    grid: tuple[str, ...]
    arguments: tuple[str, ...]  # one for each parameter: a tensor's name, or a size
    warps: int = 4
    stages: int = 3
    max_registers: int | None = None


@dataclass(frozen=True)
class Kernel:
    source: str
    launches: tuple[Launch, ...]
    buffers: tuple[Buffer, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Kernel":
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        launches = tuple(Launch(**frozen(launch)) for launch in data["launches"])
        return Kernel(data["source"], launches, tuple(Buffer(**frozen(buffer)) for buffer in data["buffers"]))
