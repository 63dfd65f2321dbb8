"""The stored text of one region's entries on one GPU. Every later release must read what this writes."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.kernel.plan import Kernel

FORMAT = 1
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)  # of ill-shaped JSON


@dataclass(frozen=True)
class Record:
    region: str
    fingerprint: Fingerprint
    entries: Sequence[Entry]  # the oldest first

    @property
    def key(self) -> str:
        return record_key(self.region, self.fingerprint)

    def to_dict(self) -> dict[str, Any]:
        entries = [_to_dict(entry) for entry in self.entries]
        return {"region": self.region, "fingerprint": asdict(self.fingerprint), "entries": entries}

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Record":
        """Raises one of `DAMAGE`."""
        return Record(data["region"], Fingerprint(**data["fingerprint"]), [*map(_from_dict, data["entries"])])


def record_key(region_key: str, fingerprint: Fingerprint) -> str:
    # The region comes first, so that its records for all GPUs are neighbours in the index.
    return f"{region_key}-{fingerprint.digest}"


def encode(record: Record) -> str:
    body = record.to_dict()
    return canonical({"format": FORMAT, "sha256": checksum(body), "body": body})


def decode(text: str | bytes, key: str) -> Record | None:
    """None if it is damaged, misplaced or of a newer format."""
    try:
        data = json.loads(text)
        if data["format"] == FORMAT and data["sha256"] == checksum(data["body"]):
            record = Record.from_dict(data["body"])
            return record if record.key == key else None
    except DAMAGE:
        pass
    return None


def is_newer(text: str | bytes) -> bool:
    try:
        return json.loads(text)["format"] > FORMAT
    except DAMAGE:
        return False


def canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def checksum(body: Any) -> str:
    return hashlib.sha256(canonical(body).encode()).hexdigest()


def _to_dict(entry: Entry) -> dict[str, Any]:
    data = asdict(entry)
    # JSON has no NaN, which is the error of many a failed kernel.
    return data | {name: None for name, value in data.items() if isinstance(value, float) and not math.isfinite(value)}


def _from_dict(data: dict[str, Any]) -> Entry:
    known = {field.name: data[field.name] for field in fields(Entry) if field.name in data}
    known["kernel"] = None if data["kernel"] is None else Kernel.from_dict(data["kernel"])
    known["loss"] = None if data["loss"] is None else Loss(data["loss"]["kind"], data["loss"]["text"])
    return Entry(**known)
