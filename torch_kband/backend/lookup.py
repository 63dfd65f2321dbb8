"""Every way to a region's result short of a search: the cache, the bundles, and results from other versions."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.subject import subject_of
from torch_kband.cache import choice
from torch_kband.cache.entry import Entry, Options
from torch_kband.cache.fingerprint import Fingerprint, fingerprint
from torch_kband.cache.misses import explain_miss
from torch_kband.cache.results import Results
from torch_kband.kernel import sized
from torch_kband.lower.schedule import RegionSpace
from torch_kband.region.family import Family
from torch_kband.search.llm.exchanges import effort, region_folder
from torch_kband.settings import Settings

if TYPE_CHECKING:
    from torch_kband.backend.resolve import Request

MOST_VERIFIED = 3


def usable_entry(
    entries: list[Entry], settings: Settings, key: str, inductor_options: Options, is_family: bool
) -> Entry | None:
    """The one that spares a compile its search."""
    llm = None if is_family else effort(settings, key)
    known = [entry for entry in entries if (entry.sized or {}).get("format", sized.FORMAT) == sized.FORMAT]
    entry = choice.best(known, settings, inductor_options, llm)
    if entry is None or (entry.loss and entry.loss.kind == "llm" and not settings.uses_llm):
        return None
    folder = settings.llm_exchanges and region_folder(settings.llm_exchanges, key)
    if settings.search and folder and (entry.consulted or {}).get("waiting") and not folder.exists():
        return None  # its prompts were written to another folder
    return entry


class Lookup:
    """For the request's region, or for `family`. A result that it finds marks the report as cached."""

    def __init__(
        self, request: "Request", report: RegionReport, note: Callable[[Exception], None], family: Family | None = None
    ) -> None:
        self._request, self._report, self._family = request, report, family
        self.results = Results(request.settings, (family or request.region).key, fingerprint(request.device), note)
        self._refusal: str | None = None

    def stored(self, settings: Settings) -> Entry | None:
        return self._found(self._best(self.results.entries(), settings))

    def from_other_versions(self, settings: Settings, space: RegionSpace | None = None) -> Entry | None:
        """A result from this card under another driver, torch, Triton or gate. A kernel passes the gate again first."""
        offers = self._offers(settings)
        if not any(entry.kernel for _, entry in offers):
            # Leaving a region to Inductor needs no check. Another Triton may well cure a fault, though.
            losses = (
                entry for _, entry in offers if entry.loss and (entry.loss.kind == "slower" or not settings.search)
            )
            return self._found(next(losses, None))
        with self.results.lock():
            return self.stored(settings) or self._found(self._verified(settings, space))

    def keep(self, entry: Entry) -> Entry:
        """Store a search's result. Gives the entry to use."""
        return self.results.put(replace(entry, subject=self._subject()))[0]

    def miss(self) -> Kept:
        why = explain_miss(self.results, self._subject()) + (f": {self._refusal}" if self._refusal else "")
        return Kept(Cause.NOT_CACHED, f"KBAND_SEARCH is off, and {why}")

    def _verified(self, settings: Settings, space: RegionSpace | None) -> Entry | None:
        from torch_kband.backend.reuse import verified_again  # a warm start never loads the gate

        kernels = {entry.kernel: (origin, entry) for origin, entry in self._offers(settings) if entry.kernel}
        ranked = sorted(kernels.values(), key=lambda offer: (offer[0].is_unmeasured, offer[1].time or 0.0))
        for origin, old in ranked[:MOST_VERIFIED]:
            if isinstance(new := verified_again(old, self._request, space, self._family), Entry):
                return self.keep(replace(new, searched_on=old.searched_on or asdict(origin)))
            self._refusal = new
            self.results.withdraw(old)
        return None

    def _offers(self, settings: Settings) -> list[tuple[Fingerprint, Entry]]:
        like = [one for one in self.results.elsewhere() if one.fingerprint.is_like(self.results.fingerprint)]
        own = self.results.entries() if like else []
        bests = ((one.fingerprint, self._best(choice.unrefuted(one.entries, own), settings)) for one in like)
        return [(origin, entry) for origin, entry in bests if entry]

    def _best(self, entries: list[Entry], settings: Settings) -> Entry | None:
        options = self._request.inductor_options
        return usable_entry(entries, settings, self.results.region_key, options, self._family is not None)

    def _found(self, entry: Entry | None) -> Entry | None:
        self._report.cached |= entry is not None
        return entry

    def _subject(self) -> dict[str, str]:
        return subject_of(self._request.region, self._request.label, self._family)
