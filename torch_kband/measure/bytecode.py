"""Bytecode for the child processes, where torch is installed read-only and has none, as in many container images.

Each child would compile its imports from source, one after another. For Inductor's, that takes longer than a search.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache

from torch_kband.measure.environment import child_environment

_MOST_PROCESSES = 16


def bytecode_variables() -> dict[str, str]:
    folder = _folder()
    return {"PYTHONPYCACHEPREFIX": folder.name} if folder else {}


@cache
def _folder() -> tempfile.TemporaryDirectory[str] | None:
    """It fills in the background with what this process has imported, and a child takes what it finds there."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.cached) or os.path.exists(torch.cached):
        return None
    folder = tempfile.TemporaryDirectory(prefix="kband-bytecode-", ignore_cleanup_errors=True)
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    sources = [path for path in paths if isinstance(path, str) and os.path.isabs(path) and path.endswith(".py")]
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    for first in range(count):
        threading.Thread(target=_compile, args=(sources[first::count], folder.name), daemon=True).start()
    return folder


def _compile(sources: list[str], folder: str) -> None:
    command, names = [sys.executable, "-m", "compileall", "-qq", "-i", "-"], os.fsencode("\n".join(sources))
    environment = child_environment() | {"PYTHONPYCACHEPREFIX": folder}
    with suppress(OSError):  # a child that cannot start says why
        subprocess.run(command, input=names, env=environment, capture_output=True, check=False)
