"""The regions that compiles have met, without their data, so that `kband region` can work on them later."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch_kband.files import write_text
from torch_kband.region.graph import Region
from torch_kband.region.stored import from_json, to_json

FORMAT = 1
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)


@dataclass(frozen=True)
class Note:
    region: Region
    device: str  # "cuda" or "cpu"
    line: str
    share: float | None  # of its graph's time
    unlifted: str | None
    precision: str  # the fingerprint's flags in the process that compiled it
    inductor_options: dict[str, Any]


class Notes:
    """A note only saves the user a compile, so one that cannot be written or read is left out."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def is_current(self, region_key: str, **facts: Any) -> bool:
        with suppress(*_DAMAGE):
            known = json.loads(self._path(region_key).read_bytes())
            if known["format"] > FORMAT:
                return True
            return _from_dict(known).region.key == region_key and all(known[name] == facts[name] for name in facts)
        return False

    def add(self, note: Note) -> None:
        with suppress(OSError, ValueError):
            text = json.dumps({"format": FORMAT, **vars(note), "region": to_json(note.region)})
            self._folder.mkdir(parents=True, exist_ok=True)
            write_text(self._path(note.region.key), text)

    def all(self) -> list[Note]:
        """The largest share first."""
        notes = []
        for path in sorted(self._folder.glob("*.json")):
            with suppress(*_DAMAGE):
                if (note := _from_dict(json.loads(path.read_bytes()))).region.key == path.stem:  # not a stray copy
                    notes.append(note)
        return sorted(notes, key=lambda note: -(note.share or 0.0))

    def _path(self, region_key: str) -> Path:
        return self._folder / f"{region_key}.json"


def _from_dict(data: dict[str, Any]) -> Note:
    known = {field.name: data[field.name] for field in fields(Note) if field.name != "region"}
    note = Note(from_json(data["region"]), **known)
    texts = (note.line, note.precision, "" if note.unlifted is None else note.unlifted)
    sound = data["format"] == FORMAT and note.device in ("cuda", "cpu") and isinstance(note.inductor_options, dict)
    if not (sound and all(isinstance(text, str) for text in texts) and (note.share is None or 0 <= note.share <= 1)):
        raise ValueError("not a note")
    return note
