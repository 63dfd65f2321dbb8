"""Turning a kernel's text into jit functions, with no file on disk."""

import hashlib
import linecache
import threading
from functools import lru_cache
from typing import Any

from torch_kband.kernel.allowlist import check_source
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.loop_bounds import check_loop_bounds

# Interpreting swaps the contents of triton.language, so nothing else may interpret or compile meanwhile.
LANGUAGE_LOCK = threading.RLock()


def source_filename(source: str) -> str:
    return f"<kband-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"


def load_function(source: str, name: str) -> Any:
    filename = source_filename(source)
    # Triton reads a function's text through inspect. An entry with no modification time is never taken for stale.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return _execute(source, filename)[name]


@lru_cache(maxsize=128)
def _execute(source: str, filename: str) -> dict[str, Any]:
    # The module's name ends up in Triton's symbols, so it is the same in every process.
    namespace: dict[str, Any] = {"__name__": "kband_kernel"}
    module = check_source(source)
    check_loop_bounds(module)
    try:
        exec(compile(module, filename, "exec", dont_inherit=True), namespace)
    except Exception as error:
        raise KernelError(f"the source does not load: {type(error).__name__}: {error}") from error
    return namespace
