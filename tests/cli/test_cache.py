import json
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests.cache.samples import A100, H100, LOST, dynamic, kernel, key_of, record, won, write_keys
from torch_kband.cache import upkeep
from torch_kband.cache.bundles.bundle import pack
from torch_kband.cache.store import Store
from torch_kband.cli.main import app

SUBJECT = {"line": "model.py:7: x[bold] \x1b[2J", "pass": "backward", "shapes": "[2,64]"}
RECORDS = [record(1, won(1, subject=SUBJECT)), record(1, gpu=A100), record(2, LOST), record(3, dynamic())]


def kband(*arguments, code=0):
    result = CliRunner().invoke(app, ["cache", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "kband cache")
    store.merge(RECORDS)
    return store


def spoil(store, key):
    with closing(sqlite3.connect(store.folder / "cache.db", isolation_level=None)) as connection:
        connection.execute("UPDATE Cache SET value = replace(value, 'tl.store', 'tl.load') WHERE key = ?", (key,))


def test_an_empty_cache_is_sound_and_is_not_created(tmp_path):
    assert "No entries" in kband("list") and kband("list", "--json") == []
    assert "sound" in kband("verify") and "entries: 0" in kband("prune")
    assert "nothing is written" in kband("export", tmp_path / "out.zip", code=2)
    assert not list(tmp_path.iterdir())


def test_list_and_show_print_text_as_text(store):
    listed, shown = kband("list"), kband("show", key_of(1)[:6].upper(), "--card", "h100")
    assert all(words in listed for words in (key_of(3)[:16], "x[bold]", "backward", "[2,64]", "1.000 ms", "loss"))
    assert kernel(1).source in shown and "A100" not in shown and "\x1b" not in listed + shown
    assert kernel(2).source in kband("show", key_of(3)[:8])
    rows = kband("list", "--json", "--card", "H100")
    assert sorted((x["result"], x["dynamic"]) for x in rows) == [("kernel", False), ("kernel", True), ("loss", False)]
    [whole] = kband("show", RECORDS[2].key, "--json")
    assert whole["entries"][0]["loss"]["text"] == LOST.loss.text
    assert "no regions" in kband("show", "0000", code=2) and "no start of a key" in kband("show", "", code=2)


def test_export_import_and_export_again_give_the_same_bytes(store, tmp_path, monkeypatch):
    out, again = tmp_path / "my kernels.zip", tmp_path / "again.zip"
    facts = kband("export", out, "--json")
    assert (facts["kernels"], facts["losses"], facts["cards"]) == (3, 1, [A100.card, H100.card])
    assert kband("list", "--from", out, "--json") == kband("list", "--json")
    monkeypatch.setenv("KBAND_CACHE_DIR", str(other := tmp_path / "other"))
    assert "--trust" in kband("import", out, code=2) and not other.exists()
    assert [kband("import", out, "--trust", "--json")["changed_records"] for _ in range(2)] == [4, 0]
    kband("export", again)
    assert again.read_bytes() == out.read_bytes()
    assert "No such file" in kband("export", tmp_path / "none" / "a.zip", code=2)
    assert "local path" in kband("export", "memory://a.zip", code=2)


def test_bundles_merge_without_the_cache(store, tmp_path):
    faster, slower, out = (tmp_path / name for name in ("faster.zip", "slower.zip", "out.zip"))
    faster.write_bytes(pack([record(1, won(8, 0.5)), record(1, gpu=A100)]))
    slower.write_bytes(pack([record(1, won(9, 2.0))]))
    kband("export", out, "--from", slower, "--from", faster, "--card", "h100")
    assert out.read_bytes() == pack([record(1, won(8, 0.5))])


def test_one_bad_bundle_leaves_the_cache_as_it_was(store, tmp_path):
    good, bad = tmp_path / "good.zip", tmp_path / "bad.zip"
    good.write_bytes(pack([record(7)]))
    bad.write_bytes(pack([record(8), record(9, replace(won(), kernel=replace(kernel(), source="import os")))]))
    before = {path: path.read_bytes() for path in store.folder.iterdir()}
    assert "bad.zip is refused" in kband("import", good, bad, "--trust", code=2)
    assert {path: path.read_bytes() for path in store.folder.iterdir()} == before
    assert [bool(x["problems"]) for x in kband("verify", good, bad, "--json", code=1)] == [False, True]


def test_a_signature_can_be_required(store, tmp_path, monkeypatch):
    (private, public), (_, other), out = write_keys(tmp_path, "team"), write_keys(tmp_path, "other"), tmp_path / "s.zip"
    kband("export", out, "--sign", private, "--note", "commit 12ab")
    assert "note: commit 12ab" in (text := kband("verify", out)) and "signature: not checked" in text
    assert "signature: valid" in kband("verify", out, "--signed-by", public)
    assert "another key" in kband("import", out, "--trust", "--signed-by", other, code=2)
    monkeypatch.setenv("KBAND_BUNDLE_KEYS", str(other))
    assert "another key" in kband("import", out, "--trust", code=2)
    kband("import", out, "--trust", "--signed-by", other, "--signed-by", public)


def test_damage_is_found_left_out_of_a_bundle_and_pruned(store, tmp_path):
    spoil(store, RECORDS[3].key)
    (path := store.folder / "cache.db").write_bytes(damaged := b"junk" + path.read_bytes()[4:])
    [report] = kband("verify", "--json", code=1)
    assert report["records"] == 3 and len(report["problems"]) == 2 and key_of(3)[:16] in report["problems"][1]
    kband("export", tmp_path / "out.zip", code=1)
    assert (tmp_path / "out.zip").read_bytes() == pack(RECORDS[:3])
    assert "Would remove" in kband("prune", "--dry-run") and path.read_bytes() == damaged
    assert kband("prune", "--json") == {"entries": 0, "damaged_records": 1, "damaged_database": True, "dry_run": False}
    assert "sound, with 2 kernels and 1 loss" in kband("verify")


@pytest.mark.parametrize(
    ("conditions", "left"),
    [
        ([], 5),
        (["--losses"], 3),
        (["--card", "a100"], 4),
        ([key_of(1)[:8]], 2),
        ([key_of(1)[:8], "--losses"], 4),
        (["--older-than", "3"], 5),
        (["--older-than", "1", "--card", "H100"], 1),
    ],
)
def test_prune_removes_what_meets_all_conditions(store, monkeypatch, conditions, left):
    store.put(key_of(1), H100, replace(LOST, thorough=True))
    monkeypatch.setattr(upkeep, "time", SimpleNamespace(time=lambda: time.time() + 2 * 24 * 3600))
    assert kband("prune", *conditions, "--json")["entries"] == 5 - left
    assert len(kband("list", "--json")) == left


def test_an_empty_condition_prunes_nothing(store):
    kband("prune", "", code=2)
    kband("prune", "--card", " ", code=2)
    assert len(store.records()) == len(RECORDS)
