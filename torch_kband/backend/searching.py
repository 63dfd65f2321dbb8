"""One region's search, from its set-up to its entry in the cache. A warm start never imports this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from torch_kband.backend.dump import dump_search
from torch_kband.backend.inductor import load_compiler
from torch_kband.backend.seeding import seeded
from torch_kband.backend.subject import subject_of
from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.formula.errors import Unsupported
from torch_kband.garbage import collection_paused
from torch_kband.kernel.compiler import warm_up
from torch_kband.lower.derive import derive
from torch_kband.lower.schedule import RegionSpace
from torch_kband.measure.client import PATIENT_BASELINE_SECONDS, Gate
from torch_kband.measure.protocol import Task, Verdict
from torch_kband.region.graph import Region
from torch_kband.region.resize import resized
from torch_kband.search.bandit import POLICIES
from torch_kband.search.brief import Brief
from torch_kband.search.clusters import load_k_means
from torch_kband.search.consultation import Consulted
from torch_kband.search.families import Family
from torch_kband.search.journal import Journal
from torch_kband.search.llm.exchanges import effort
from torch_kband.search.priors import Priors
from torch_kband.search.run import Outcome, search
from torch_kband.search.summary import summary_of
from torch_kband.search.turns import Refused, family_of

# One spans many tiles and one barely more than a tile. Neither is a multiple of a tile size.
_RAGGED_LENGTHS = (1091, 65)


class LlmTrouble(Exception):
    """The LLM's part of a search did not work. The search still has a result."""


def other_lengths(space: RegionSpace, device: torch.device) -> tuple[Region, ...]:
    """The region at ragged lengths, where the same kernel is derived for it."""
    schedule, found = space.starts()[0], []
    inner = space.inner_schedules(schedule)  # their guesses follow the length, but any of them serves every length
    own = space.build_alike(schedule, inner)
    for length in [length for length in _RAGGED_LENGTHS if length < space.length] or [space.length + 3]:
        try:
            other = resized(space.region, space.stretched(length), device)
            if other and derive(other).build_alike(schedule, inner) == own:
                found.append(other)
        except Unsupported:
            continue
    return tuple(found)


def task_for(task: Task, space: RegionSpace | None) -> Task:
    if space is None:
        return task
    return replace(
        task, other_lengths=other_lengths(space, task.device), is_close=space.starts()[0].lowering == "tiled"
    )


def pass_label(region: Region, label: str) -> str:
    return f"backward pass of {label}" if region.gradient else label


def search_region(
    brief: Brief,
    space: RegionSpace | None,
    label: str,
    task: Task,
    note: Callable[[Exception], None],
) -> Entry:
    region, device, settings = brief.region, brief.device, brief.settings
    task = task_for(task, space)
    brief = replace(brief, other_lengths=task.other_lengths)
    store, key = Store(settings.cache_dir), (region.key, fingerprint(device))
    journal, llm = Journal(store.journal_path(*key)), effort(settings, region.key)
    results = Results(settings, *key, note)
    known = list(_written_before(earlier := results.kernels(), brief))
    # A derived kernel beats Inductor and eager alike by far. A written one may fall between them.
    patience = PATIENT_BASELINE_SECONDS if settings.uses_llm or known else None
    with Gate(task, baseline_seconds=patience, meanwhile=partial(_load_libraries, settings.budget_seconds > 0)) as gate:
        if region.own_kernel:
            known.insert(0, start := family_of(region.own_kernel.text, "the op's own", brief))
            start.tuned = start.from_dict(gate.own_setting())
        outcome = search(
            space and seeded(space, earlier),
            gate,
            budget_seconds=settings.budget_seconds * brief.share,
            device=device,
            label=pass_label(region, label),
            thorough=settings.thorough,
            policy=POLICIES[settings.policy],
            brief=brief if settings.uses_llm else None,
            known=known,
            journal=journal,
            priors=Priors(store.priors_path(key[1], bool(region.gradient))),
            profile=settings.profiler,
        )
    if settings.dump_dir:
        with suppress(OSError):  # the rest of the dump meets the same error, and reports it
            dump_search(settings.dump_dir, region, outcome)
    consulted = outcome.consulted
    for trouble in consulted.troubles if consulted else ():
        note(LlmTrouble(f"{trouble}. The best kernel so far is used"))
    entry = replace(
        entry_of(outcome, dict(task.inductor_options), lifted=bool(space or region.own_kernel)),
        budget_seconds=settings.budget_seconds,
        thorough=settings.thorough,
        llm=llm if consulted is None or consulted.finished else None,  # in the interpreter, it may not be needed
        budget_tokens=settings.budget_tokens if llm else 0,
        budget_dollars=settings.budget_dollars if llm else None,
        consulted=_plain(consulted, settings.llm_model) if consulted else None,
    )

    def refutes(old: Entry) -> bool:
        lost = outcome.finalist.kernel if outcome.finalist and outcome.slower else None
        same_race = old.inductor_options == entry.inductor_options
        return old.kernel is not None and (old.kernel in outcome.refuted or (old.kernel == lost and same_race))

    entry, stored = results.put(replace(entry, subject=subject_of(region, label)), refutes)
    if stored and ((consulted.finished and not consulted.waiting) if consulted else not journal.holds_replies):
        journal.finish()
    return entry


def _load_libraries(has_rounds: bool) -> None:
    """The rounds and the rest of the graph need them, and the first trials wait for the workers anyway."""
    with collection_paused():
        if has_rounds:
            load_k_means()
        load_compiler()
        warm_up()


def entry_of(outcome: Outcome, inductor_options: dict[str, Any], lifted: bool) -> Entry:
    verdict, finalist = outcome.verdict or Verdict(), outcome.finalist
    trials = (attempt.trial for attempt in outcome.history if attempt.candidate is finalist)
    return Entry(
        kernel=outcome.kernel,
        schedule=finalist.family.to_dict(finalist.setting) if finalist else None,
        lowering=finalist.lowering if finalist else None,
        loss=None if outcome.kernel else _loss(outcome, verdict, lifted),
        error=verdict.error,
        milliseconds=verdict.milliseconds,
        baseline_milliseconds=verdict.baseline_milliseconds,
        baseline=verdict.baseline,
        inductor_options=inductor_options,
        trials=len(outcome.history),
        gpu_milliseconds=next((trial.milliseconds for trial in trials), None),
        text=finalist.family.text if finalist and outcome.kernel else None,
        search=summary_of(outcome).to_dict(),
    )


def _loss(outcome: Outcome, verdict: Verdict, lifted: bool) -> Loss:
    if outcome.slower:
        times = f"{verdict.milliseconds:.3g} ms against {verdict.baseline_milliseconds:.3g} ms"
        margin = f", and a gain under {verdict.least_gain:.0%} may be noise" if verdict.least_gain else ""
        return Loss("slower", f"the best kernel takes {times} for {verdict.baseline}{margin}")
    if lifted or outcome.consulted is None:
        return Loss("gate", next(iter(outcome.faults), "no kernel was tried"))
    consulted = outcome.consulted
    faults = [turn["fault"] for turn in consulted.turns if turn["fault"]] + list(outcome.faults)
    if consulted.waiting:
        return Loss("llm", f"{consulted.waiting} of its prompt files await a reply")
    if faults:
        return Loss("llm", f"no reply passed the gate; the last: {faults[-1]}")
    return Loss("llm", next(iter(consulted.troubles), consulted.ending))


def _written_before(entries: Sequence[Entry], brief: Brief) -> Iterator[Family]:
    """A new search starts from what was written for earlier ones, so that it never ends with less."""
    for number, entry in enumerate({entry.kernel: entry for entry in entries if entry.text}.values()):
        with suppress(Refused, TypeError):  # another release may have other rules, or other schedules
            family = family_of(entry.text or "", f"cached-{number}", brief)
            family.tuned = family.from_dict(entry.schedule) if entry.schedule else None
            yield family


def _plain(consulted: Consulted, model: str | None) -> dict[str, Any]:
    return {
        "model": model,
        **asdict(consulted.usage),
        "waiting": consulted.waiting,
        "baseline_milliseconds": consulted.baseline_milliseconds,
        "turns": consulted.turns,
        "skills": consulted.skills,
    }
