"""Bytecode for the child processes, where torch is installed without any, as in many container images.

Each child would compile its imports from source, one after another. For Inductor's, that takes longer than a search.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import cache
from multiprocessing.util import Finalize

from torch_kband.measure.environment import child_environment

_MOST_PROCESSES = 16


@cache
def bytecode_variables() -> dict[str, str]:
    """They name a folder that fills with what this process has imported. A child takes what it finds there."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.cached) or os.path.exists(torch.cached):
        return {}
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    sources = [path for path in paths if isinstance(path, str) and os.path.isabs(path) and path.endswith(".py")]
    folder, compilers = tempfile.mkdtemp(prefix="kband-bytecode-"), list[subprocess.Popen[bytes]]()
    # Unlike `atexit`, this also runs in a multiprocessing child, and only in the process that made it.
    Finalize(None, _remove, (folder, compilers), exitpriority=0)
    variables = {"PYTHONPYCACHEPREFIX": folder}
    count, quiet = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(sources)), subprocess.DEVNULL
    environment = child_environment() | variables
    for first in range(count):
        command = [sys.executable, "-m", "compileall", *sources[first::count]]
        compilers.append(subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment))
    threading.Thread(target=lambda: [compiler.wait() for compiler in compilers], daemon=True).start()
    return variables


def _remove(folder: str, compilers: list[subprocess.Popen[bytes]]) -> None:
    for compiler in compilers:
        compiler.kill()
        compiler.wait()
    shutil.rmtree(folder, ignore_errors=True)


os.register_at_fork(after_in_child=bytecode_variables.cache_clear)  # the parent's folder goes when the parent does
