"""A bundle's content: the cache's records as JSON, with each kernel's source as a file that people can read."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from torch_kband.cache import choice
from torch_kband.cache.bundles import archive, signing
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.entry import current_release
from torch_kband.cache.record import DAMAGE, Record, canonical
from torch_kband.cache.soundness import flaw_in

_RECORDS, _JSON = "records/", ".json"
_MOST_CAUSE = 1000  # characters
_IN_FULL = "with each source counted as often as it is used, it"


def combined(records: Iterable[Record]) -> list[Record]:
    """One record for each key, in an order that depends on nothing but their content."""
    found: dict[str, Record] = {}
    for one in records:
        entries = choice.merged(found[one.key].entries if one.key in found else [], one.entries)
        found[one.key] = replace(one, entries=sorted(entries, key=choice.search_of))
    return [one for _, one in sorted(found.items()) if one.entries]


def pack(records: Iterable[Record], note: str | None = None, private_key: Path | None = None) -> bytes:
    sign = signing.signer(private_key) if private_key else None
    files, sizes = dict[str, bytes](), list[int]()

    def file_for(source: str) -> dict[str, str]:
        data = source.encode()
        files[name := f"kernels/{archive.sha256(data)}.py"] = data
        sizes.append(len(data))
        return {"file": name}

    total = 0
    for one in combined(records):
        sizes.clear()
        files[name := _file_of(one.key)] = canonical(_with_sources(one.to_dict(), file_for)).encode()
        total += _checked_size(name, len(files[name]) + sum(sizes))
        archive.check_length(total, _IN_FULL)
    return archive.pack(files, {"release": current_release(), "note": note}, sign)


class Bundle:
    """Raises `BundleError` with its `name` and the cause. With `public_keys`, one of them must have signed it."""

    def __init__(self, data: bytes, name: str, public_keys: Sequence[Path] = ()) -> None:
        self.name = name
        with refusing(name):
            self._archive = archive.Archive(data)
            if public_keys:
                signing.check_signature(self._archive.manifest, self._archive.signature, public_keys)
        self.provenance, self.is_signed = self._archive.provenance, self._archive.signature is not None
        # A later release may add other files, which this one passes by.
        names = (name for name in self._archive.checksums if name.startswith(_RECORDS) and name.endswith(_JSON))
        self.keys = sorted(name.removeprefix(_RECORDS).removesuffix(_JSON) for name in names)

    def all(self) -> list[Record]:
        """Checks every file. The quick checks of all come before the slow ones of any."""
        with refusing(self.name):
            for name in self._archive.checksums:
                self._archive.read(name)
            records, total = [], 0
            for one, size in map(self._read, self.keys):
                records.append(one)
                archive.check_length(total := total + size, _IN_FULL)
            return [*map(_sound, records)]

    def records(self, prefix: str) -> list[Record]:
        """Checks only the files that it reads."""
        keys = self.keys[bisect_left(self.keys, prefix) : bisect_left(self.keys, prefix + "~")]
        with refusing(self.name):
            return [_sound(self._read(key)[0]) for key in keys]

    def mentioning(self, text: bytes, most: int) -> list[Record]:
        """Records whose JSON holds this text. They are fit to describe, not to run: no syntax is checked."""
        with refusing(self.name):
            keys = (key for key, data in self._texts.items() if text in data)
            return [_sound(self._read(key)[0], syntax=False) for key in islice(keys, most)]

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        return {key: self._archive.read(_file_of(key)) for key in self.keys}

    def _read(self, key: str) -> tuple[Record, int]:
        """With its size in bytes."""
        size = len(text := self._archive.read(name := _file_of(key)))

        def source_in(reference: dict[str, str]) -> str:
            nonlocal size
            data = self._archive.read(reference["file"])
            size = _checked_size(name, size + len(data))
            return data.decode()

        try:
            one = Record.from_dict(_with_sources(archive.parsed(text), source_in))
        except DAMAGE as error:
            raise BundleError(f"{name} is no record ({type(error).__name__}: {error!s:.200})") from None
        if one.key != key:
            raise BundleError(f"{name} holds the record of another key")
        return one, size


@contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except BundleError as error:
        # The cause may quote any text of the bundle.
        cause = "".join(character if character.isprintable() else " " for character in str(error)[:_MOST_CAUSE])
        raise BundleError(f"the bundle {name} is refused: {cause}") from None


def _file_of(key: str) -> str:
    return f"{_RECORDS}{key}{_JSON}"


def _sound(one: Record, syntax: bool = True) -> Record:
    if flaw := flaw_in(one, syntax):
        raise BundleError(f"in {_file_of(one.key)}, {flaw}")
    return one


def _checked_size(name: str, size: int) -> int:
    if size > archive.MOST_FILE_BYTES:
        raise BundleError(f"with its sources, {name} is larger than the limit of {archive.MOST_FILE_BYTES >> 20} MiB")
    return size


def _with_sources(record: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Changes, in place, each place of a record that holds code."""
    for entry in record["entries"]:
        variants = (entry.get("sized") or {}).get("variants", ())
        for kernel in filter(None, (entry["kernel"], *(variant["kernel"] for variant in variants))):
            kernel["source"] = change(kernel["source"])
        if entry.get("text") is not None:
            entry["text"] = change(entry["text"])
    return record
