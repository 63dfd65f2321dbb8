"""The skill library: a folder with one JSON file for each skill."""

import contextlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from torch_kband import files
from torch_kband.search.skills.recall import ranked
from torch_kband.search.skills.skill import MAX_NAME, Skill, SkillError

FORMAT = 1
MAX_SKILL_BYTES = 64 << 10
MAX_BUNDLE_BYTES = 32 << 20
MAX_BUNDLE_SKILLS = 5000
LOCK_SECONDS = 30


class Library:
    """Holds nothing open. Reading never raises: `skipped` names what the last `all` could not use."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self.skipped: list[str] = []

    def all(self) -> list[Skill]:
        skills, skipped = [], []
        try:
            paths = [path for path in self.folder.iterdir() if path.suffix == ".json" and path.name[0] != "."]
        except OSError as error:
            paths = []
            if not isinstance(error, FileNotFoundError):
                skipped.append(f"{self.folder} {files.cause(error)}")
        for path in sorted(paths, key=lambda path: path.stem):
            try:
                skills.append(_read(path))
            except SkillError as error:
                skipped.append(str(error))
        self.skipped = skipped
        return skills

    def get(self, name: str) -> Skill | None:
        return next((skill for skill in self.all() if skill.name == name.strip().lower()), None)

    def recall(self, query: str, count: int = 20) -> list[Skill]:
        return ranked(self.all(), query)[:count]

    def add(self, skill: Skill) -> Skill:
        """The skill as stored: under a numbered name if another has its own, and only once. Raises SkillError."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock", timeout=LOCK_SECONDS):
                return self._add(skill)
        except Timeout:
            raise SkillError(f"cannot write to {self.folder} (another process holds its lock)") from None
        except (OSError, NotImplementedError) as error:
            raise SkillError(f"cannot write to {self.folder} ({getattr(error, 'strerror', None) or error})") from None

    def _add(self, skill: Skill) -> Skill:
        numbers = itertools.count(2)
        stored = skill
        while os.path.lexists(path := self.folder / f"{stored.name}.json"):
            with contextlib.suppress(SkillError):
                if _read(path) == stored:
                    return stored
            suffix = f"-{next(numbers)}"
            stored = replace(skill, name=skill.name[: MAX_NAME - len(suffix)] + suffix)
        files.write_text(path, _json({"format": FORMAT, **_readable(stored)}))
        return stored


def write_bundle(path: Path, skills: Sequence[Skill]) -> None:
    data = _json({"format": FORMAT, "skills": [_readable(skill) for skill in skills]})
    if len(skills) > MAX_BUNDLE_SKILLS or len(data.encode()) > MAX_BUNDLE_BYTES:
        raise SkillError(f"one file holds at most {MAX_BUNDLE_SKILLS:,} skills and {MAX_BUNDLE_BYTES >> 20} MiB")
    try:
        files.write_output(path, data)
    except OSError as error:
        raise SkillError(f"cannot write {path} ({error.strerror})") from None


def read_bundle(path: Path) -> list[Skill]:
    """Every skill in an exported file, or in one skill's own file. Raises SkillError unless all are valid."""
    try:
        data = files.read_versioned(path, FORMAT, MAX_BUNDLE_BYTES)
    except (OSError, ValueError) as error:
        raise SkillError(f"{path} {files.cause(error)}") from None
    entries = data.get("skills", [data] if "name" in data else None)
    if not isinstance(entries, list) or len(entries) > MAX_BUNDLE_SKILLS:
        raise SkillError(f'{path} must hold a list "skills" of at most {MAX_BUNDLE_SKILLS:,} skills')
    skills = []
    for number, entry in enumerate(entries, 1):
        try:
            skills.append(Skill.from_dict(entry))
        except SkillError as error:
            raise SkillError(f"{path}, skill {number}: {error}") from None
    # Each clash is resolved by reading the files of that name, so their number is bounded.
    for name, count in Counter(skill.name for skill in skills).most_common(1):
        if count > 1:
            raise SkillError(f"{path} holds {count} skills named {name}")
    return skills


def _read(path: Path) -> Skill:
    try:
        skill = Skill.from_dict(files.read_versioned(path, FORMAT, MAX_SKILL_BYTES))
    except SkillError as error:
        raise SkillError(f"{path}: {error}") from None
    except (OSError, ValueError) as error:
        raise SkillError(f"{path} {files.cause(error)}") from None
    if skill.name != path.stem:
        raise SkillError(f"{path} holds the skill {skill.name}, so it must be named {skill.name}.json")
    return skill


def _readable(skill: Skill) -> dict[str, object]:
    return {**skill.to_dict(), "body": skill.body.split("\n")}


def _json(data: object) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
