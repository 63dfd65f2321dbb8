"""A skill: a short note on an optimisation that was verified to pay."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any

MAX_NAME = 64
MAX_DESCRIPTION = 120
MAX_LINE = 200
MAX_TAGS, MAX_TAG = 16, 64
MAX_BODY_TOKENS = 512
CHARACTERS_PER_TOKEN = 4


class SkillError(ValueError):
    """A skill, or a file or folder of skills, cannot be used. The message says why."""


@dataclass(frozen=True)
class Skill:
    """Valid once made. Its text comes from an LLM or a stranger's file, so it is data and is never run."""

    name: str
    description: str
    scope: str
    tags: tuple[str, ...]
    body: str
    speedup: float
    card: str = ""  # the GPU and the region on which the speed-up was verified
    region_key: str = ""

    def __post_init__(self) -> None:
        _check_text("name", self.name, MAX_NAME)
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", self.name):
            raise SkillError(f"a skill's name must be lower-case letters, digits, - and _, not {self.name!r}")
        _check_text("description", self.description, MAX_DESCRIPTION)
        for label in ("scope", "card", "region_key"):
            _check_text(label, getattr(self, label), MAX_LINE, may_be_empty=True)
        if not isinstance(self.tags, tuple | list) or len(self.tags) > MAX_TAGS:
            raise SkillError(f"a skill's tags must be a list of at most {MAX_TAGS} words")
        for tag in self.tags:
            _check_text("tag", tag, MAX_TAG)
        if isinstance(self.body, str):
            object.__setattr__(self, "body", self.body.replace("\r\n", "\n"))
        _check_text("body", self.body, MAX_BODY_TOKENS * CHARACTERS_PER_TOKEN, also="\n\t")
        if isinstance(self.speedup, bool) or not isinstance(self.speedup, int | float) or not 0 < self.speedup < 1e9:
            raise SkillError("a skill's speedup must be a positive, finite number")
        object.__setattr__(self, "tags", tuple(self.tags))
        object.__setattr__(self, "speedup", float(self.speedup))

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "tags": list(self.tags)}

    @staticmethod
    def from_dict(data: Any) -> "Skill":
        if not isinstance(data, Mapping):
            raise SkillError("a skill must be a JSON object")
        if missing := [known.name for known in fields(Skill) if known.default is MISSING and known.name not in data]:
            raise SkillError(f"a skill lacks its {', '.join(missing)}")
        values = {known.name: data[known.name] for known in fields(Skill) if known.name in data}
        if isinstance(values["body"], list) and all(isinstance(line, str) for line in values["body"]):
            values["body"] = "\n".join(values["body"])
        return Skill(**values)


def _check_text(label: str, text: Any, most: int, may_be_empty: bool = False, also: str = "") -> None:
    if not isinstance(text, str) or not (may_be_empty or text.strip()):
        raise SkillError(f"a skill's {label} must be text{'' if may_be_empty else ' that is not empty'}")
    if len(text) > most:
        raise SkillError(f"a skill's {label} must have at most {most:,} characters, not {len(text):,}")
    for character in text:
        # Control characters could drive a terminal, or hide words from the person who reads a skill.
        if not (character.isprintable() or character in also or unicodedata.category(character) == "Zs"):
            raise SkillError(f"a skill's {label} must not hold the character {character!r}")
