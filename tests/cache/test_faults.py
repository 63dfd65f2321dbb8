import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.cache.samples import H100, key_of, record, won
from torch_kband.cache import database, upkeep
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.settings import Settings

PAGE = 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trial", "counted"),
    [
        ("writers", {"writers": 16}),
        ("ranks", {"searches": 1, "patient": 1, "impatient": 1}),
        ("kills", {"kills": 200}),
        ("full_disk", {"records": 23}),
        ("read_only", {"records": 5}),
    ],
)
def test_nothing_is_lost_among_real_processes(trial, counted):
    with tempfile.TemporaryDirectory() as folder:  # another user cannot enter pytest's
        Path(folder).chmod(0o755)
        command = [sys.executable, "-m", "tests.cache.stress", trial, Path(folder, "my cache")]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == counted


@pytest.fixture
def filled(tmp_path):
    """From records that fit in a page to those that span five."""
    records = {key_of(n): record(n, won(n, padding=n * n * 20)) for n in range(30)}
    Store(tmp_path).merge(records.values())
    return records, Store(tmp_path).folder / "cache.db"


def overwritten(data, at, junk):
    return data[:at] + junk + data[at + len(junk) :]


@pytest.mark.parametrize(
    ("damage", "least"),
    [
        (lambda data: overwritten(data, 0, b"junk" * 25), 30),
        (lambda data: overwritten(data, 0, bytes(PAGE)), 30),
        (lambda data: data.replace(b"CREATE TABLE Cache", b"CREATE TABLE C(che"), 30),
        (lambda data: data[: len(data) // 2 + 1], 10),
        (lambda data: b"", 0),
    ],
)
def test_sound_entries_outlive_a_damaged_database(tmp_path, filled, damage, least):
    (records, path), notes = filled, []
    path.write_bytes(damage(path.read_bytes()))
    found = {key: Results(Settings(cache_dir=tmp_path), key, H100, notes.append).entries() for key in records}
    left = {key: records[key] for key, entries in found.items() if entries}
    assert len(left) >= least and all(found[key] == one.entries for key, one in left.items())
    assert all("is damaged" in str(note) for note in notes) and bool(notes) == bool(path.stat().st_size)
    Store(tmp_path).put(key_of("new"), H100, won())
    after = upkeep.survey(tmp_path)
    assert {one.region: one for one in after.records} == left | {key_of("new"): record("new", won())}
    assert after.damage is None


@pytest.mark.slow
def test_a_bad_page_anywhere_costs_only_the_entries_on_it(tmp_path, filled):
    (records, path), rng = filled, random.Random(0)
    whole = path.read_bytes()
    for page in [*range(14), *rng.sample(range(14, len(whole) // PAGE), 10)]:
        junk = rng.choice([bytes(PAGE), rng.randbytes(PAGE), rng.randbytes(8)])
        path.write_bytes(overwritten(whole, page * PAGE + rng.choice([0, PAGE - len(junk)]), junk))
        for key in rng.sample(sorted(records), 3):
            assert Results(Settings(cache_dir=tmp_path), key, H100).entries() in ([], records[key].entries)
        upkeep.prune(tmp_path, None)
        Store(tmp_path).put(key_of("new"), H100, won())
        after = upkeep.survey(tmp_path)
        assert not after.problems, page
        assert all(one == records.get(one.region, record("new", won())) for one in after.records)
        assert len(after.records) >= 31 - 7, page  # a page holds the starts of no more rows than that


def test_a_damaged_table_of_settings_does_not_stop_writes(tmp_path, filled):
    records, path = filled
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("INSERT INTO Settings VALUES ('disk_nonsense', 1)")
    Store(tmp_path).put(key_of("new"), H100, won())
    assert len(upkeep.survey(tmp_path).records) == len(records) + 1


def test_a_reader_waits_for_a_writer_that_gets_on_with_its_work(tmp_path, filled, monkeypatch):
    (records, path), connect, attempts = filled, sqlite3.connect, []
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.0)
    with closing(connect(path, isolation_level=None)) as writer:
        writer.execute("BEGIN EXCLUSIVE")

        def connect_as_the_writer_goes_on(*arguments, **keywords):
            attempts.append(None)
            os.utime(path, (0, len(attempts))) if len(attempts) < 4 else writer.execute("COMMIT")
            return connect(*arguments, **keywords)

        monkeypatch.setattr(sqlite3, "connect", connect_as_the_writer_goes_on)
        assert Store(tmp_path).records(key_of(1)) == [records[key_of(1)]]
    assert len(attempts) == 4
