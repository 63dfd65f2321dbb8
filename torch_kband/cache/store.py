"""Search results on disk, by region and GPU fingerprint."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from torch_kband.cache import choice, database, record
from torch_kband.cache.database import Row
from torch_kband.cache.entry import Entry, Options
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.record import Record
from torch_kband.settings import Settings

if TYPE_CHECKING:
    from torch_kband.cache.notes import Notes

Change = Callable[[Sequence[Entry]], Sequence[Entry]]


class CacheError(Exception):
    """The cache cannot be read or written. The message gives the folder and the cause."""


def _raise(error: Exception) -> None:
    raise error


class Store:
    """Holds nothing open, so it is cheap to make and safe across threads and forks.

    A damaged database is reported to `on_damage`. If that returns, what is left of the database is read.
    """

    def __init__(self, cache_dir: Path, on_damage: Callable[[Exception], None] = _raise) -> None:
        # diskcache expands both, and the reader and the locks must agree with it.
        self.folder = Path(os.path.expandvars(os.path.expanduser(cache_dir))).absolute() / f"format-{record.FORMAT}"
        self._on_damage = on_damage

    def get(
        self,
        region_key: str,
        fingerprint: Fingerprint,
        settings: Settings | None = None,
        inductor_options: Options = (),
        llm: str | None = None,
    ) -> Entry | None:
        """The best entry that answers a compile with these settings; without settings, the latest entry."""
        entries = [entry for one in self.records(record.record_key(region_key, fingerprint)) for entry in one.entries]
        if settings is None:
            return next((entry for entry in reversed(entries) if not entry.withdrawn), None)
        return choice.best(entries, settings, inductor_options, llm)

    def records(self, prefix: str = "", containing: bytes = b"", most: int | None = None) -> list[Record]:
        """The sound ones whose keys start so."""
        return [one for row in self.rows(prefix, containing, most) if (one := record.decode(row.text, row.key))]

    def rows(
        self, prefix: str = "", containing: bytes = b"", most: int | None = None, check: bool = False
    ) -> list[Row]:
        """`check` also finds the damage that a query passes by."""
        with self._reporting("read"):
            try:
                if check:
                    database.check(self.folder)
                return database.rows(self.folder, prefix, containing, most)
            except database.Damaged as error:
                damage, left = error, database.salvaged(self.folder, prefix, containing, most)
        remedy = "Its sound entries are still used, and `kband cache prune` or the next search repairs it"
        self._on_damage(
            CacheError(f"the database of the kernel cache in {self.folder} is damaged ({damage}). {remedy}")
        )
        return left

    def journal_path(self, region_key: str, fingerprint: Fingerprint) -> Path:
        return self.folder / "searches" / f"{record.record_key(region_key, fingerprint)}.jsonl"

    def priors_path(self, fingerprint: Fingerprint, backward: bool) -> Path:
        """Backward lowerings have the names of forward ones, but other moves pay in them."""
        card = hashlib.sha256(fingerprint.card.encode()).hexdigest()[:16]
        return self.folder / "priors" / f"{card}{'-backward' * backward}.json"

    @property
    def notes(self) -> "Notes":
        from torch_kband.cache.notes import Notes  # which needs torch

        return Notes(self.folder / "regions")

    def is_writable(self) -> bool:
        return os.access(next(filter(os.path.exists, (self.folder, *self.folder.parents))), os.W_OK)

    def put(self, region_key: str, fingerprint: Fingerprint, entry: Entry) -> None:
        self.change([(region_key, fingerprint, lambda olds: choice.with_result(olds, entry))])

    def merge(self, records: Iterable[Record]) -> int:
        """Add those entries that are new or faster. Gives the number of records that changed."""
        return self.change([(x.region, x.fingerprint, partial(choice.merged, others=x.entries)) for x in records])

    def change(self, changes: Sequence[tuple[str, Fingerprint, Change]]) -> int:
        """Replace records' entries by a function of them, all at once. Gives the number of records that changed."""
        changed: dict[str, Record] = {}

        def texts(rows: Callable[[str], list[Row]]) -> database.Changes:
            changed.clear()
            for region_key, fingerprint, change in changes:
                key = record.record_key(region_key, fingerprint)
                olds = changed[key].entries if key in changed else _entries_to_replace(rows(key))
                if (entries := change(olds)) != olds:
                    changed[key] = Record(region_key, fingerprint, entries)
            return {key: record.encode(one) for key, one in changed.items()}

        with self._reporting("write"):
            database.update(self.folder, texts)
        return len(changed)

    def rewrite(self, changes: Callable[[list[Row]], database.Changes]) -> None:
        """Repair the database, then make the changes that all its rows call for."""
        with self._reporting("write"):
            database.update(self.folder, lambda rows: changes(rows("")), thorough=True)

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
        except Exception as error:
            raise CacheError(f"cannot {action} the kernel cache in {self.folder}: {database.cause(error)}") from error


def _entries_to_replace(rows: list[Row]) -> list[Entry]:
    for row in rows:
        if found := record.decode(row.text, row.key):
            return list(found.entries)
        if record.is_newer(row.text):
            raise ValueError("a newer release of torch_kband wrote this entry")
    return []
