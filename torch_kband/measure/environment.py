"""What a child process gets from the host: a few variables, and a share of its memory."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_NEEDED = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|TMP|TEMP|TZ|LANG|LANGUAGE|XDG_CACHE_HOME|VIRTUAL_ENV|CONDA_PREFIX"
    r"|CC|CXX|CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH|LIBRARY_PATH|GPU_DEVICE_ORDINAL"
    r"|(PYTHON|TORCH|PYTORCH)\w*"
    r"|(LC|LD|CUDA|CUBLAS|CUDNN|NVIDIA|TRITON|OMP|MKL|OPENBLAS|ROCM|ROCR|HIP|HSA|AMD)_\w+"
)
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|PROXY", re.IGNORECASE)
_ADDRESS_WITH_LOGIN = re.compile(r"://[^/]*@")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def child_environment() -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if _NEEDED.fullmatch(name) and not _SECRET_NAME.search(name) and not _ADDRESS_WITH_LOGIN.search(value)
    }
    environment.pop("TRITON_INTERPRET", None)
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return environment | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def resident_bytes(pid: int) -> int:
    """The private memory that a process and its descendants have touched. CUDA's reservations do not count."""
    total = 0
    with suppress(OSError, ValueError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        total = (resident - shared) * _PAGE_BYTES
        total += sum(
            resident_bytes(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        )
    return total
