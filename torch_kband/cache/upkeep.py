"""Checking a whole cache, and removing from it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch_kband.cache import record
from torch_kband.cache.database import Row
from torch_kband.cache.record import Record
from torch_kband.cache.soundness import flaw_in
from torch_kband.cache.store import Store

_DAY_SECONDS = 24 * 3600


@dataclass
class Survey:
    records: list[Record] = field(default_factory=list)  # the sound ones
    flaws: dict[str, str] = field(default_factory=dict)  # by key
    damage: str | None = None  # of the database itself

    @property
    def problems(self) -> list[str]:
        return [*filter(None, [self.damage]), *(f"the record {key[:16]} {flaw}" for key, flaw in self.flaws.items())]


@dataclass(frozen=True)
class Selection:
    """Records that meet all the conditions that are given."""

    keys: Sequence[str] = ()  # their starts
    card: str | None = None  # a part of its name, in any letter case
    older_than_days: float | None = None

    def holds(self, one: Record, written: float = 0.0) -> bool:
        is_old = self.older_than_days is None or time.time() - written > self.older_than_days * _DAY_SECONDS
        is_named = not self.keys or one.key.startswith(tuple(self.keys))
        return is_old and is_named and (self.card or "").lower() in one.fingerprint.card.lower()


@dataclass
class Pruned:
    entries: int = 0
    damaged_records: int = 0
    damaged_database: bool = False


def survey(cache_dir: Path, thorough: bool = True) -> Survey:
    """Raises `CacheError`. `thorough` adds SQLite's own check, and the syntax check of every kernel."""
    found = Survey()
    for row in Store(cache_dir, lambda error: setattr(found, "damage", str(error))).rows(check=thorough):
        if isinstance(outcome := _examined(row.text, row.key, thorough), Record):
            found.records.append(outcome)
        else:
            found.flaws[row.key] = outcome
    return found


def prune(cache_dir: Path, selection: Selection | None, only_losses: bool = False, dry_run: bool = False) -> Pruned:
    """Remove what is damaged and what is selected, and repair the database. Raises `CacheError`."""
    pruned = Pruned()
    store = Store(cache_dir, lambda error: setattr(pruned, "damaged_database", True))
    rows, changes = store.rows(check=True), dict[str, str | None]()
    for row in rows:
        if not isinstance(one := _examined(row.text, row.key, True), Record):
            if not record.is_newer(row.text) or (selection and row.key.startswith(tuple(selection.keys))):
                changes[row.key] = None
                pruned.damaged_records += 1
        elif selection and selection.holds(one, row.written):
            kept = [entry for entry in one.entries if only_losses and entry.kernel]
            if len(kept) < len(one.entries):
                changes[row.key] = record.encode(replace(one, entries=kept)) if kept else None
                pruned.entries += len(one.entries) - len(kept)
    if (changes or pruned.damaged_database) and not dry_run:
        # The checks took too long to hold the lock for. What a search has written since then stays.
        judged = {_as_repaired(row) for row in rows if row.key in changes}
        store.rewrite(lambda now: {row.key: changes[row.key] for row in now if _as_repaired(row) in judged})
    return pruned


def _as_repaired(row: Row) -> tuple[str, str]:
    return row.key, row.text.decode(errors="replace")


def _examined(text: bytes, key: str, syntax: bool) -> Record | str:
    if (one := record.decode(text, key)) is None:
        return "is from a newer release of torch_kband" if record.is_newer(text) else "is damaged"
    return f"is unsound: {flaw}" if (flaw := flaw_in(one, syntax)) else one
