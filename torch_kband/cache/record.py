"""The stored text of one region's entries on one GPU. Every later release must read what this writes."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.kernel.plan import Kernel

FORMAT = 1
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def record_key(region_key: str, fingerprint: Fingerprint) -> str:
    # The region comes first, so that its records for all GPUs are neighbours in the index.
    return f"{region_key}-{fingerprint.digest}"


def encode(region_key: str, fingerprint: Fingerprint, entries: Sequence[Entry]) -> str:
    body = {"region": region_key, "fingerprint": asdict(fingerprint), "entries": [_to_dict(entry) for entry in entries]}
    return _canonical({"format": FORMAT, "sha256": _checksum(body), "body": body})


def decode(text: str | bytes | None, region_key: str, fingerprint: Fingerprint) -> list[Entry]:
    """The entries, oldest first. A record that is missing, damaged, misplaced or of a newer format has none."""
    try:
        record = json.loads(text or "")
        body = record["body"]
        sound = record["format"] == FORMAT and record["sha256"] == _checksum(body)
        if sound and body["region"] == region_key and body["fingerprint"] == asdict(fingerprint):
            return [_from_dict(entry) for entry in body["entries"]]
    except _DAMAGE:
        pass
    return []


def is_newer(text: str | bytes | None) -> bool:
    try:
        return json.loads(text or "")["format"] > FORMAT
    except _DAMAGE:
        return False


def _canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def _checksum(body: Any) -> str:
    return hashlib.sha256(_canonical(body).encode()).hexdigest()


def _to_dict(entry: Entry) -> dict[str, Any]:
    data = asdict(entry)
    # JSON has no NaN, which is the error of many a failed kernel.
    return data | {name: None for name, value in data.items() if isinstance(value, float) and not math.isfinite(value)}


def _from_dict(data: dict[str, Any]) -> Entry:
    known = {field.name: data[field.name] for field in fields(Entry) if field.name in data}
    known["kernel"] = data["kernel"] and Kernel.from_dict(data["kernel"])
    known["loss"] = data["loss"] and Loss(data["loss"]["kind"], data["loss"]["text"])
    return Entry(**known)
