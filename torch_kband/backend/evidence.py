"""What a compile knows of each region beyond its report. It is kept only while somebody collects it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch_kband.cache.entry import Entry
from torch_kband.region.graph import Region


@dataclass
class Evidence:
    """By the keys in the report."""

    regions: dict[str | None, Region] = field(default_factory=dict)
    entries: dict[str | None, Entry] = field(default_factory=dict)


_collected: ContextVar[Evidence | None] = ContextVar("kband_evidence", default=None)


def collected() -> Evidence | None:
    return _collected.get()


@contextmanager
def collecting(evidence: Evidence | None) -> Iterator[None]:
    token = _collected.set(evidence)
    try:
        yield
    finally:
        _collected.reset(token)
