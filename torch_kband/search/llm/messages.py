"""What is asked of an LLM, what comes back, and what it costs."""

import hashlib
import math
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    role: str  # first, rewrite, repair, restate, select, summarise or trial
    parent: str | None
    strategy: str | None
    attempt: int
    prompt: str

    @property
    def name(self) -> str:
        """Names the exchange's files. The prompt is left out, since it holds timings that vary between runs."""
        parts = [_slug(self.role)]
        if self.strategy is not None:
            parts.append(_slug(self.strategy))
        if self.parent is not None:
            parts += ["of", _slug(self.parent)]
        return "-".join([*parts, _slug(str(self.attempt))])


@dataclass(frozen=True)
class Answer:
    text: str
    truncated: bool = False
    replayed: bool = False


@dataclass(frozen=True)
class Usage:
    requests: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    dollars: float | None = None  # None without prices
    estimated: bool = False

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    def __add__(self, other: "Usage") -> "Usage":
        priced = [dollars for dollars in (self.dollars, other.dollars) if dollars is not None]
        return Usage(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.reply_tokens + other.reply_tokens,
            sum(priced) if priced else None,
            self.estimated or other.estimated,
        )


def estimate_tokens(text: str) -> int:
    """Three bytes a token: code splits more finely than prose."""
    return math.ceil(len(text.encode(errors="replace")) / 3)


def _slug(text: str) -> str:
    """Safe in a file name, and different for different texts even where file names ignore case."""
    slug = re.sub(r"[^a-z0-9_]", "_", text.lower())[:40]
    return slug if slug == text else f"{slug}_{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"
