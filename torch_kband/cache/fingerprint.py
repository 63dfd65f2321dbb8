"""Everything outside a region that decides whether a verdict on a kernel still holds."""

import ctypes
import hashlib
import importlib.metadata
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `kband cache` does not wait for torch
    import torch

NVIDIA_VERSION_FILE = Path("/proc/driver/nvidia/version")
# Nightly, ROCm and Windows builds of torch bring Triton under other names.
TRITON_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows")
# Each with its attribute of torch.backends.cuda.matmul, and that one's values for off and on.
PRECISION_FLAGS = {
    # torch.get_float32_matmul_precision() raises once `fp32_precision` has been set; this reflects both ways.
    "tf32": ("fp32_precision", "ieee", "tf32"),
    "bf16_reduction": ("allow_bf16_reduced_precision_reduction", False, True),
    "fp16_reduction": ("allow_fp16_reduced_precision_reduction", False, True),
    "fp16_accumulation": ("allow_fp16_accumulation", False, True),
}
UNMEASURED = "unmeasured"  # in the place of a card


@dataclass(frozen=True)
class Fingerprint:
    card: str
    capability: str
    driver: str
    torch: str
    triton: str
    precision: str
    gate: int

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    @property
    def is_unmeasured(self) -> bool:
        """Whether its kernels were only compiled, for any card of its capability. No machine has such a fingerprint."""
        return self.card == UNMEASURED

    def is_like(self, other: "Fingerprint") -> bool:
        """Whether they differ in versions at most, so that a kernel that was made for this one suits the other."""
        same_card = self.card == other.card or self.is_unmeasured
        return same_card and (self.capability, self.precision) == (other.capability, other.precision)


def fingerprint(device: "torch.device") -> Fingerprint:
    import torch

    from torch_kband.measure.protocol import GATE_VERSION

    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        # The count tells apart partitions of one card that share its name.
        card = f"{properties.name} ({properties.multi_processor_count} SMs)"
        capability, driver = f"{properties.major}.{properties.minor}", driver_version()
    else:
        card, capability, driver = "interpreter", "none", "none"
    triton = installed_version(*TRITON_DISTRIBUTIONS)
    return Fingerprint(card, capability, driver, str(torch.__version__), triton, _precision_flags(), GATE_VERSION)


@cache
def installed_version(*distributions: str) -> str:
    """The version of the first of these that is installed, without importing it."""
    for name in distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return "unknown"


def driver_version() -> str:
    import torch

    if torch.version.hip:
        return f"hip {torch.version.hip}"
    with suppress(OSError):
        first_line = NVIDIA_VERSION_FILE.read_text(errors="replace").partition("\n")[0]
        if found := re.search(r"\s(\d+(?:\.\d+)+)\b", first_line):
            return found[1]
    # WSL and some containers lack the file; the driver's library still tells its CUDA level.
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError, AttributeError):
            level = ctypes.c_int()
            if ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(level)) == 0:
                return f"cuda {level.value}"
    return "unknown"


@contextmanager
def under_precision(flags: str) -> Iterator[None]:
    """With torch's flags as a fingerprint's `precision` has them."""
    import torch

    matmul, before = torch.backends.cuda.matmul, {}
    try:
        for name in set(flags.split()) ^ set(_precision_flags().split()):
            attribute, off, on = PRECISION_FLAGS[name]
            before[attribute] = getattr(matmul, attribute)
            setattr(matmul, attribute, on if name in flags.split() else off)
        yield
    finally:
        for attribute, value in before.items():
            setattr(matmul, attribute, value)


def _precision_flags() -> str:
    import torch

    matmul = torch.backends.cuda.matmul
    return " ".join(name for name, (attribute, _, on) in PRECISION_FLAGS.items() if getattr(matmul, attribute) == on)
