import json
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import diskcache
import pytest

from torch_kband.cache import database, record
from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.record import Record
from torch_kband.cache.store import CacheError, Store
from torch_kband.kernel.plan import Buffer, Kernel, Launch
from torch_kband.settings import Settings

REGION = "ab" * 32
GPU = Fingerprint("NVIDIA H100 (132 SMs)", "9.0", "580.95.05", "2.11.0", "3.6.0", "tf32", 1)
KEY = record.record_key(REGION, GPU)
KERNEL = Kernel("def f(x): ...", (Launch("f", ("4",), ("in0",)),), (Buffer("state", ("8",), "float32"),))
WIN = Entry(KERNEL, {"rows": 64}, "streamed", None, 0.002, 0.5, 9.0, "inductor", {}, 20.0, False, 24, "0.1.0")
LOSS = Entry(None, loss=Loss("slower", "2 ms against 1 ms"), budget_seconds=20.0)
DEFAULT, THOROUGH = Settings(), Settings(budget_seconds=120.0, thorough=True)
TUNED = {"max_autotune": True}

# As the first release wrote it. Never regenerate these two.
FORMAT_1_KEY = (
    "abababababababababababababababababababababababababababababababab-"
    "dacf244bcd1733ea67d4b5a1eb02159fb4c638c7170d5b783772a23a05412861"
)
FORMAT_1_TEXT = (
    '{"body":{"entries":[{"baseline":"inductor","baseline_milliseconds":9.0,"budget_seconds":20.0,"error":0.002,"in'
    'ductor_options":{},"kernel":{"buffers":[{"dtype":"float32","name":"state","shape":["8"]}],"launches":[{"argume'
    'nts":["in0"],"function":"f","grid":["4"],"max_registers":null,"stages":3,"warps":4}],"source":"def f(x): ..."}'
    ',"loss":null,"lowering":"streamed","milliseconds":0.5,"release":"0.1.0","schedule":{"rows":64},"thorough":fals'
    'e,"trials":24}],"fingerprint":{"capability":"9.0","card":"NVIDIA H100 (132 SMs)","driver":"580.95.05","gate":1'
    ',"precision":"tf32","torch":"2.11.0","triton":"3.6.0"},"region":"ababababababababababababababababababababababa'
    'bababababababababab"},"format":1,"sha256":"0259592105beb0a7bc5e245b05444e23f6c0b24c5449c3812714c0187d851caa"}'
)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "my cache #1?")


def tuned(entry):
    return replace(entry, budget_seconds=120.0, thorough=True, inductor_options=TUNED)


def overwrite(store, value, key=KEY):
    with diskcache.Cache(store.folder, sqlite_journal_mode="delete") as cache:
        cache[key] = value


@pytest.mark.parametrize("entry", [WIN, LOSS, replace(WIN, kernel=replace(KERNEL, source="# é\n" * 20_000))])
def test_an_entry_comes_back_under_its_own_key_only(store, entry):
    assert store.get(REGION, GPU) is None
    assert not store.folder.exists()
    store.put(REGION, GPU, entry)
    assert Store(store.folder.parent).get(REGION, GPU) == entry
    assert store.get("cd" * 32, GPU) is None
    assert store.get(REGION, replace(GPU, gate=2)) is None


def test_format_1_opens(store):
    overwrite(store, FORMAT_1_TEXT, FORMAT_1_KEY)
    assert store.folder.name == "format-1"
    assert store.get(REGION, GPU) == WIN


def test_an_error_of_nan_is_stored_as_null(store):
    store.put(REGION, GPU, replace(LOSS, error=float("nan")))
    assert store.get(REGION, GPU) == LOSS


@pytest.mark.parametrize(
    ("entry", "settings", "options", "answers"),
    [
        (WIN, DEFAULT, {}, True),
        (WIN, Settings(budget_seconds=5), {}, True),
        (WIN, Settings(budget_seconds=60), {}, False),
        (WIN, DEFAULT, TUNED, False),
        (WIN, THOROUGH, TUNED, False),
        (WIN, replace(THOROUGH, search=False), TUNED, True),
        (tuned(WIN), DEFAULT, {}, True),
        (tuned(WIN), THOROUGH, tuple(TUNED.items()), True),
        (LOSS, DEFAULT, {}, True),
        (replace(LOSS, release="0.0.1"), DEFAULT, {}, False),
        (tuned(LOSS), DEFAULT, {}, False),
        (tuned(replace(LOSS, loss=Loss("gate", "wrong"))), DEFAULT, {}, True),
    ],
)
def test_which_compiles_an_entry_answers(entry, settings, options, answers):
    assert entry.answers(settings, options) == answers


def test_two_modes_do_not_undo_each_other(store):
    store.put(REGION, GPU, WIN)
    assert store.get(REGION, GPU, THOROUGH, TUNED) is None
    store.put(REGION, GPU, tuned(LOSS))
    assert store.get(REGION, GPU, DEFAULT) == WIN
    assert store.get(REGION, GPU, THOROUGH, TUNED) == tuned(LOSS)
    assert store.get(REGION, GPU, replace(THOROUGH, search=False), TUNED) == tuned(LOSS)


def test_options_that_are_not_json_match_in_another_process(store):
    def options():
        return {"custom_pass": lambda graph: graph, "other": object(), "sizes": (1, 2), "names": {"b", "a"}}

    first, second = options(), options()
    store.put(REGION, GPU, replace(WIN, inductor_options=first))
    assert store.get(REGION, GPU, DEFAULT, second).kernel == KERNEL


def test_damaged_text_never_gives_another_entry():
    text, rng = record.encode(whole := Record(REGION, GPU, [WIN])).encode(), random.Random(0)
    for _ in range(500):
        at = rng.randrange(len(text))
        assert record.decode(text[:at], KEY) is None
        assert record.decode(text[:at] + rng.randbytes(1) + text[at + 1 :], KEY) in (None, whole)
    assert record.decode(text, record.record_key("cd" * 32, GPU)) is None


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_damaged_and_pickled_values_are_misses_and_get_replaced(store, tmp_path):
    for value in ("{", "[]", b"\xff\xfe\xfd", 7, Tripwire(tmp_path / "unpickled")):
        overwrite(store, value)
        assert store.get(REGION, GPU) is None
        store.put(REGION, GPU, WIN)
        assert store.get(REGION, GPU) == WIN
    assert not (tmp_path / "unpickled").exists()


def test_a_newer_format_is_left_alone(store):
    newer = json.dumps({"format": 2})
    overwrite(store, newer)
    assert store.get(REGION, GPU) is None
    with pytest.raises(CacheError, match="newer release"):
        store.put(REGION, GPU, WIN)
    assert [row.text for row in store.rows()] == [newer.encode()]


@pytest.mark.parametrize("damage", [lambda data: b"junk" * 999, lambda data: data[:5000]])
def test_a_damaged_database_is_reported_then_set_aside(store, damage):
    store.put(REGION, GPU, LOSS)
    path = store.folder / "cache.db"
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(CacheError, match=r"database.*is damaged"):
        store.get(REGION, GPU)
    store.put(REGION, GPU, WIN)
    assert store.get(REGION, GPU) == WIN
    assert (store.folder / "cache.db.damaged").read_bytes() == damaged


@pytest.mark.parametrize("kind", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_locked_database_fails_soon_and_keeps_its_entries(store, monkeypatch, kind):
    store.put(REGION, GPU, WIN)
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(store.folder / "cache.db")) as other:
        other.execute(f"BEGIN {kind}")
        began = time.monotonic()
        with pytest.raises(CacheError, match="locked"):
            store.put(REGION, GPU, LOSS)
        assert time.monotonic() - began < 10
    assert store.get(REGION, GPU) == WIN


@pytest.mark.parametrize(("pragma", "cause"), [("max_page_count = 1", "disk is full"), ("query_only = 1", "readonly")])
def test_a_full_or_read_only_disk_is_reported_and_still_read(store, monkeypatch, pragma, cause):
    store.put(REGION, GPU, WIN)
    connect = sqlite3.connect

    def limited(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.execute(f"PRAGMA {pragma}")
        return connection

    monkeypatch.setattr(sqlite3, "connect", limited)
    with pytest.raises(CacheError, match=cause):
        store.put(REGION, GPU, replace(WIN, kernel=replace(KERNEL, source="#" * 100_000)))
    assert store.get(REGION, GPU) == WIN


def test_a_folder_that_cannot_be_made_only_fails_the_write(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file")
    with store.lock(REGION, GPU) as held:
        assert not held
        assert store.get(REGION, GPU) is None
    with pytest.raises(CacheError, match="Not a directory"):
        store.put(REGION, GPU, WIN)


def test_ranks_that_start_together_search_once(store):
    def rank(_):
        with store.lock(REGION, GPU):
            missing = store.get(REGION, GPU) is None
            if missing:
                store.put(REGION, GPU, WIN)
        return missing

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(rank, range(8))) == 1


def test_concurrent_writers_lose_nothing(store):
    entries = [replace(WIN, inductor_options={"number": number}) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda entry: store.put(REGION, GPU, entry), entries))
    assert [store.get(REGION, GPU, DEFAULT, entry.inductor_options) for entry in entries] == entries


def test_the_wait_is_bounded_and_a_dead_holder_frees_the_lock(store):
    (store.folder / "locks").mkdir(parents=True)
    script = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    command = [sys.executable, "-c", script, store.folder / "locks" / f"{KEY}.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with store.lock(REGION, GPU, wait_seconds=0.05) as held:
            assert not held
        holder.kill()
    with store.lock(REGION, GPU, wait_seconds=5) as held:
        assert held
