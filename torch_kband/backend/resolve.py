"""A kernel for one region: from the cache, or else derived, searched and cached."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from torch_kband.backend.dump import dump_search
from torch_kband.backend.report import Cause, Kept
from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.store import CacheError, Store
from torch_kband.formula.errors import Unsupported
from torch_kband.lower.space import DerivedSpace
from torch_kband.measure.protocol import Task, Verdict
from torch_kband.region.graph import Region
from torch_kband.region.resize import resized
from torch_kband.settings import Settings

# One spans many tiles and one barely more than a tile. Neither is a multiple of a tile size.
_RAGGED_LENGTHS = (1091, 65)


class KbandWarning(UserWarning):
    """kband could not do its part, and the model runs without it."""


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


def resolve(request: Request, on_cache_error: Callable[[CacheError], None]) -> tuple[Entry, bool]:
    """The search's result, and whether it came from the cache. Raises `Kept` if no search can run."""
    settings, store = request.settings, Store(request.settings.cache_dir)
    key = request.region.key, fingerprint(request.device)

    def look_up() -> Entry | None:
        try:
            return store.get(*key, settings, request.inductor_options)
        except CacheError as error:
            on_cache_error(error)
            return None

    if entry := look_up():
        return entry, True
    try:
        space = DerivedSpace(request.region)
    except Unsupported as error:
        raise Kept(Cause.NOT_LIFTED, str(error)) from None
    if not settings.search:
        raise Kept(Cause.NOT_CACHED, "KBAND_SEARCH is off")
    with store.lock(*key, wait_seconds=300 + 2 * settings.budget_seconds):
        if entry := look_up():  # another process may have searched meanwhile
            return entry, True
        entry = _search(request, space)
        try:
            store.put(*key, entry)
        except CacheError as error:
            on_cache_error(error)
    return entry, False


def other_lengths(space: DerivedSpace, device: torch.device) -> tuple[Region, ...]:
    """The region at ragged lengths, where the same kernel is derived for it."""
    rows, schedule = space.shape.row.extent, space.starts()[0]
    columns = {sweep.column.extent for sweep in space.shape.sweeps} - {rows}
    found = []
    for length in [length for length in _RAGGED_LENGTHS if length < rows] or [rows + 3]:
        lengths = {rows: length} | {extent: length + (7 if extent > rows else -2) for extent in columns}
        try:
            other = resized(space.region, lengths, device)
            if other and DerivedSpace(other).build(schedule) == space.build(schedule):
                found.append(other)
        except Unsupported:
            continue
    return tuple(found)


def _search(request: Request, space: DerivedSpace) -> Entry:
    # Imported here: a warm start needs neither.
    from torch_kband.measure.client import Gate
    from torch_kband.search.run import search

    settings, device, options = request.settings, request.device, tuple(request.inductor_options.items())
    real_inputs = request.real_inputs()
    task = Task(request.region, device, real_inputs, other_lengths(space, device), options)
    with Gate(task) as gate:
        outcome = search(
            space,
            gate,
            budget_seconds=settings.budget_seconds,
            device=device,
            label=request.label,
            thorough=settings.thorough,
        )
    if settings.dump_dir:
        with suppress(OSError):  # the rest of the dump meets the same error, and reports it
            dump_search(settings.dump_dir, request.region, outcome)
    verdict, schedule, loss = outcome.verdict or Verdict(), outcome.finalist and outcome.finalist.setting, None
    if outcome.slower:
        times = f"{verdict.milliseconds:.3g} ms against {verdict.baseline_milliseconds:.3g} ms"
        loss = Loss("slower", f"the best kernel takes {times} for {verdict.baseline}")
    elif outcome.kernel is None:
        loss = Loss("gate", next(iter(outcome.faults), "no kernel was tried"))
    return Entry(
        kernel=outcome.kernel,
        schedule=asdict(schedule) if schedule else None,
        lowering=schedule.lowering if schedule else None,
        loss=loss,
        error=verdict.error,
        milliseconds=verdict.milliseconds,
        baseline_milliseconds=verdict.baseline_milliseconds,
        baseline=verdict.baseline,
        inductor_options=options,
        budget_seconds=settings.budget_seconds,
        thorough=settings.thorough,
        trials=len(outcome.history),
    )
