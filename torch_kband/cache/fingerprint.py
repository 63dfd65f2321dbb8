"""Everything outside a region that decides whether a verdict on a kernel still holds."""

import ctypes
import hashlib
import importlib.metadata
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `kband cache` does not wait for torch
    import torch

NVIDIA_VERSION_FILE = Path("/proc/driver/nvidia/version")
# Nightly, ROCm and Windows builds of torch bring Triton under other names.
TRITON_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows")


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

    def is_like(self, other: "Fingerprint") -> bool:
        """Whether they differ in versions at most, so that a kernel that was tuned for one suits the other."""
        return (self.card, self.capability, self.precision) == (other.card, other.capability, other.precision)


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


def _precision_flags() -> str:
    import torch

    matmul = torch.backends.cuda.matmul
    # torch.get_float32_matmul_precision() raises once `fp32_precision` has been set; this reflects both ways.
    flags = {
        "tf32": matmul.fp32_precision == "tf32",
        "bf16_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "fp16_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "fp16_accumulation": matmul.allow_fp16_accumulation,
    }
    return " ".join(name for name, allowed in flags.items() if allowed)
