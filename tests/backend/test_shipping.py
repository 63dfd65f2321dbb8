"""Searching in one place and running in another."""

import sqlite3
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.format_1.models import attention, loop_of_any_length, run
from tests.written import balance, balance_input, balance_kernel
from torch_kband import KbandWarning
from torch_kband.backend import pipeline, searching, sized_search
from torch_kband.backend.by_hand import Bench
from torch_kband.backend.report import RegionReport
from torch_kband.backend.resolve import resolve
from torch_kband.backend.shares import Share
from torch_kband.cache.bundles.bundle import pack
from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.store import Store
from torch_kband.measure.client import Gate
from torch_kband.measure.protocol import Verdict
from torch_kband.settings import read_settings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreted")]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """The records, and the sources that ran."""
    folder = tmp_path_factory.mktemp("searched")
    options = {"cache_dir": folder, "interpret": True, "fallback": "eager", "strict": True}
    reports = attention(trains=True, **options), loop_of_any_length(**options)
    return Store(folder).records(), sources(*reports)


def sources(*reports):
    return [part.source for report in reports for part in (report, report.backward) if part]


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def ship(records, change=lambda entry: entry, **fingerprint):
        moved = [replace(one, fingerprint=replace(one.fingerprint, **fingerprint)) for one in records]
        path = tmp_path / f"kernels {len([*tmp_path.glob('*.zip')])}.zip"
        path.write_bytes(pack([replace(one, entries=[*map(change, one.entries)]) for one in moved]))
        monkeypatch.setenv("KBAND_BUNDLES", str(path))
        return path

    return ship


@pytest.fixture
def work(monkeypatch):
    """A word for each search and each verdict."""
    done = []
    for owner, name in ((Gate, "verdict"), (searching, "search"), (sized_search, "search")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, real=real, name=name, **y: done.append(name) or real(*x, **y))
    return done


def missed(words, call=attention, **options):
    with pytest.warns(KbandWarning, match=words):
        report = call(search=False, strict=False, **options)
    assert report.status == "kept" and not report.cached


def test_a_bundle_gives_the_same_kernels_and_nothing_is_written(searched, ship, work, tmp_path):
    ship(searched[0])
    reports = attention(trains=True, search=False), loop_of_any_length(33)
    assert sources(*reports) == searched[1] and len(searched[1]) == 3 and all(report.cached for report in reports)
    assert not work and not (tmp_path / "kband cache").exists()


def test_kernels_from_other_versions_are_verified_once_and_not_searched(searched, ship, work, tmp_path):
    ship(searched[0], driver="570.1", torch="2.10.0", triton="3.5.0", gate=1)
    for search in (False, True):
        reports = attention(trains=True, search=search), loop_of_any_length(33, search=not search)
        assert sources(*reports) == searched[1] and work == ["verdict"] * 3 and all(x.cached for x in reports)
    entries = [entry for one in Store(tmp_path / "kband cache").records() for entry in one.entries]
    assert [entry.searched_on["triton"] for entry in entries] == ["3.5.0"] * 3


def test_a_kernel_that_is_wrong_here_is_tried_once_and_never_used(searched, ship, work):
    def wrong(entry):
        return replace(entry, kernel=replace(entry.kernel, source=entry.kernel.source.replace("1.0 +", "1.1 +")))

    ship([one for one in searched[0] if not one.entries[0].sized], wrong, triton="3.5.0")
    missed(r"differs in triton \(.* here, 3.5.0 there\), and its kernel failed a check .*: .*error")
    missed("its kernel failed a check")
    assert work == ["verdict"]
    assert attention().source == searched[1][0] and work == ["verdict", "search", "verdict"]


def test_a_kernel_that_is_slower_here_is_not_used(searched, ship, monkeypatch):
    ship(searched[0], driver="570.1")
    monkeypatch.setattr(Gate, "verdict", lambda *_: Verdict(None, 1e-7, 2.0, 1.0, "inductor"))
    missed("2 ms against 1 ms")


def test_a_loss_on_speed_under_other_versions_still_stands(searched, ship, work):
    lost = Entry(None, loss=Loss("slower", "2 ms against 1 ms"), budget_seconds=15.0)
    ship(searched[0], lambda entry: lost, driver="570.1")
    assert [attention(search=search).reason for search in (False, True)] == ["is not faster: 2 ms against 1 ms"] * 2
    assert not work


def test_another_card_only_seeds_a_search(searched, ship, work):
    def tuned(entry):
        schedule = entry.schedule | {"warps": 8, "rows": 12345, "novelty": 1}
        return replace(
            entry, schedule=schedule, kernel=replace(entry.kernel, source=f"# theirs\n{entry.kernel.source}")
        )

    ship([one for one in searched[0] if not one.entries[0].sized], tuned, card="NVIDIA A100 (108 SMs)")
    with pytest.raises(Exception, match=r"differs in card \(interpreter here, NVIDIA A100 .*KBAND_STRICT"):
        attention(search=False)
    assert not work
    report = attention()
    assert report.schedule["warps"] == 8 and "# theirs" not in report.source and work == ["search", "verdict"]
    assert all(one.entries[0].schedule["warps"] != 8 for one in searched[0])


def test_a_kernel_written_for_another_card_seeds_a_search_without_an_llm(ship, work, tmp_path):
    def balanced(**options):
        return run(balance, [balance_input()], **options)

    assert "cannot be lifted" in balanced(cache_dir=tmp_path / "theirs").reason
    [note] = (store := Store(tmp_path / "theirs")).notes.all()
    assert Bench(note, read_settings(None, {"cache_dir": tmp_path / "theirs"})[0]).submit(balance_kernel()).cached
    ship(store.records(), card="NVIDIA A100 (108 SMs)")
    missed("differs in card", balanced)
    assert [(x.lowering, x.cached) for x in (balanced(), balanced())] == [("written", False), ("written", True)]
    assert work.count("search") == 1


def test_a_miss_names_the_part_of_the_key(searched, ship):
    missed("no result is known for the forward pass of these operations")
    ship(searched[0])
    missed(r"differs in shapes \((\[21,16\] ?){3} here, (\[20,16\] ?){3} there\)$", length=21)
    missed(r"differs in dtypes \(float16 .* here, float32 .* there\)$", dtype=torch.float16)
    ship(searched[0], precision="tf32")
    missed(r"differs in precision \(.* here, tf32 there\)$", loop_of_any_length)


@pytest.mark.parametrize(("shipped", "expected"), [(False, ["search", "verdict"]), (True, ["verdict"])])
def test_ranks_that_start_together_do_the_work_once(searched, ship, work, monkeypatch, shipped, expected):
    requests, together = [], threading.Barrier(4)
    monkeypatch.setattr(pipeline, "resolve", lambda request, *rest: requests.append(request) or resolve(request, *rest))
    missed("not in the cache")
    if shipped:
        ship(searched[0], driver="570.1")
    request = replace(requests[0], settings=read_settings()[0], real_inputs=lambda: None, share=lambda: Share(1.0, 1.0))

    def rank(_):
        together.wait()
        return resolve(request, RegionReport("line"), pytest.fail)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(rank, range(4)))) == 1 and work == expected


@pytest.mark.parametrize("fault", ["damaged", "max_page_count = 1", "query_only = 1", "bundle"])
def test_the_model_runs_on_a_kernel_whatever_is_wrong_with_the_cache(searched, ship, tmp_path, monkeypatch, fault):
    (store := Store(tmp_path / "kband cache")).merge(searched[0])
    path, connect, length = store.folder / "cache.db", sqlite3.connect, 20

    def limited(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.execute(f"PRAGMA {fault}")
        return connection

    if fault == "damaged":
        path.write_bytes(bytes(4096) + path.read_bytes()[4096:])
    elif fault == "bundle":
        ship(searched[0]).write_bytes(b"PK")
    else:
        monkeypatch.setattr(sqlite3, "connect", limited)
        length = 5
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = attention(length, strict=False)
    assert (report.status, report.cached) == ("replaced", length == 20)
    assert len([warning for warning in caught if warning.category is KbandWarning]) == 1
    assert Store(store.folder.parent, lambda error: None).records() == searched[0]


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_from_another_driver_is_raced_again(on_gpu, ship, work, tmp_path, monkeypatch):
    def windowed(q, k, v):  # which wins by far, also on a busy card
        return (q @ k.mT).sigmoid().tril().triu(-64) @ v

    def both(**options):
        inputs = [torch.randn(16384, 16, device="cuda", requires_grad=True) for _ in range(3)]
        return run(windowed, inputs, **options), loop_of_any_length(300, "cuda", **options)

    monkeypatch.setattr(sized_search, "LEAST_ENTRIES", 0)
    first = both(cache_dir=tmp_path / "theirs")
    assert [x.status for x in first] == ["replaced"] * 2, [x.reason for x in first]
    ship(Store(tmp_path / "theirs").records(), driver="1.0")
    work.clear()
    assert sources(*(again := both(search=False))) == sources(*first) and None not in sources(*first)
    assert set(work) == {"verdict"} and all(0 < x.milliseconds < x.baseline_milliseconds for x in again)
    assert all(x.gpu_milliseconds for one in Store(tmp_path / "kband cache").records() for x in one.entries)
