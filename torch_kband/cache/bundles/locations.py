"""Where bundles are read from: a path, a file of an installed package, or an fsspec URL. None is ever written to."""

import importlib.resources
import os
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import IO

from torch_kband.cache.bundles import archive
from torch_kband.cache.bundles.bundle import Bundle, refusing
from torch_kband.cache.bundles.errors import BundleError

FETCH_SECONDS = 60.0
RETRY_SECONDS = 300.0
_PACKAGE = "package://"
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)[^\s'\"]+")

_lock = threading.Lock()
_kept: dict[tuple[str, tuple[Path, ...]], tuple[object, float, Bundle | str]] = {}  # a stamp, a time, and the outcome


def open_bundle(location: str, public_keys: Sequence[Path] = ()) -> Bundle:
    """The whole file is held in memory, so that replacing it cannot change what was checked."""
    name = _without_credentials(location) if "://" in location else location
    with refusing(name):
        try:
            data = _read(location)
        except BundleError:
            raise
        except Exception as error:  # each of fsspec's file systems has its own
            raise BundleError(f"it cannot be read ({_cause(error, location)})") from None
    return Bundle(data, name, public_keys)


def kept_open(location: str, public_keys: tuple[Path, ...]) -> Bundle:
    """Read once in a process, and a path again when its file changes. A failure is remembered for a while too."""
    with _lock:
        stamp, known = _stamp(location), _kept.get((location, public_keys))
        if known is None or known[0] != stamp or (isinstance(known[2], str) and time.monotonic() > known[1]):
            try:
                outcome: Bundle | str = open_bundle(location, public_keys)
            except BundleError as error:
                outcome = str(error)
            known = _kept[location, public_keys] = stamp, time.monotonic() + RETRY_SECONDS, outcome
    if isinstance(known[2], str):
        raise BundleError(known[2])
    return known[2]


def _stamp(location: str) -> object:
    with suppress(OSError):
        if "://" not in location:
            found = os.stat(location)
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None


def _read(location: str) -> bytes:
    if location.startswith(_PACKAGE):
        package, _, inner = location.removeprefix(_PACKAGE).partition("/")
        with importlib.resources.files(package).joinpath(inner).open("rb") as resource:
            return _whole(resource)
    if "://" in location:
        return _in_time(location)
    path = Path(location)
    archive.check_length(path.stat().st_size)
    if not path.is_file():  # opening a pipe would block
        raise BundleError("it is a folder, not a file" if path.is_dir() else "it is no regular file")
    with path.open("rb") as file:
        return _whole(file)


def _in_time(url: str) -> bytes:
    """fsspec has no time limit that all its file systems share."""
    import fsspec

    result: Future[bytes] = Future()

    def fetch() -> None:
        try:
            system, path = fsspec.core.url_to_fs(url)
            with system.open(path, "rb") as file:
                archive.check_length(getattr(file, "size", None) or 0)
                result.set_result(_whole(file))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=fetch, name="kband-bundle", daemon=True).start()
    if not wait([result], FETCH_SECONDS).done:
        raise BundleError(f"it did not arrive in {FETCH_SECONDS:g} s")
    return result.result()


def _whole(file: IO[bytes]) -> bytes:
    parts, length = [], 0
    while part := file.read(archive.MOST_BYTES + 1 - length):
        parts.append(part)
        archive.check_length(length := length + len(part))
    return b"".join(parts)


def _cause(error: BaseException, location: str) -> str:
    if isinstance(error, FileNotFoundError) and error.__cause__:  # fsspec's word for any failed request
        error = error.__cause__
    words = getattr(error, "strerror", None) or ("no such file" if isinstance(error, FileNotFoundError) else str(error))
    for secret in _CREDENTIALS.findall(location):
        words = words.replace(secret, "...") if secret else words
    return _without_credentials(words or type(error).__name__)[:300]


def _without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("...", text)
