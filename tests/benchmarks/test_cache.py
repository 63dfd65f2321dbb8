import json

import pytest

from benchmarks import cache


@pytest.mark.slow
def test_the_benchmark_finds_its_entries_after_export_and_import(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "LOOK_UPS", 5)
    cache.main(["3", "--shapes-a-source", "1", "--output", str(tmp_path / "cache.json")])
    [size] = json.loads((tmp_path / "cache.json").read_text())["sizes"]
    assert size["entries"] == 3 and size["import cpu_s"] > 0 and "bundle cpu_ms" in capsys.readouterr().out
