"""A kernel for one region: from the cache, or else searched for and cached."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_kband.backend.evidence import collected
from torch_kband.backend.lookup import Lookup
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.shares import Share
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.notes import Note
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.card import card_of
from torch_kband.lower.schedule import RegionSpace
from torch_kband.measure.protocol import Task
from torch_kband.region.graph import Region
from torch_kband.search.brief import Brief
from torch_kband.settings import BUDGET_SECONDS, THOROUGH_BUDGET_SECONDS, Settings
from torch_kband.warning import KbandWarning

LEAST_SHARE = 0.02  # of the step's time, for a region to be worth an LLM's
LEAST_BUDGET = 0.25  # of the budgets, which the costliest region gets whole
_CAUSES = {"gate": Cause.FAILED_GATE, "slower": Cause.SLOWER, "llm": Cause.NOT_WRITTEN}


def give_up(settings: Settings, message: str, cause: BaseException | None = None) -> None:
    if settings.strict:
        raise RuntimeError(f"kband: {message} (KBAND_STRICT is set)") from cause
    warnings.warn(f"kband: {message}", KbandWarning, stacklevel=2)


@dataclass(frozen=True)
class Request:
    region: Region
    device: torch.device
    label: str
    real_inputs: Callable[[], Sequence[torch.Tensor] | None]  # costs a run of the graph so far
    settings: Settings
    inductor_options: dict[str, Any]
    share: Callable[[], Share]  # costs a measurement
    unlifted: str | None = None  # why it does not lift, where that is known already
    runs_eagerly: bool = False  # if it is kept

    def task(self, other_lengths: tuple[Region, ...] = ()) -> Task:
        options = tuple(self.inductor_options.items())
        return Task(self.region, self.device, self.real_inputs(), other_lengths, options, self.runs_eagerly)


def resolve(request: Request, report: RegionReport, note: Callable[[Exception], None]) -> Kernel:
    """Fills in the report, and raises `Kept` if there is no kernel. `note` takes the troubles that it gets past."""
    report.key = request.region.key[:16]
    entry = _Resolver(request, report, note).entry()
    fill_in(report, entry)
    assert entry.kernel is not None
    return entry.kernel


def fill_in(report: RegionReport, entry: Entry) -> None:
    """Raises `Kept` for a loss."""
    report.lowering, report.schedule, report.error = entry.lowering, entry.schedule, entry.error
    report.milliseconds, report.baseline_milliseconds = entry.milliseconds, entry.baseline_milliseconds
    report.baseline, report.trials, report.llm = entry.baseline, entry.trials, entry.consulted
    if evidence := collected():
        evidence.entries[report.key] = entry
    if entry.loss:
        raise Kept(_CAUSES[entry.loss.kind], entry.loss.text)


def is_cached(region: Region, device: torch.device, settings: Settings) -> bool:
    """Whether a search has ended for it, under any settings."""
    entries = Results(settings, region.key, fingerprint(device)).entries()  # `resolve` reports any fault
    return any(not entry.withdrawn for entry in entries)


class _Resolver:
    def __init__(self, request: Request, report: RegionReport, note: Callable[[Exception], None]) -> None:
        self.request, self.report, self.note = request, report, note
        self.store, self.key = Store(request.settings.cache_dir), (request.region.key, fingerprint(request.device))
        self.lookup = Lookup(request, report, note)

    def entry(self) -> Entry:
        request, settings, lookup = self.request, self.request.settings, self.lookup
        if request.region.own_kernel and any(spec.is_integer for spec in request.region.inputs):
            settings = _without_llm(settings)  # the gate cannot vary these, and a rewrite may be wrong for others
        if entry := lookup.stored(settings):
            return entry
        space, unlifted = self._derive()
        if settings.search and not request.region.own_kernel:  # a note holds no code
            self._note_region(unlifted)
        part = 1.0
        if settings.uses_llm and settings.search:
            share = self._share()
            if share.of_step < LEAST_SHARE:
                settings = _without_llm(settings)
                unlifted = unlifted and f"{unlifted}; at {share.of_step:.1%} of the step, it is not worth an LLM's time"
            else:
                part = max(share.of_largest, LEAST_BUDGET)
        no_writer = bool(unlifted) and not (settings.uses_llm and settings.search)
        # Where nothing new can be written, any kernel will do that has won this race.
        enough = replace(_without_llm(settings), budget_seconds=0.0, thorough=False) if no_writer else settings
        if entry := (no_writer and lookup.stored(enough)) or lookup.from_other_versions(enough, space):
            return entry
        if unlifted and no_writer and not self._was_written_elsewhere():
            raise Kept(Cause.NOT_LIFTED, unlifted)
        if not settings.search:
            raise lookup.miss()
        with lookup.results.lock():
            # Another process may have searched meanwhile.
            return lookup.stored(enough) or self._search(
                Brief(request.region, request.device, settings, unlifted, share=part), space
            )

    def _was_written_elsewhere(self) -> bool:
        entries = (entry for record in self.lookup.results.elsewhere() for entry in record.entries)
        return any(entry.text and not entry.withdrawn for entry in entries)

    def _derive(self) -> tuple[RegionSpace | None, str | None]:
        if self.request.region.own_kernel:
            return None, None
        from torch_kband.lower.derive import derive  # a warm start never loads the lowerings

        if self.request.unlifted:
            return None, self.request.unlifted
        try:
            return derive(self.request.region, card_of(self.request.device)), None
        except Unsupported as error:
            return None, str(error)

    def _share(self) -> Share:
        share = self.request.share()
        self.report.share = share.of_step
        return share

    def _note_region(self, unlifted: str | None) -> None:
        request, plain = self.request, bool | int | float | str | None
        options = {name: value for name, value in request.inductor_options.items() if isinstance(value, plain)}
        facts: dict[str, Any] = {"device": request.device.type, "precision": self.key[1].precision}
        facts["inductor_options"] = options
        if self.store.is_writable() and not self.store.notes.is_current(self.key[0], **facts):
            share = self._share().of_step
            self.store.notes.add(Note(request.region, line=request.label, share=share, unlifted=unlifted, **facts))

    def _search(self, brief: Brief, space: RegionSpace | None) -> Entry:
        from torch_kband.backend.searching import search_region

        return search_region(brief, space, self.request.label, self.request.task(), self.note)


def _without_llm(settings: Settings) -> Settings:
    seconds = min(settings.budget_seconds, THOROUGH_BUDGET_SECONDS if settings.thorough else BUDGET_SECONDS)
    return replace(settings, llm_model=None, llm_exchanges=None, budget_seconds=seconds)
