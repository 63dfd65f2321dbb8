"""diskcache without pickle, value files, eviction or long waits. All use of its internals is here."""

import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import diskcache
from diskcache.core import DBNAME, MODE_RAW
from filelock import FileLock, Timeout

from torch_kband.cache.salvage import table_rows

BUSY_SECONDS = 2.0
WRITER_SECONDS = 15.0
QUEUE_SECONDS = 120.0  # the longest wait behind writers that get on with their work
# SQLite's words for faults that lie outside the file. Python has their codes only from 3.11.
_NO_DAMAGE = ("locked", "locking", "disk is full", "readonly", "disk I/O", "unable to open", "interrupted")
_AFTER_ANY_KEY = "\U0010ffff"

Changes = Mapping[str, str | None]  # None deletes a row
_Result = TypeVar("_Result")


class Damaged(Exception):
    """The file is no sound database. `salvaged` gives what is left of it."""


class Row(NamedTuple):
    key: str
    text: bytes
    written: float  # seconds since 1970


def rows(folder: Path, prefix: str = "", containing: bytes = b"", most: int | None = None) -> list[Row]:
    """Opening a `diskcache.Cache` writes to it. A plain query is quicker, and works in a read-only folder."""
    query = (
        "SELECT CAST(key AS BLOB), CAST(value AS BLOB), CAST(store_time AS REAL) FROM Cache"
        " WHERE key >= ? AND key < ? AND raw = 1 AND mode = ? AND instr(CAST(value AS BLOB), ?) ORDER BY key LIMIT ?"
    )
    found = _query(folder, query, prefix, prefix + _AFTER_ANY_KEY, MODE_RAW, containing, -1 if most is None else most)
    return [Row(key.decode(errors="replace"), text, written or 0.0) for key, text, written in found]


def salvaged(folder: Path, prefix: str = "", containing: bytes = b"", most: int | None = None) -> list[Row]:
    """As `rows`, for a damaged file."""
    found = []
    for columns in table_rows((folder / DBNAME).read_bytes()):
        match columns:
            case [_, bytes(key), _, written, _, _, _, _, _, _, _, bytes(text)] if containing in text:
                found.append(Row(key.decode(errors="replace"), text, written if isinstance(written, float) else 0.0))
    latest = {row.key: row for row in sorted(found, key=lambda row: row.written) if row.key.startswith(prefix)}
    return sorted(latest.values())[:most]


def check(folder: Path) -> None:
    """Reads the whole file, and raises `Damaged` also for flaws that a look-up would take for a miss."""
    for (verdict,) in _query(folder, "PRAGMA integrity_check(1)"):
        if verdict != "ok":
            raise Damaged(" ".join(str(verdict).split()))


def update(folder: Path, change: Callable[[Callable[[str], list[Row]]], Changes], thorough: bool = False) -> None:
    """Make all changes or none, one writer at a time. `change` gets `rows` for this folder, and may run twice.

    A damaged database is replaced by what can be salvaged from it. `thorough` looks for damage first.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _in_turn(folder, FileLock(folder / "write.lock", timeout=WRITER_SECONDS).acquire):
        try:
            if thorough:
                check(folder)
            _write(folder, change(partial(rows, folder)))
        except Damaged:
            _rebuild(folder)
            _write(folder, change(partial(rows, folder)))


def cause(error: BaseException) -> BaseException:
    """diskcache hides a full disk behind a failed rollback, and other faults behind a blank `Timeout`."""
    while isinstance(error, sqlite3.Error | diskcache.Timeout) and isinstance(error.__context__, sqlite3.Error):
        error = error.__context__
    return error


def _query(folder: Path, query: str, *parameters: object) -> list[Any]:
    def ask() -> list[Any]:
        # "rw" falls back to reading where it must, and elsewhere can roll back what a killed writer left.
        address = f"{(folder / DBNAME).as_uri()}?mode=rw"
        with _telling_damage(), closing(sqlite3.connect(address, uri=True, timeout=BUSY_SECONDS)) as database:
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'Cache'").fetchone() is None:
                return []  # the first writer is still setting it up
            return database.execute(query, parameters).fetchall()

    return _in_turn(folder, ask) if (folder / DBNAME).exists() else []


def _in_turn(folder: Path, action: Callable[[], _Result]) -> _Result:
    """Locks are not fair, and a large import holds them for long. So try again for as long as the file changes."""

    def changed_at() -> int:
        return path.stat().st_mtime_ns if (path := folder / DBNAME).exists() else 0

    deadline = time.monotonic() + QUEUE_SECONDS
    while True:
        before = changed_at()
        try:
            return action()
        except (Timeout, sqlite3.OperationalError) as error:
            is_busy = isinstance(error, Timeout) or "locked" in str(error)
            if not is_busy or changed_at() == before or time.monotonic() > deadline:
                raise


def _write(folder: Path, changes: Changes) -> None:
    if changes:
        with _telling_damage(), _opened(folder) as cache, cache.transact():
            for key, text in changes.items():
                if text is None:
                    cache.delete(key)
                else:
                    cache.set(key, text)


def _rebuild(folder: Path) -> None:
    """The damaged file stays in use until its successor is whole."""
    draft = folder / "rebuilding"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with _opened(draft) as cache, cache.transact():
            for row in salvaged(folder):
                cache.set(row.key, row.text.decode(errors="replace"))
                if row.written > 0:
                    cache._sql("UPDATE Cache SET store_time = ? WHERE key = ?", (row.written, row.key))
        shutil.copyfile(folder / DBNAME, folder / f"{DBNAME}.damaged")
        (folder / f"{DBNAME}-journal").unlink(missing_ok=True)
        (draft / DBNAME).replace(folder / DBNAME)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _opened(folder: Path) -> diskcache.Cache:
    # No write-ahead log: it needs shared memory, which NFS lacks, and write access even to read.
    options = {"eviction_policy": "none", "cull_limit": 0, "sqlite_journal_mode": "delete", "sqlite_mmap_size": 0}
    return _ImpatientCache(str(folder), timeout=BUSY_SECONDS, disk=_TextDisk, **options)


@contextmanager
def _telling_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a damaged settings table makes diskcache raise almost anything
        if any(words in str(cause(error)) for words in _NO_DAMAGE):
            raise
        raise Damaged(str(cause(error))) from error


class _TextDisk(diskcache.Disk):
    """Keys and values are text in the database's own rows. Nothing is pickled, and no row can name a file."""

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def get(self, key: Any, raw: bool) -> str | None:
        return key if raw else None

    def store(self, value: str, read: bool, key: Any = None) -> tuple[int, int, None, str]:
        return 0, MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> str | None:
        return value if mode == MODE_RAW else None

    def remove(self, file_path: str) -> None:
        """No file belongs to a row, whatever the row says."""


class _ImpatientCache(diskcache.Cache):
    """diskcache retries a locked database for 60 s whatever its timeout, unless the error is of another type."""

    @property
    def _sql(self) -> Callable[..., sqlite3.Cursor]:
        execute = super()._sql

        def execute_soon(statement: str, *arguments: Any) -> sqlite3.Cursor:
            # Opening would otherwise commit each setting anew. The UPDATE that follows writes only what has changed.
            statement = statement.replace("INSERT OR REPLACE INTO Settings", "INSERT OR IGNORE INTO Settings")
            deadline = time.monotonic() + BUSY_SECONDS
            while True:
                try:
                    return execute(statement, *arguments)
                except sqlite3.OperationalError as error:
                    if "locked" not in str(error):
                        raise
                    if time.monotonic() > deadline:
                        raise TimeoutError(str(error)) from error
                    time.sleep(0.005)

        return execute_soon
