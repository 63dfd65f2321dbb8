"""The settings: from `options=`, else `KBAND_*` variables, else defaults."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

BUDGET_SECONDS = 15.0
THOROUGH_BUDGET_SECONDS = 120.0


def default_cache_dir() -> Path:
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "").strip())
    # The XDG specification says to ignore a relative path.
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache")) / "torch_kband"


@dataclass(frozen=True)
class Settings:
    cache_dir: Path = field(default_factory=default_cache_dir)
    interpret: bool = False
    fallback: Literal["inductor", "eager"] = "inductor"
    search: bool = True
    strict: bool = False
    budget_seconds: float = BUDGET_SECONDS
    dump_dir: Path | None = None
    thorough: bool = False  # set by the max-autotune modes


def read_settings(mode: str | None = None, options: Mapping[str, Any] | None = None) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the options that are left for Inductor."""
    given: dict[str, tuple[str, Any]] = {}
    for name in _PARSERS:
        variable = f"KBAND_{name.upper()}"
        if not _is_unset(os.environ.get(variable)):
            given[name] = (variable, os.environ[variable])

    remaining = {}
    for key, value in (options or {}).items():
        spelling = _word(key).replace("-", "_")
        name = spelling.removeprefix("kband_")
        if name in _PARSERS:
            if not _is_unset(value):
                given[name] = (f"option {key!r}", value)
        elif name != spelling:
            raise ValueError(f"kband has no option {key!r}; its options are {', '.join(_PARSERS)}")
        else:
            remaining[key] = value

    thorough = _word(mode).startswith("max-autotune")
    values: dict[str, Any] = {"budget_seconds": THOROUGH_BUDGET_SECONDS if thorough else BUDGET_SECONDS}
    for name, (source, value) in given.items():
        try:
            values[name] = _PARSERS[name](value)
        except ValueError as allowed:
            raise ValueError(f"{source} must be {allowed}, not {value!r}") from None
    return Settings(thorough=thorough, **values), remaining


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _switch(value: Any) -> bool:
    if _word(value) in ("1", "on", "true", "yes"):
        return True
    if _word(value) in ("0", "off", "false", "no"):
        return False
    raise ValueError("on or off (also 1/0, true/false, yes/no)")


def _fallback(value: Any) -> str:
    if _word(value) not in ("inductor", "eager"):
        raise ValueError("inductor or eager")
    return _word(value)


def _seconds(value: Any) -> float:
    try:
        seconds = float(_word(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError("a finite number of seconds, 0 or more")
    return seconds


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("the path of a folder")
    # Absolute, so that it stays put when the program changes directory.
    return Path(os.path.expanduser(os.fsdecode(value).strip())).absolute()


# A parser raises ValueError with what is allowed.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "cache_dir": _folder,
    "interpret": _switch,
    "fallback": _fallback,
    "search": _switch,
    "strict": _switch,
    "budget_seconds": _seconds,
    "dump_dir": _folder,
}
