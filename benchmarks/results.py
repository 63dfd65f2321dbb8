"""Results as data: cells, the JSON file, and aligned text."""

import json
import math
import os
import platform
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch

# What was measured for one contender on one workload, or under "failure" why nothing more was.
Cell = dict[str, Any]


@contextmanager
def recording_failure(cell: Cell) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error).strip().partition("\n")[0][:200]
        exhausted = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
        cell["failure"] = "out of memory" if exhausted else f"failed: {type(error).__name__}: {message}"
        cell["traceback"] = traceback.format_exc()[-4000:]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps(_finite(content), indent=1, default=str) + "\n")
    draft.replace(path)


class Conditions(Protocol):
    """A dataclass, such as a `Size`, whose text goes into the heading."""

    @property
    def device(self) -> str: ...


class ResultFile:
    """Rewritten whenever a result arrives, so that a run that is cut short leaves what it had."""

    def __init__(self, path: Path, size: Conditions) -> None:
        self.path = path
        card = torch.cuda.get_device_name() if size.device == "cuda" else "CPU"
        versions = {name: _version(name) for name in ("torch", "triton", "fla-core", "liger-kernel", "torch-kband")}
        self.heading = f"{card}, {size}, " + ", ".join(
            f"{name} {number}" for name, number in versions.items() if number
        )
        self.content: dict[str, Any] = {
            "arguments": sys.argv[1:],
            "card": card,
            "cores": os.cpu_count(),
            "versions": versions | {"cuda": torch.version.cuda, "python": platform.python_version()},
            "size": asdict(size),
        }

    def add(self, section: str, name: str, result: Any) -> None:
        self.content.setdefault(section, {})[name] = result
        write_json(self.path, self.content)


def median(cell: Cell, key: str) -> float | None:
    return cell[key]["median"] if key in cell else None


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return "-" if value is None else str(value)

    texts = [[text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)
