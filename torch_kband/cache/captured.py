"""A region that waits for its search, as a JSON file. It holds no weights, no data and no code."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torch_kband import files
from torch_kband.cache.fingerprint import PRECISION_FLAGS
from torch_kband.cache.record import DAMAGE, canonical, checksum
from torch_kband.region.family import MOST_FREE, Family, FreeSize, Sizes, Unrecorded
from torch_kband.region.graph import Region
from torch_kband.region.stored import from_json, to_json

FORMAT = 1
KIND = "torch_kband captured region"
MOST_BYTES = 64 << 20
MOST_FILES = 4096


class CaptureError(Exception):
    """The message names the file or folder, and the cause."""


@dataclass(frozen=True)
class Table:
    """A family as data: its regions at the sizes that a search asks about. Nothing is guessed between them."""

    free: tuple[FreeSize, ...]
    rules: tuple[str, ...]
    regions: Mapping[Sizes, Region | None]

    def family(self) -> Family:
        def region_at(sizes: Sizes) -> Region | None:
            if sizes not in self.regions:
                raise Unrecorded(f"it was not captured at the sizes {sizes}; capture it with this release of kband")
            return self.regions[sizes]

        return Family(self.free, region_at, self.rules)


@dataclass(frozen=True)
class Captured:
    key: str  # under which it is cached
    region: Region  # at the traced sizes
    table: Table | None  # for dynamic shapes
    device: str  # "cuda", or "cpu" for the interpreter
    line: str
    share: float  # of its graph's time
    share_of_largest: float
    unlifted: str | None
    precision: str  # the fingerprint's flags in the process that compiled it
    thorough: bool
    inductor_options: dict[str, Any]  # switches and numbers only: a text may name a program for Inductor to run

    @property
    def file_name(self) -> str:
        race = checksum([self.device, self.precision, self.thorough, self.inductor_options])
        return f"{self.key[:16]}-{race[:8]}.json"

    def to_text(self) -> str:
        body = vars(self) | {"region": to_json(self.region)}
        if table := self.table:
            regions = [[sizes, region and to_json(region)] for sizes, region in sorted(table.regions.items())]
            body["table"] = {"free": [*map(asdict, table.free)], "rules": table.rules, "regions": regions}
        return canonical({"format": FORMAT, "kind": KIND, "sha256": checksum(body), "body": body})

    @staticmethod
    def from_text(text: str) -> "Captured":
        return _from_data(json.loads(text))


def write_captured(folder: Path, captured: Captured) -> None:
    """Any number of processes may write to one folder. Raises `CaptureError`."""
    if len(text := captured.to_text()) > MOST_BYTES:
        raise CaptureError(f"the captured region is larger than {MOST_BYTES:,} bytes")
    make_folder(folder)
    try:
        files.write_text(folder / captured.file_name, text)
    except OSError as error:
        raise CaptureError(f"cannot write to {folder} ({error.strerror})") from None


def make_folder(folder: Path) -> None:
    """Raises `CaptureError`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CaptureError(f"cannot make the folder {folder} ({error.strerror})") from None


def read_captured(path: Path) -> list[Captured]:
    """One file or all of a folder's, the largest share first. Raises `CaptureError`."""
    try:
        # Hidden files are unfinished writes, or what an archiver or a file manager left.
        found = (x for x in sorted(path.iterdir()) if x.suffix.lower() == ".json" and not x.name.startswith("."))
    except NotADirectoryError:
        return [_read(path)]
    except OSError as error:
        raise CaptureError(f"{path} {files.cause(error)}") from None
    if len(paths := list(found)) > MOST_FILES:
        raise CaptureError(f"{path} holds more than the limit of {MOST_FILES:,} captured regions")
    return sorted(map(_read, paths), key=lambda captured: -captured.share)


def _read(path: Path) -> Captured:
    try:
        data = files.read_versioned(path, FORMAT, MOST_BYTES)
    except (OSError, ValueError) as error:
        raise CaptureError(f"{path} {files.cause(error)}") from None
    try:
        return _from_data(data)
    except (*DAMAGE, Unrecorded, ZeroDivisionError) as error:
        raise CaptureError(f"{path} is no sound captured region: {error!s:.200}") from None


def _from_data(data: dict[str, Any]) -> Captured:
    if data.get("kind") != KIND:
        raise ValueError("it is another kind of file")
    if checksum(body := data["body"]) != data["sha256"]:
        raise ValueError("its content does not match its checksum")
    known = {field.name: body[field.name] for field in fields(Captured)}
    known |= {"region": from_json(body["region"]), "table": body["table"] and _table(body["table"])}
    one = Captured(**known)
    sound = (
        one.device in ("cuda", "cpu")
        and all(isinstance(text, str) for text in (one.line, one.unlifted or ""))
        and all(0 <= share <= 1 for share in (one.share, one.share_of_largest))
        and PRECISION_FLAGS.keys() >= set(one.precision.split())
        and all(isinstance(value, int | float) for value in (one.thorough, *one.inductor_options.values()))
    )
    if not sound:
        raise ValueError("a field holds what it cannot")
    family = one.table and one.table.family()
    if (family or one.region).key != one.key or (family and family.at(family.traced) is None):
        raise ValueError("its content does not match its key")
    return one


def _table(data: dict[str, Any]) -> Table:
    free = tuple(FreeSize(**size) for size in data["free"])
    if not 0 < len(free) <= MOST_FREE:
        raise ValueError(f"it has {len(free)} free sizes")
    regions = {tuple(sizes): region and from_json(region) for sizes, region in data["regions"]}
    return Table(free, tuple(data["rules"]), regions)
