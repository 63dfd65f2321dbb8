"""Search results on disk, by region and GPU fingerprint."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from torch_kband.cache import database, record
from torch_kband.cache.entry import Entry, Options
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.notes import Notes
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
        llm: str | None = None,
    ) -> Entry | None:
        """The best entry that answers a compile with these settings; without settings, the latest entry."""
        entries = [entry for entry in self._entries(region_key, fingerprint) if not entry.withdrawn]
        if settings is None:
            return entries[-1] if entries else None

        def is_written_winner(entry: Entry) -> bool:
            """A search without an LLM cannot find it again, however long it runs."""
            return entry.text is not None and entry.settles(0.0, False, inductor_options)

        def rank(entry: Entry) -> tuple[bool, bool, float]:
            fits = entry.settles(settings.budget_seconds, settings.thorough, inductor_options)
            fits |= is_written_winner(entry)
            return not fits, entry.kernel is None, entry.gpu_milliseconds or entry.milliseconds or 0.0

        answers = [entry for entry in entries if entry.answers(settings, inductor_options, llm)]
        return min([*filter(is_written_winner, reversed(entries)), *answers], key=rank) if answers else None

    def kernels(self, region_key: str, fingerprint: Fingerprint) -> list[Entry]:
        """Every entry that holds a kernel, whatever its settings. An unreadable cache has none."""
        try:
            return [entry for entry in self._entries(region_key, fingerprint) if entry.kernel]
        except CacheError:
            return []

    def journal_path(self, region_key: str, fingerprint: Fingerprint) -> Path:
        return self.folder / "searches" / f"{record.record_key(region_key, fingerprint)}.jsonl"

    def priors_path(self, fingerprint: Fingerprint) -> Path:
        return self.folder / "priors" / f"{hashlib.sha256(fingerprint.card.encode()).hexdigest()[:16]}.json"

    @property
    def notes(self) -> Notes:
        return Notes(self.folder / "regions")

    def is_writable(self) -> bool:
        return os.access(next(filter(os.path.exists, (self.folder, *self.folder.parents))), os.W_OK)

    def put(
        self,
        region_key: str,
        fingerprint: Fingerprint,
        entry: Entry,
        refutes: Callable[[Entry], bool] = lambda old: False,
    ) -> None:
        """Add an entry, and withdraw those that its search `refutes`.

        Those of other settings stay, so that two modes or two models do not undo each other's searches.
        """

        def with_entry(text: bytes | None) -> str:
            if record.is_newer(text):
                raise ValueError("a newer release of torch_kband wrote this entry")
            olds = record.decode(text, region_key, fingerprint)
            marked = (replace(old, withdrawn=True) if refutes(old) else old for old in olds)
            kept = [old for old in marked if _search(old) != _search(entry) or (old.withdrawn and old.text)]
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

    def _entries(self, region_key: str, fingerprint: Fingerprint) -> list[Entry]:
        with self._reporting("read"):
            text = database.read(self.folder, record.record_key(region_key, fingerprint))
        return record.decode(text, region_key, fingerprint)

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged settings table makes diskcache raise almost anything
            raise CacheError(f"cannot {action} the kernel cache in {self.folder}: {database.cause(error)}") from error


def _search(entry: Entry) -> tuple[object, ...]:
    """What a new entry replaces an old one by. Reply files grow from run to run, so all sets of them count as one."""
    llm = entry.llm and ((entry.consulted or {}).get("model", entry.llm), entry.budget_tokens, entry.budget_dollars)
    return entry.inductor_options, entry.budget_seconds, entry.thorough, llm
