"""Each file in a process of its own, so that neither its crash nor its changes to torch's state reach the others."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_kband import files
from torch_kband.measure.channel import Broken, Channel
from torch_kband.measure.environment import host_bytes
from torch_kband.offline.bench.rows import Row
from torch_kband.offline.sizes import BadInput

_WORKER = "torch_kband.offline.bench.worker"
_MOST_HOST_SHARE = 0.9  # of the memory: past all of it, the system might end this process instead


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    mode: str | None = None
    dtype: str | None = None
    draws: int = 3
    seconds: float = 3600.0  # for one file


def files_in(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its .py files. Raises `BadInput`."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _python_files(path) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _python_files(folder: Path) -> list[Path]:
    try:
        named = sorted(x for x in folder.iterdir() if x.suffix.lower() == ".py" and not os.path.isdir(x))
    except OSError as error:
        raise BadInput(f"{folder} {files.cause(error)}") from None
    if not (models := [x for x in named if not x.name.startswith((".", "__"))]):
        raise BadInput(f"{folder} holds no .py file")
    return models


def bench_file(path: Path, options: Options) -> Row:
    """Whatever the file does, the result is a row."""
    row, stage, deadline = Row(str(path)), "starting", time.monotonic() + options.seconds
    try:
        channel = Channel(_WORKER)
    except Broken as error:
        return Row(str(path), note=str(error))
    try:
        channel.host_limit = int(_MOST_HOST_SHARE * host_bytes())
        # Unlike the gate's workers it needs the settings and the way to the LLM.
        channel.send(dict(os.environ), path, options)
        while (message := channel.receive(deadline - time.monotonic())) is not None:
            if "reply" in message:
                return Row(**message["reply"])
            row, stage = Row(**message["row"]), message["stage"]
        row.note = f"{stage}: the file passed its limit of {options.seconds:g} s"
    except Broken as error:
        row.note = f"{stage}: {error}"
    finally:
        channel.kill()
    row.correct = False
    return row
