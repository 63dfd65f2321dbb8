"""Which way the regions take to the cache: searched here, spread over devices, or only compiled for a target."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from torch_kband.backend.report import RegionReport, Report, passes_of
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.bundles.locations import kept_open
from torch_kband.cache.captured import Captured, make_folder, read_captured
from torch_kband.cache.fingerprint import Fingerprint, fingerprint
from torch_kband.cache.record import Record
from torch_kband.cache.store import CacheError, Store
from torch_kband.offline.calls import Calls
from torch_kband.offline.cluster import cluster_seats
from torch_kband.offline.local import LocalSeat, local_devices
from torch_kband.offline.region_search import search_captured, settings_for
from torch_kband.offline.sizes import BadInput
from torch_kband.offline.spread import are_alike, in_turn, spread, tell
from torch_kband.offline.targets import Target, compile_for
from torch_kband.settings import read_settings

CompileOptions = Mapping[str, Any] | None


def check_cache(options: CompileOptions = None) -> None:
    """Raises `CacheError`: a search whose result cannot be kept is of no use here."""
    if not (store := Store(read_settings(None, options)[0].cache_dir)).is_writable():
        raise CacheError(f"cannot write the kernel cache in {store.folder}")


def unstored(report: Report, started: float) -> list[str]:
    """The searches whose results did not reach the cache, as on a full disk. A compile only warns of that."""
    store = Store(read_settings()[0].cache_dir, lambda damage: None)
    searched = (x for x in passes_of(report) if x.trials and not x.cached)
    # An older record is that of other settings, or of another card.
    lost = (x for x in searched if all(row.written < started for row in store.rows(x.key or "")))
    return [f"the result for {x.short_line} is not in {store.folder}" for x in lost]


def with_shipped(report: Report, options: CompileOptions = None) -> Report:
    """Copies the bundles' records of its regions into the cache, or an export would lack them. Raises `CacheError`."""
    settings, keys = read_settings(None, options)[0], {x.key for x in passes_of(report) if x.key and x.cached}
    records: list[Record] = []
    for location in settings.bundles if keys else ():
        for key in keys:
            with suppress(BundleError):  # then it answered nothing
                records += kept_open(location, settings.bundle_keys).records(key)
    if records:
        Store(settings.cache_dir).merge(records)
    return report


def capture(calls: Calls, folder: Path, mode: str | None = None, options: CompileOptions = None) -> Report:
    make_folder(folder)
    capturing = {**(options or {}), "capture_dir": folder, "fallback": "eager"}
    return calls(lambda call: call.report(mode, **capturing))


def precompile_here(calls: Calls, mode: str | None = None, options: CompileOptions = None) -> Report:
    """Ends with an ordinary compile, which searches whatever is left and has the last word on each region."""
    settings = read_settings(mode, options)[0]
    if settings.capture_dir:
        return capture(calls, settings.capture_dir, mode, options)
    check_cache(options)
    # The other GPUs of a distributed job belong to its other ranks.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    if is_alone and len(local_devices("cpu" if settings.interpret else "cuda")) > 1:
        try:
            regions = captured_regions(calls, mode, options)[0]
            regions = [x for x in regions if settings.uses_llm or not x.unlifted]
            if len(regions) > 1:
                search_regions(regions, options=options)
        except Exception as error:  # as when eager needs more memory than a kernel will
            tell(f"one GPU will search it all: {type(error).__name__}: {error!s:.300}")
    searching = {**(options or {}), "search": True}
    return with_shipped(calls(lambda call: call.report(mode, **searching)), options)


def precompile_elsewhere(calls: Calls, mode: str | None, target: Target | None, address: str | None) -> Report:
    regions, report = captured_regions(calls, mode)
    keys = {captured.key[:16] for captured in regions}
    passed_over = [region for region in report.regions if region.key not in keys]
    passed_over += [x for region in report.regions if (x := region.backward) and x.key not in keys]
    return with_shipped(Report(search_regions(regions, target, address) + passed_over, report.advice))


def captured_regions(calls: Calls, mode: str | None, options: CompileOptions = None) -> tuple[list[Captured], Report]:
    with tempfile.TemporaryDirectory(prefix="kband-capture-") as folder:
        report = capture(calls, Path(folder), mode, options)
        torch.cuda.empty_cache()  # other processes will search on this GPU
        return read_captured(Path(folder)), report


def search_regions(
    regions: Sequence[Captured],
    target: Target | None = None,
    address: str | None = None,
    options: CompileOptions = None,
) -> list[RegionReport]:
    """Raises `BadInput` if there is nothing to search them on. `options` apply to this machine's devices."""
    if not regions:
        return []
    kind, *others = {captured.device for captured in regions}
    if others or (target and kind == "cpu"):
        raise BadInput("regions that were captured under KBAND_INTERPRET are for the interpreter, not for a GPU")
    devices = local_devices(kind)
    own = [found for found in map(fingerprint, devices) if target is None or target.matches(found)]
    if address:
        return _on_cluster(regions, address, kind, target, own[0] if own else None)
    if not own and target:
        return in_turn(regions, lambda captured: compile_for(captured, target))
    if not own:
        raise BadInput("these regions are for a GPU, and torch sees none; see --target and --ray")
    devices = [device for device in devices if fingerprint(device) == own[0]][: len(regions)]
    if len(devices) == 1:
        return in_turn(regions, lambda captured: search_captured(captured, devices[0], settings_for(captured, options)))
    tell(f"searching {len(regions)} regions on {len(devices)} of {own[0].card}")
    with ExitStack() as stack:
        seats = []
        for device in devices:
            seats.append(seat := LocalSeat(device, options))
            stack.callback(seat.close)
        return spread(regions, seats)


def chosen_card(found: Sequence[Fingerprint], target: Target | None, own: Fingerprint | None) -> Fingerprint:
    """The one fingerprint that everything is timed under: this machine's, else the commonest of the target's."""
    there = "; ".join(sorted(set(map(_described, found)))) or "no free device"
    suitable = [one for one in found if (are_alike(one, own) if own else target is None or target.matches(one))]
    if not suitable:
        wanted = _described(own) if own else target or "a GPU"
        raise BadInput(f"the kernels are for {wanted}, and the cluster has {there}")
    if target is None and len({one.card for one in suitable}) > 1:
        raise BadInput(f"the cluster has {there}; choose with --target")
    return Counter(sorted(suitable, key=repr)).most_common(1)[0][0]


def _on_cluster(
    regions: Sequence[Captured], address: str, kind: str, target: Target | None, own: Fingerprint | None
) -> list[RegionReport]:
    with cluster_seats(address, kind) as seats:
        card = chosen_card([seat.fingerprint for seat in seats], target, own)
        chosen = [seat for seat in seats if are_alike(seat.fingerprint, card)]
        for seat in (seat for seat in seats if seat not in chosen):
            tell(f"{seat.name} is left out: it has {_described(seat.fingerprint)}")
            seat.close()
        tell(f"searching {len(regions)} regions on {len(chosen)} of {_described(card)}")
        return spread(regions, chosen)


def _described(found: Fingerprint) -> str:
    return f"{found.card} with driver {found.driver}, torch {found.torch} and Triton {found.triton}"
