"""All that is known of one region on one GPU, from the cache and from the bundles of the settings."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from torch_kband.cache import choice
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.record import Record, canonical, record_key
from torch_kband.cache.store import CacheError, Store
from torch_kband.settings import Settings

if TYPE_CHECKING:
    from torch_kband.cache.bundles.bundle import Bundle

LOCK_SECONDS = 300.0  # on top of twice the search's budget
MOST_COMPARED = 200  # records of other regions, from the cache and from each bundle


class Results:
    """Nothing here raises. Faults go to `note`, and whatever can still be read is used."""

    def __init__(
        self,
        settings: Settings,
        region_key: str,
        fingerprint: Fingerprint,
        note: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        self.region_key, self.fingerprint = region_key, fingerprint
        self._settings, self._note, self._store = settings, note, Store(settings.cache_dir, note)
        self._seen: list[Entry] = []

    def entries(self) -> list[Entry]:
        """Under this very key, withdrawn ones too."""
        self._seen = _entries(self._cached(record_key(self.region_key, self.fingerprint)))
        return self._seen + choice.unrefuted(self._shipped_here(), self._seen)

    def elsewhere(self) -> list[Record]:
        """The region's records under other fingerprints, those of a like card first."""
        found = self._cached(self.region_key) + self._shipped(lambda bundle: bundle.records(self.region_key))
        others = (one for one in found if one.fingerprint != self.fingerprint)
        return sorted(others, key=lambda one: not one.fingerprint.is_like(self.fingerprint))

    def kernels(self) -> list[Entry]:
        """For a search to start from, whatever their settings: all from here, and each other GPU's fastest."""
        sound = ([x for x in one.entries if x.kernel and not x.withdrawn] for one in self.elsewhere())
        fastest = [min(entries, key=lambda entry: entry.time or 0.0) for entries in sound if entries]
        return [entry for entry in self.entries() if entry.kernel] + fastest

    def with_operations(self, operations: str) -> list[Record]:
        """Records of any region and GPU. This reads them all, so it is only for explaining a miss."""
        text = canonical({"operations": operations})[1:-1].encode()
        return self._cached("", text, MOST_COMPARED) + self._shipped(lambda x: x.mentioning(text, MOST_COMPARED))

    def lock(self) -> AbstractContextManager[bool]:
        return self._store.lock(self.region_key, self.fingerprint, LOCK_SECONDS + 2 * self._settings.budget_seconds)

    def put(self, entry: Entry, refutes: choice.Refutes = lambda old: False) -> tuple[Entry, bool]:
        """Add an entry and withdraw those that it `refutes`. Gives the entry to use, and whether the cache holds it.

        If the same search has ended elsewhere since `entries` was read, its result stands, so that both use one kernel.
        """
        standing, refuted = [entry], [old for old in self._shipped_here() if refutes(old)]

        def change(olds: Sequence[Entry]) -> Sequence[Entry]:
            new = (old for old in olds if old not in self._seen and not old.withdrawn and not refutes(old))
            same = choice.search_of(entry), entry.llm, entry.release
            standing[0] = next((old for old in new if (choice.search_of(old), old.llm, old.release) == same), entry)
            return choice.with_result([*olds, *(x for x in refuted if x not in olds)], standing[0], refutes)

        stored = self._change(change)
        return standing[0], stored

    def withdraw(self, entry: Entry) -> None:
        """Remember that a kernel from elsewhere is of no use here."""
        self._change(lambda olds: [*olds, replace(entry, withdrawn=True)])

    def _change(self, change: Callable[[Sequence[Entry]], Sequence[Entry]]) -> bool:
        try:
            self._store.change([(self.region_key, self.fingerprint, change)])
        except CacheError as error:
            self._note(error)
            return False
        return True

    def _cached(self, prefix: str, containing: bytes = b"", most: int | None = None) -> list[Record]:
        try:
            return self._store.records(prefix, containing, most)
        except CacheError as error:
            self._note(error)
            return []

    def _shipped_here(self) -> list[Entry]:
        return _entries(self._shipped(lambda bundle: bundle.records(record_key(self.region_key, self.fingerprint))))

    def _shipped(self, read: Callable[["Bundle"], list[Record]]) -> list[Record]:
        if not self._settings.bundles:
            return []
        from torch_kband.cache.bundles.errors import BundleError
        from torch_kband.cache.bundles.locations import kept_open

        found = []
        for location in self._settings.bundles:
            try:
                found += read(kept_open(location, self._settings.bundle_keys))
            except BundleError as error:
                self._note(error)
        return found


def _entries(records: Sequence[Record]) -> list[Entry]:
    return [entry for one in records for entry in one.entries]
