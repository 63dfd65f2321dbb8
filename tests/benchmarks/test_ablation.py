"""The ablation, on development tables only."""

import json
import math

import pytest

from benchmarks.ablation import methods
from benchmarks.ablation.__main__ import main
from benchmarks.ablation.summary import summarise
from benchmarks.ablation.table import Table
from benchmarks.ablation.tabulate import TABLES


@pytest.mark.slow
def test_the_command_writes_figures_a_table_and_a_plot(tmp_path, capsys):
    main(["--regions=retention", "--seeds=2", f"--output={tmp_path / 'my results'}"])
    stem = tmp_path / "my results" / "retention"
    results = json.loads(stem.with_suffix(".json").read_text())
    assert list(results["overall"]) == list(methods.METHODS)
    assert results["overall"]["default"]["ratio_of_totals"]["value"] <= 0.5
    assert results["own_stop"]["retention"]["near"] == 2
    assert stem.with_suffix(".md").read_text() == capsys.readouterr().out
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", methods.METHODS)
def test_every_method_begins_alike_and_is_fixed_by_its_seed(name, monkeypatch):
    monkeypatch.setattr(methods, "PLOTTED_TRIALS", 20)
    table = Table(TABLES / "sigmoid.csv")
    guesses = [float(table.rows[start]["milliseconds"]) / table.best for start in table.starts()]
    lags = methods.METHODS[name](table, 3)
    assert lags[: len(guesses)] == guesses
    assert 20 <= len(lags) <= len(table.results)
    assert lags == methods.METHODS[name](table, 3)


def test_failures_count_as_trials_and_a_miss_as_the_whole_table():
    runs = {
        "a": {"default": [[math.inf, 1.03], [1.2]], "random choice": [[2, 2, 1.0]] * 2},
        "b": {"default": [[1.0]] * 2, "random choice": [[2] * 7 + [1.0]] * 2},
    }
    results = summarise(runs, {"a": 10, "b": 10})
    assert results["regions"]["a"]["default"]["mean"] == {"value": 6, "low": 2, "high": 10}
    default = results["overall"]["default"]
    assert default["never_reached"] == 1
    assert default["ratio_of_totals"]["value"] == pytest.approx(7 / 11)
    assert default["geometric_mean_of_ratios"]["value"] == pytest.approx(0.5)


@pytest.mark.parametrize("argument", ["--seeds=0", "--regions=nowhere", f"--output={__file__}"])
def test_bad_arguments_are_refused(argument):
    with pytest.raises(SystemExit, match="2"):
        main([argument])
