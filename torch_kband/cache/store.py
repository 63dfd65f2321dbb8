"""Search results on disk, by region and GPU fingerprint."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from torch_kband.cache import database, record
from torch_kband.cache.entry import Entry, Options
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.settings import Settings


class CacheError(Exception):
    """The cache cannot be read or written. The message gives the folder and the cause."""


class Store:
    """Holds nothing open, so it is cheap to make and safe across threads and forks."""

    def __init__(self, cache_dir: Path) -> None:
        # diskcache expands both, and the reader and the locks must agree with it.
        self.folder = Path(os.path.expandvars(os.path.expanduser(cache_dir))).absolute() / f"format-{record.FORMAT}"

    def get(
        self,
        region_key: str,
        fingerprint: Fingerprint,
        settings: Settings | None = None,
        inductor_options: Options = (),
    ) -> Entry | None:
        """The best entry that answers a compile with these settings; without settings, the latest entry."""
        with self._reporting("read"):
            text = database.read(self.folder, record.record_key(region_key, fingerprint))
        entries = record.decode(text, region_key, fingerprint)
        if settings is None:
            return entries[-1] if entries else None

        def rank(entry: Entry) -> tuple[bool, bool, float]:
            settles = entry.settles(settings.budget_seconds, settings.thorough, inductor_options)
            return not settles, entry.kernel is None, entry.milliseconds or 0.0

        return min((entry for entry in entries if entry.answers(settings, inductor_options)), key=rank, default=None)

    def put(self, region_key: str, fingerprint: Fingerprint, entry: Entry) -> None:
        """Add an entry. Those of other settings stay, so that two modes do not undo each other's searches."""

        def with_entry(text: bytes | None) -> str:
            if record.is_newer(text):
                raise ValueError("a newer release of torch_kband wrote this entry")
            kept = [old for old in record.decode(text, region_key, fingerprint) if _search(old) != _search(entry)]
            return record.encode(region_key, fingerprint, [*kept, entry])

        with self._reporting("write"):
            database.update(self.folder, record.record_key(region_key, fingerprint), with_entry)

    @contextmanager
    def lock(self, region_key: str, fingerprint: Fingerprint, wait_seconds: float = 300.0) -> Iterator[bool]:
        """Let one process at a time search a region; look it up again once inside.

        The lock only saves work. So where it cannot be had in time, or at all, the body runs anyway and gets False.
        """
        path = self.folder / "locks" / f"{record.record_key(region_key, fingerprint)}.lock"
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, timeout=wait_seconds))
                held = True
            except (OSError, NotImplementedError):
                held = False
            yield held

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged settings table makes diskcache raise almost anything
            raise CacheError(f"cannot {action} the kernel cache in {self.folder}: {database.cause(error)}") from error


def _search(entry: Entry) -> tuple[Options, float, bool]:
    return entry.inductor_options, entry.budget_seconds, entry.thorough
