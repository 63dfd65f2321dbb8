"""The regions that compiles have met, without their data, so that `kband region` can work on them later."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch_kband.region.graph import Region
from torch_kband.region.stored import from_json, to_json

FORMAT = 1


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
        with suppress(OSError, ValueError, KeyError, TypeError):
            known = json.loads(self._path(region_key).read_bytes())
            return known["format"] > FORMAT or all(known[name] == value for name, value in facts.items())
        return False

    def add(self, note: Note) -> None:
        draft = self._folder / f"{uuid4().hex}.partial"
        with suppress(OSError, ValueError):
            text = json.dumps({"format": FORMAT, **vars(note), "region": to_json(note.region)})
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._path(note.region.key))

    def all(self) -> list[Note]:
        """The largest share first."""
        return sorted(self._readable(), key=lambda note: -(note.share or 0.0))

    def _readable(self) -> Iterator[Note]:
        for path in sorted(self._folder.glob("*.json")):
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
                data = json.loads(path.read_bytes())
                if data.pop("format") == FORMAT:
                    yield Note(
                        **data | {"region": from_json(data["region"]), "share": data["share"] and float(data["share"])}
                    )

    def _path(self, region_key: str) -> Path:
        return self._folder / f"{region_key}.json"
