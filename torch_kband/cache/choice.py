"""Among the entries of one record: which one a compile uses, and which stay when others join them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from torch_kband.cache.entry import Entry, Options, current_release
from torch_kband.cache.record import canonical
from torch_kband.settings import Settings

Refutes = Callable[[Entry], bool]


def best(entries: Sequence[Entry], settings: Settings, options: Options = (), llm: str | None = None) -> Entry | None:
    """Of those that answer a compile with these settings and Inductor options."""
    entries = [entry for entry in entries if not entry.withdrawn]

    def is_written_winner(entry: Entry) -> bool:
        """A search without an LLM cannot find it again, however long it runs."""
        return entry.text is not None and entry.settles(0.0, False, options)

    def rank(entry: Entry) -> tuple[bool, bool, float]:
        fits = entry.settles(settings.budget_seconds, settings.thorough, options) or is_written_winner(entry)
        return not fits, entry.kernel is None, entry.time or 0.0

    answers = [entry for entry in entries if entry.answers(settings, options, llm)]
    return min([*filter(is_written_winner, reversed(entries)), *answers], key=rank) if answers else None


def with_result(olds: Sequence[Entry], entry: Entry, refutes: Refutes = lambda old: False) -> list[Entry]:
    """Those of other settings stay, so that two modes or two models do not undo each other's searches."""
    marked = (replace(old, withdrawn=True) if refutes(old) else old for old in olds)
    return [*(old for old in marked if old.withdrawn or search_of(old) != search_of(entry)), entry]


def merged(own: Sequence[Entry], others: Sequence[Entry]) -> list[Entry]:
    """The faster kernel of each kind of search, whichever side it comes from."""
    winners: dict[str, Entry] = {}
    for entry in unrefuted([*own, *others], own):
        rival = winners.setdefault(search_of(entry), entry)
        if rival != entry and _merit(entry) < _merit(rival):
            winners[search_of(entry)] = entry
    return [*(entry for entry in own if entry.withdrawn), *winners.values()] if others else list(own)


def unrefuted(entries: Sequence[Entry], own: Sequence[Entry]) -> list[Entry]:
    """A kernel that was withdrawn here does not come back from elsewhere."""
    refuted = [(entry.kernel, entry.inductor_options) for entry in own if entry.withdrawn]
    return [x for x in entries if not x.withdrawn and (x in own or (x.kernel, x.inductor_options) not in refuted)]


def search_of(entry: Entry) -> str:
    """What one entry replaces another by. Reply files grow from run to run, so all sets of them count as one."""
    dollars = None if entry.budget_dollars is None else float(entry.budget_dollars)
    llm = entry.llm and ((entry.consulted or {}).get("model", entry.llm), entry.budget_tokens, dollars)
    return canonical([entry.inductor_options, float(entry.budget_seconds), entry.thorough, llm])


def _merit(entry: Entry) -> tuple[bool, float, bool, str]:
    """Less is better. No two entries tie, so the order of merging does not matter."""
    time = (entry.time or math.inf) if entry.kernel else math.inf
    return entry.kernel is None, time, entry.release != current_release(), canonical(asdict(entry))
