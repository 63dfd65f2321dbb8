"""A bundle's container: a zip whose manifest holds the checksum of every other file. Nothing is ever extracted."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.record import DAMAGE, canonical, checksum

FORMAT = 1
MANIFEST, SIGNATURE = "manifest.json", "signature.json"
MOST_BYTES = 512 << 20
MOST_FILES = 100_000
MOST_FILE_BYTES = 16 << 20
MOST_DEPTH = 32  # of JSON. Python parses far deeper data than it can copy or write

_KIND = "torch_kband bundle"
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}(/[a-z0-9][a-z0-9_-]{0,199})?\.[a-z]{1,8}|[a-z]{1,32}/")
_DIRECTORY_ENTRY = b"PK\x01\x02"


def pack(files: Mapping[str, bytes], provenance: Mapping[str, Any], sign: Callable[[bytes], bytes] | None) -> bytes:
    """The same bytes for the same files on any machine. So nothing is compressed: zlib's builds differ."""
    body = {"kind": _KIND, "provenance": provenance, "files": {name: sha256(data) for name, data in files.items()}}
    manifest = canonical({"format": FORMAT, "sha256": checksum(body), "body": body}).encode()
    members = {MANIFEST: manifest, **({SIGNATURE: sign(manifest)} if sign else {}), **dict(sorted(files.items()))}
    _check_sizes({name: len(data) for name, data in members.items()})
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            info.create_system, info.external_attr = 3, 0o100644 << 16
            archive.writestr(info, data)
    check_length(packed.tell())
    return packed.getvalue()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def parsed(text: bytes) -> Any:
    """Raises one of `DAMAGE`."""
    level = [data := json.loads(text)]
    for _ in range(MOST_DEPTH):
        holders = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        if not (level := [item for holder in holders for item in holder]):
            return data
    raise ValueError(f"it is nested more than {MOST_DEPTH} deep")


def check_length(length: int, what: str = "it") -> None:
    if length > MOST_BYTES:
        raise BundleError(f"{what} is larger than the limit of {MOST_BYTES >> 20} MiB")


class Archive:
    """Opening checks the limits, the names and the manifest. Each other file is checked when it is read."""

    def __init__(self, data: bytes) -> None:
        self._zip = _opened(data)
        members = self._zip.infolist()
        self._sizes = {x.filename: x.file_size for x in members if not x.filename.endswith("/")}
        if MANIFEST not in self._sizes:
            raise BundleError(f"it is a zip file without {MANIFEST}, so it is no bundle")
        _check_sizes({MANIFEST: self._sizes[MANIFEST]})
        self.manifest = self._unchecked(MANIFEST)
        # Before all else, since a newer format may have other rules.
        self.provenance, self.checksums = _read_manifest(self.manifest)
        _check_members(members)
        _check_sizes(self._sizes)
        for name in sorted(self._sizes.keys() ^ (self.checksums.keys() | {MANIFEST})):
            if name in self.checksums:
                raise BundleError(f"it was altered: {name!r:.250} is missing")
            if name != SIGNATURE:
                raise BundleError(f"it was altered: its manifest does not list {name}")
        self.signature = self._unchecked(SIGNATURE) if SIGNATURE in self._sizes else None

    def read(self, name: str) -> bytes:
        if name not in self.checksums:
            raise BundleError(f"it lacks the file {name!r:.250}")
        if sha256(data := self._unchecked(name)) != self.checksums[name]:
            raise BundleError(f"it was altered: {name} does not match its checksum")
        return data

    def _unchecked(self, name: str) -> bytes:
        member = self._zip.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without a bound
            raise BundleError(f"{name} is compressed by a method other than deflate")
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)
        except Exception as error:  # zipfile and zlib have many
            raise BundleError(f"it is damaged: {name} cannot be read ({error!s:.200})") from None


def _opened(data: bytes) -> zipfile.ZipFile:
    check_length(len(data))
    if data.count(_DIRECTORY_ENTRY) > MOST_FILES:  # zipfile would take minutes to list millions
        raise BundleError(f"it has more than the limit of {MOST_FILES:,} files")
    try:
        return zipfile.ZipFile(io.BytesIO(data))
    except Exception:
        if data.startswith(b"version https://git-lfs"):
            raise BundleError("it is a Git LFS pointer, not the file itself") from None
        raise BundleError("it is truncated or damaged" if data[:2] in b"PK" else "it is no zip file") from None


def _read_manifest(text: bytes) -> tuple[dict[str, Any], dict[str, str]]:
    try:
        manifest = parsed(text)
        body, found = manifest.get("body"), manifest["format"]
        if type(found) is int and found > FORMAT:
            raise BundleError(
                f"it has format {found}, from a newer release of torch_kband, and this one reads {FORMAT}"
            )
        if manifest["sha256"] != checksum(body):
            raise BundleError(f"it was altered: {MANIFEST} does not match its checksum")
        if type(found) is int and found == FORMAT and body["kind"] == _KIND:
            return {**body["provenance"]}, {**body["files"]}
    except DAMAGE:
        pass
    raise BundleError(f"its {MANIFEST} is not that of a bundle")


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    seen = set()
    for name in (member.orig_filename for member in members):
        if not _NAME.fullmatch(name):
            raise BundleError(
                f"it holds the path {name!r:.250}, which leads outside it or is no name of a bundle's file"
            )
        if name in seen:
            raise BundleError(f"it was altered: it holds {name} twice")
        seen.add(name)


def _check_sizes(sizes: Mapping[str, int]) -> None:
    if len(sizes) > MOST_FILES:
        raise BundleError(f"it has more than the limit of {MOST_FILES:,} files")
    for name, size in sizes.items():
        if size > MOST_FILE_BYTES:
            raise BundleError(f"{name} is larger than the limit of {MOST_FILE_BYTES >> 20} MiB")
    check_length(sum(sizes.values()), "unpacked, it")
