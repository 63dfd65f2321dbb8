"""One ptxas for every process, so that the binary that runs is the binary that was verified.

Inductor points Triton at torch's own ptxas once it has compiled something, so the default depends on a process's past.
And ptxas 12.8, Triton 3.6's default, miscompiles Hopper kernels with several products: it reads a shared-memory
descriptor from a register that it never wrote.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia import compiler


@cache
def _assembler() -> Any:
    """torch's, else the newest of Triton's that a CUDA 12 driver can load."""
    torch_spec, bundled = find_spec("torch"), Path(compiler.__file__).with_name("bin")
    of_torch = [Path(torch_spec.origin).with_name("bin") / "ptxas"] if torch_spec and torch_spec.origin else []
    for path in (*of_torch, bundled / "ptxas-blackwell", bundled / "ptxas"):
        tool = triton.knobs.NvidiaTool.from_path(str(path)) if path.exists() else None
        if tool and (path.name == "ptxas" or tool.version.startswith("12.")):
            return tool
    return triton.knobs.nvidia.ptxas


@contextmanager
def pinned_assembler() -> Iterator[None]:
    knobs, tool = triton.knobs.nvidia, _assembler()
    with knobs.scope():
        # The version goes into Triton's cache key, and Triton remembers the first one that it saw.
        knobs.ptxas, knobs.mock_ptx_version = tool.path, tool.version
        compiler.get_ptxas_version.cache_clear()
        try:
            yield
        finally:
            compiler.get_ptxas_version.cache_clear()
