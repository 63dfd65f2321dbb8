"""The settings: from `options=`, else `KBAND_*` variables, else defaults."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

BUDGET_SECONDS = 10.0
THOROUGH_BUDGET_SECONDS = 120.0
LLM_BUDGET_SECONDS = 300.0
THOROUGH_LLM_BUDGET_SECONDS = 900.0
MAX_CONCURRENCY = 64

_SECRET = ("llm_api_key", "llm_base_url", "bundles")  # a URL can hold credentials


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
    llm_model: str | None = None
    llm_base_url: str | None = field(default=None, repr=False)
    llm_api_key: str | None = field(default=None, repr=False)
    llm_prices: tuple[float, float] | None = None  # dollars per million prompt and reply tokens
    llm_concurrency: int = 4
    llm_exchanges: Path | None = None
    budget_tokens: int = 400_000
    budget_dollars: float | None = None
    skills_dir: Path | None = None  # as given; `skills_folder` is the one in use
    skills: bool = True
    techniques: bool = True
    packs: tuple[Path, ...] = ()
    profiler: bool = True
    policy: Literal["default", "published"] = "default"
    bundles: tuple[str, ...] = field(default=(), repr=False)  # absolute paths, and URLs
    bundle_keys: tuple[Path, ...] = ()
    capture_dir: Path | None = None
    save_memory: bool = False

    def __post_init__(self) -> None:
        if self.budget_dollars is not None and self.llm_prices is None:
            raise ValueError(
                "budget_dollars (KBAND_BUDGET_DOLLARS) needs llm_prices (KBAND_LLM_PRICES): "
                "dollars per million prompt and reply tokens, such as 3,15"
            )

    @property
    def uses_llm(self) -> bool:
        return self.llm_model is not None or self.llm_exchanges is not None

    @property
    def takes_cpu_tensors(self) -> bool:
        return self.interpret or self.capture_dir is not None

    @property
    def skills_folder(self) -> Path:
        return self.skills_dir or self.cache_dir / "skills"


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
        elif name != spelling or name.startswith("llm_"):  # a misspelt key must not reach Inductor
            raise ValueError(f"kband has no option {key!r}; its options are {', '.join(_PARSERS)}")
        else:
            remaining[key] = value

    thorough = _word(mode).startswith("max-autotune")
    values: dict[str, Any] = {}
    for name, (source, value) in given.items():
        try:
            values[name] = _PARSERS[name](value)
        except ValueError as allowed:
            shown = "" if name in _SECRET else f", not {value!r}"
            raise ValueError(f"{source} must be {allowed}{shown}") from None
    if "llm_model" in values or "llm_exchanges" in values:
        values.setdefault("budget_seconds", THOROUGH_LLM_BUDGET_SECONDS if thorough else LLM_BUDGET_SECONDS)
    values.setdefault("budget_seconds", THOROUGH_BUDGET_SECONDS if thorough else BUDGET_SECONDS)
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


def _one_of(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if _word(value) not in words:
            raise ValueError(" or ".join(words))
        return _word(value)

    return parse


def _amount(text: str, allowed: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(allowed)
    return amount


def _seconds(value: Any) -> float:
    return _amount(_word(value), "a finite number of seconds, 0 or more")


def _dollars(value: Any) -> float:
    return _amount(_word(value).removeprefix("$"), "a finite number of dollars, 0 or more")


def _count(allowed: str, least: int, most: float) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        text = _word(value)
        count = _amount(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text, allowed)
        if not (count.is_integer() and least <= count <= most):
            raise ValueError(allowed)
        return int(count)

    return parse


def _prices(value: Any) -> tuple[float, float]:
    allowed = "two numbers, the dollars per million prompt and reply tokens, such as 3,15"
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    if len(parts) != 2:
        raise ValueError(allowed)
    prompt, reply = (_amount(_word(part).removeprefix("$"), allowed) for part in parts)
    return prompt, reply


def _model(value: Any) -> str:
    if not isinstance(value, str) or not value.strip().isprintable():
        raise ValueError("the name of a model")
    return value.strip()


def _key(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value.strip()):
        raise ValueError("one word of ASCII characters")
    return value.strip()


def _url(value: Any) -> str:
    text = value.strip() if isinstance(value, str) else ""
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:  # its message quotes the URL
        valid = False
    if not valid or " " in text or not text.isprintable():
        raise ValueError("an http:// or https:// address, such as http://localhost:8000/v1")
    return text


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("the path of a folder")
    # Absolute, so that it stays put when the program changes directory.
    return Path(os.path.expanduser(os.fsdecode(value).strip())).absolute()


def _paths(kind: str) -> Callable[[Any], tuple[Path, ...]]:
    def parse(value: Any) -> tuple[Path, ...]:
        parts = value.split(os.pathsep) if isinstance(value, str) else value
        try:
            return tuple(map(_folder, _listed(parts)))
        except ValueError:
            raise ValueError(f"a list of {kind}, or their paths with {os.pathsep!r} between them") from None

    return parse


def _locations(value: Any) -> tuple[str, ...]:
    """A URL holds colons, so only a comma or a line break can end one."""
    if isinstance(value, str):
        pieces = re.split("[,\n]", value)
        value = [part for piece in pieces for part in ([piece] if "://" in piece else piece.split(os.pathsep))]
    allowed = "a list of paths and URLs, or one text with commas between them"
    try:
        found = tuple(x.strip() if isinstance(x, str) and "://" in x else str(_folder(x)) for x in _listed(value))
    except ValueError:
        raise ValueError(allowed) from None
    if any("://" in one and not re.match(r"([\w+-]+::)*[\w+-]+://", one) for one in found):
        raise ValueError(allowed)
    return found


def _listed(value: Any) -> list[Any]:
    return [part for part in (value if isinstance(value, list | tuple) else [value]) if not _is_unset(part)]


# A parser raises ValueError with what is allowed.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "cache_dir": _folder,
    "interpret": _switch,
    "fallback": _one_of("inductor", "eager"),
    "search": _switch,
    "strict": _switch,
    "budget_seconds": _seconds,
    "dump_dir": _folder,
    "llm_model": _model,
    "llm_base_url": _url,
    "llm_api_key": _key,
    "llm_prices": _prices,
    "llm_concurrency": _count(f"a whole number from 1 to {MAX_CONCURRENCY}", 1, MAX_CONCURRENCY),
    "llm_exchanges": _folder,
    "budget_tokens": _count("a whole number of tokens, 0 or more", 0, math.inf),
    "budget_dollars": _dollars,
    "skills_dir": _folder,
    "skills": _switch,
    "techniques": _switch,
    "packs": _paths("folders"),
    "profiler": _switch,
    "policy": _one_of("default", "published"),
    "bundles": _locations,
    "bundle_keys": _paths("key files"),
    "capture_dir": _folder,
    "save_memory": _switch,
}
