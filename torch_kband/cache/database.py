"""diskcache without pickle, value files, eviction or long waits. All use of its internals is here."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import DBNAME, MODE_RAW
from filelock import FileLock

BUSY_SECONDS = 2.0
WRITER_SECONDS = 15.0


def read(folder: Path, key: str) -> bytes | None:
    """Opening a `diskcache.Cache` writes to it. A plain query is quicker, and works in a read-only folder."""
    if not (folder / DBNAME).exists():
        return None
    # "rw" falls back to reading where it must, and elsewhere can roll back what a killed writer left.
    with closing(sqlite3.connect(f"{(folder / DBNAME).as_uri()}?mode=rw", uri=True, timeout=BUSY_SECONDS)) as database:
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'Cache'").fetchone() is None:
            return None  # the first writer is still setting it up
        query = "SELECT CAST(value AS BLOB) FROM Cache WHERE key = ? AND raw = 1 AND mode = ?"
        row = database.execute(query, (key, MODE_RAW)).fetchone()
    return row and row[0]


def update(folder: Path, key: str, change: Callable[[bytes | None], str]) -> None:
    """Replace a value by a function of it, one writer at a time. A damaged database is set aside."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "write.lock", timeout=WRITER_SECONDS):
        try:
            _write(folder, key, change(read(folder, key)))
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:  # its subclasses report locks, full disks and the like
                raise
            (folder / DBNAME).replace(folder / f"{DBNAME}.damaged")
            (folder / f"{DBNAME}-journal").unlink(missing_ok=True)
            _write(folder, key, change(None))


def cause(error: BaseException) -> BaseException:
    """diskcache hides a full disk behind a failed rollback, and other faults behind a blank `Timeout`."""
    while isinstance(error, sqlite3.Error | diskcache.Timeout) and isinstance(error.__context__, sqlite3.Error):
        error = error.__context__
    return error


def _write(folder: Path, key: str, text: str) -> None:
    # No write-ahead log: it needs shared memory, which NFS lacks, and write access even to read.
    options = {"eviction_policy": "none", "cull_limit": 0, "sqlite_journal_mode": "delete", "sqlite_mmap_size": 0}
    with _ImpatientCache(str(folder), timeout=BUSY_SECONDS, disk=_TextDisk, **options) as cache:
        cache.set(key, text)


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

        def execute_soon(*arguments: Any) -> sqlite3.Cursor:
            deadline = time.monotonic() + BUSY_SECONDS
            while True:
                try:
                    return execute(*arguments)
                except sqlite3.OperationalError as error:
                    if "locked" not in str(error):
                        raise
                    if time.monotonic() > deadline:
                        raise TimeoutError(str(error)) from error
                    time.sleep(0.005)

        return execute_soon
