"""Seats on the machines of a Ray cluster. They share no files: regions go out and records come back as text."""

import logging
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from torch_kband.backend.lookup import usable_entry
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import fill_in
from torch_kband.cache import choice, record
from torch_kband.cache.captured import Captured
from torch_kband.cache.entry import Entry, current_release
from torch_kband.cache.fingerprint import Fingerprint, fingerprint
from torch_kband.cache.results import Results
from torch_kband.cache.soundness import flaw_in
from torch_kband.cache.store import CacheError, Store
from torch_kband.offline.region_search import reported, search_captured, settings_for
from torch_kband.offline.sizes import BadInput
from torch_kband.offline.spread import Lost, tell
from torch_kband.settings import Settings, read_settings

CONNECT_SECONDS = 10.0
START_SECONDS = 120.0
# Each node has its own: they are its files, or its secret.
_OF_THE_NODE = ("llm_api_key", "llm_base_url", "llm_exchanges", "skills_dir", "packs", "dump_dir")

Texts = dict[str, str]  # records by key


class Searcher:
    """What runs on a node, with one GPU to itself."""

    def __init__(self, kind: str) -> None:
        self._device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")

    def describe(self) -> tuple[dict[str, Any], str]:
        return asdict(fingerprint(self._device)), current_release()

    def search(self, text: str, settings: Settings, known: Texts) -> tuple[dict[str, Any], Texts]:
        captured, own = Captured.from_text(text), read_settings()[0]
        with tempfile.TemporaryDirectory(prefix="kband-node-") as folder:
            store = Store(Path(folder))
            store.change([(x.region, x.fingerprint, partial(_joined, x.entries)) for x in _decoded(known)])
            settings = replace(settings, cache_dir=Path(folder), **{name: getattr(own, name) for name in _OF_THE_NODE})
            report = search_captured(captured, self._device, settings)
            here = replace(fingerprint(self._device), precision=captured.precision)
            return asdict(report), _encoded(store.records(record.record_key(captured.key, here)))


class RaySeat:
    def __init__(self, name: str, actor: Any, found: Fingerprint) -> None:
        self.name, self.fingerprint, self._actor = name, found, actor

    def search(self, captured: Captured) -> RegionReport:
        import ray

        settings = settings_for(captured)
        results = Results(settings, captured.key, replace(self.fingerprint, precision=captured.precision))
        entries = results.entries()
        if entry := usable_entry(entries, settings, captured.key, captured.inductor_options, bool(captured.table)):

            def cached(report: RegionReport) -> None:
                report.cached = True
                fill_in(report, entry)
                report.status, report.source = "replaced", entry.kernel.source if entry.kernel else None

            return reported(captured, cached)
        known = _encoded([*results.elsewhere(), record.Record(captured.key, results.fingerprint, entries)])
        sent = replace(settings, bundles=(), **{name: getattr(Settings(), name) for name in _OF_THE_NODE})
        try:
            facts, texts = ray.get(self._actor.search.remote(captured.to_text(), sent, known))
        except ray.exceptions.RayError as error:
            raise Lost(_last_words(error)) from None
        report = RegionReport(**facts)
        if fault := _keep(texts, record.record_key(captured.key, results.fingerprint), settings):
            report.status, report.reason = "kept", str(Kept(Cause.FAULT, fault))
        return report

    def close(self) -> None:
        import ray

        ray.kill(self._actor)


@contextmanager
def cluster_seats(address: str, kind: str) -> Iterator[list[RaySeat]]:
    """One for each free GPU, or for the interpreter one for each node. Raises `BadInput`."""
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise BadInput(f"cannot join the Ray cluster at {address}: {_last_words(error)}") from None
    try:
        yield _seats(kind)
    finally:
        ray.shutdown()


def check_address(address: str) -> None:
    """Raises `BadInput` at once, where Ray would try for minutes, or start a cluster of its own."""
    try:
        import ray  # noqa: F401
    except ImportError:
        raise BadInput("--ray needs Ray: pip install 'torch-kband[ray]'") from None
    if address == "auto":
        return
    host = port = None
    with suppress(ValueError):
        url = urlsplit(address if address.startswith("ray://") else f"//{address}")
        host, port = url.hostname, url.port
    if not (host and port):
        raise BadInput(f"{address!r} is no Ray address; write HOST:PORT, ray://HOST:PORT or auto")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"no Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error})") from None


def _seats(kind: str) -> list[RaySeat]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    asked, seats, on_gpu = {}, [], kind == "cuda"
    remote: Any = ray.remote(Searcher)
    for node in (node for node in ray.nodes() if node["Alive"]):
        there, resources = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), node["Resources"]
        for number in range(int(resources.get("GPU", 0)) if on_gpu else int(resources.get("CPU", 0) >= 1)):
            options = {"num_gpus": int(on_gpu), "num_cpus": int(not on_gpu), "scheduling_strategy": there}
            actor = remote.options(**options).remote(kind)
            name = f"{node['NodeManagerAddress']} (node {node['NodeID'][:8]}{f', GPU {number}' * on_gpu})"
            asked[actor.describe.remote()] = name, actor
    ready = ray.wait(list(asked), num_returns=len(asked), timeout=START_SECONDS)[0] if asked else []
    for answer, (name, actor) in asked.items():
        try:
            if answer not in ready:
                raise Lost(f"it is still busy after {START_SECONDS:.0f} s")
            found, release = ray.get(answer)
            if release != current_release():
                raise Lost(f"it has kband {release}, and this is {current_release()}")
            seats.append(RaySeat(name, actor, Fingerprint(**found)))
        except (Lost, ray.exceptions.RayError) as error:
            tell(f"{name} is left out: {_last_words(error)}")
            ray.kill(actor)
    return seats


def _keep(texts: Texts, key: str, settings: Settings) -> str | None:
    """Why a node's result is not in the cache."""
    records = _decoded(texts)
    if [one.key for one in records] != [key] * len(texts):
        return "the node sent a damaged result, or that of another card"
    if flaw := next(filter(None, map(flaw_in, records)), None):
        return f"the node's result is refused: {flaw}"
    try:
        Store(settings.cache_dir).change([(x.region, x.fingerprint, partial(_joined, x.entries)) for x in records])
    except CacheError as error:
        return str(error)
    return None


def _joined(news: Sequence[Entry], olds: Sequence[Entry]) -> list[Entry]:
    """A kernel that the node's search has withdrawn is withdrawn here too."""
    marked = [x if (x := replace(old, withdrawn=True)) in news else old for old in olds]
    return choice.merged([*marked, *(new for new in news if new.withdrawn and new not in marked)], news)


def _encoded(records: list[record.Record]) -> Texts:
    return {one.key: record.encode(one) for one in records if one.entries}


def _decoded(texts: Texts) -> list[record.Record]:
    return [one for key, text in texts.items() if (one := record.decode(text, key))]


def _last_words(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].strip()[:300]
