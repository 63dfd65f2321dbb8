"""A person or a coding agent in the LLM's place: the task for a noted region, and the gate for their answer."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from torch_kband.backend.searching import entry_of, other_lengths
from torch_kband.backend.subject import subject_of
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.notes import Note
from torch_kband.cache.store import Store
from torch_kband.formula.errors import Unsupported
from torch_kband.lower.derive import derive
from torch_kband.measure.client import PATIENT_BASELINE_SECONDS, Gate
from torch_kband.measure.protocol import Task, Verdict
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.brief import Brief
from torch_kband.search.digest import digest
from torch_kband.search.families import Derived
from torch_kband.search.prompts import Prompts
from torch_kband.search.roofline import estimate_peaks
from torch_kband.search.run import Outcome, search
from torch_kband.search.signatures import Signatures
from torch_kband.search.skills.learning import PICKED, recalled
from torch_kband.search.techniques.pack import pack_for
from torch_kband.search.turns import Refused, family_of
from torch_kband.settings import Settings

SUBMITTED = "submitted"
TUNING_SECONDS = 60.0


@dataclass(frozen=True)
class Submission:
    verdict: Verdict
    digest: str | None = None
    setting: dict[str, object] | None = None
    gpu_milliseconds: float | None = None
    rival_milliseconds: float | None = None  # GPU time of the kernel in the cache
    cached: bool = False


class Bench:
    """Raises `GateError`, `CacheError` or `PackError` where it cannot work."""

    def __init__(self, note: Note, settings: Settings) -> None:
        self._note, self._store, device = note, Store(settings.cache_dir), torch.device(note.device)
        self._key = note.region.key, replace(fingerprint(device), precision=note.precision)
        self._space = None
        if not note.unlifted:
            with suppress(Unsupported):
                self._space = derive(note.region)
        lengths = other_lengths(self._space, device) if self._space else ()
        self._brief = Brief(note.region, device, settings, note.unlifted, lengths)

    def task(self, strategy: str) -> str:
        brief, settings = self._brief, self._brief.settings
        pack = pack_for(brief.device, settings.packs) if settings.techniques else None
        skills = recalled(brief)[:PICKED]
        with self._gate() as gate:
            current, signatures = self._current(gate), self._signatures(gate)
            prompts = Prompts(brief, pack, gate.baseline(), signatures)
            if current is None:
                return prompts.first(skills, [])
            signatures.profile([current], urgent=True)
            return prompts.rewrite(current, strategy, skills, [])

    def submit(self, code: str) -> Submission:
        try:
            family = family_of(code, SUBMITTED, self._brief)
        except Refused as refusal:
            return Submission(Verdict(str(refusal)))
        device = self._brief.device
        with self._gate() as gate:
            outcome = search(
                None, gate, budget_seconds=TUNING_SECONDS, device=device, label=self._note.line, known=[family]
            )
            if outcome.verdict is None or outcome.verdict.fault:
                return Submission(Verdict(outcome.faults[0]))
            best = next(attempt for attempt in outcome.history if attempt.candidate is outcome.finalist)
            signatures, cached = self._signatures(gate), self._cached()
            signatures.profile([best], urgent=True)
            rival = None
            if cached and cached.kernel and best.timed:
                # The cache chooses by the time that it holds, so a winner must beat that too.
                rival = min(
                    filter(None, [gate.check(cached.kernel).milliseconds, cached.gpu_milliseconds]), default=None
                )
        wins = outcome.verdict.wins and (rival is None or best.milliseconds < rival)
        if wins:
            self._keep(outcome)
        setting = family.to_dict(best.setting)
        return Submission(outcome.verdict, digest(best, signatures), setting, best.trial.milliseconds, rival, wins)

    def _keep(self, outcome: Outcome) -> None:
        entry = entry_of(outcome, self._note.inductor_options, lifted=self._space is not None)
        self._store.put(
            *self._key, replace(entry, llm=SUBMITTED, subject=subject_of(self._note.region, self._note.line))
        )

    def _cached(self) -> Entry | None:
        any_search = Settings(budget_seconds=0.0)
        return self._store.get(*self._key, any_search, self._note.inductor_options)

    def _current(self, gate: Gate) -> Attempt | None:
        """The kernel to improve: the cached one, else the compiler's first guess."""
        entry, own = self._cached(), self._space and Derived(self._space)
        with suppress(Refused):
            if family := family_of(entry.text, "cached", self._brief) if entry and entry.text else own:
                setting = (
                    family.from_dict(entry.schedule)
                    if entry and entry.schedule and entry.kernel
                    else family.starts()[0]
                )
                kernel = family.build(setting)
                [trial] = gate.trials([kernel], math.inf)
                if trial and trial.fault is None:
                    return Attempt(Candidate(family, setting, kernel), trial)
        return None

    def _signatures(self, gate: Gate) -> Signatures:
        profiles = self._brief.settings.profiler and self._brief.device.type == "cuda"
        return Signatures(estimate_peaks(self._brief.device), gate if profiles else None, math.inf)

    def _gate(self) -> Gate:
        brief, options = self._brief, tuple(self._note.inductor_options.items())
        task = Task(brief.region, brief.device, None, brief.other_lengths, options)
        return Gate(task, baseline_seconds=PATIENT_BASELINE_SECONDS)
