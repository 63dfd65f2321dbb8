"""Ratios, means and gaps, from made-up measurements."""

import json
import math

import pytest

from benchmarks import startup, table
from benchmarks.results import write_json


def cell(milliseconds, error=0.003):
    return {"gpu_ms": {"median": milliseconds, "low": milliseconds, "high": milliseconds}, "error": error}


def region(**changes):
    return {"status": "replaced", "lowering": "chunked", "cached": True, "trials": 9} | changes


@pytest.mark.parametrize("error", [0.9, math.nan])
def test_the_expert_is_the_fastest_that_is_right(error):
    cells = {"kband": cell(1.0), "inductor": cell(8.0), "wrong": cell(0.1, error), "fast": cell(2.0), "slow": cell(3.0)}
    standing = table.standings(cells, "cuda")
    assert (standing["expert"], standing["over_inductor"], standing["over_expert"]) == ("fast", 8.0, 2.0)
    assert "does not count as the expert" in table.overview({"taylor": cells}, "cuda")


def test_means_say_how_many_workloads_they_cover():
    results = {
        "retention": {"kband": cell(1.0), "inductor": cell(4.0), "chunk_retention": cell(2.0)},
        "normalized_linear": {"kband": cell(1.0), "inductor": cell(16.0), "fused_chunk_linear_attn": cell(9.0)},
        "sigmoid": {"kband": {"failure": "out of memory"}, "inductor": cell(3.0)},
    }
    text = table.overview(results, "cuda")
    assert "attention: 8x over inductor as a geometric mean of 2 of 3 workloads, lowest 4x" in text
    assert "attention: 2x over expert as a geometric mean of 1 of 3 workloads" in text
    assert "sigmoid, kband: out of memory" in text


def test_the_large_products_have_a_mean_of_their_own():
    speedups = {"swiglu": 1.0, "linear_cross_entropy": 4.0, "contrastive_loss": 16.0, "int8_weights": 3.0}
    results = {name: {"kband": cell(1.0), "inductor": cell(x)} for name, x in speedups.items()}
    text = table.overview(results, "cuda")
    assert "large_products: 2x over inductor as a geometric mean of 2 of 2 workloads" in text
    assert "dense: 4x over inductor" in text and "quantized: 3x over inductor" in text


def test_loops_are_set_against_eager_calls_their_floor_and_equal_experts():
    kband, eager = cell(0.2) | {"call_ms": {"median": 0.25}, "floor_ms": 0.1}, {"call_ms": {"median": 500.0}}
    results = {
        "gated_unit": {"kband": kband, "eager": eager, "chunk_hgrn": cell(1.0)},
        "delta_rule": {"kband": cell(0.2), "chunk_delta_rule": cell(0.3), "fused_recurrent_delta_rule": cell(2.0)},
    }
    standing, text = table.standings(results["gated_unit"], "cuda"), table.overview(results, "cuda")
    assert (standing["over_eager"], standing["times_floor"]) == (2000, 2)
    assert "500 (call)" in text
    assert "recurrence: 1.5x over expert as a geometric mean of 1 of 2 workloads" in text


def test_a_kept_region_shows_with_its_reason():
    regions = [region(), region(status="kept", lowering=None, reason="it lost", line="model.py:7")]
    text = table.overview({"transformer": {"kband": cell(1.0) | {"regions": regions}}}, "cuda")
    assert "replaced 1/2 chunked" in text
    assert "kept model.py:7: it lost" in text


def test_a_first_call_that_hit_the_cache_is_not_shown_as_cold():
    first_call = {"seconds": 2.0, "caches": "empty", "regions": [region()]}
    assert "2.0 (cached)" in table.details("taylor", {"kband": cell(1.0) | {"first_call": first_call}})


@pytest.mark.parametrize("cached", [True, False])
def test_a_warm_start_reports_a_search_and_a_worker(cached):
    runs = {
        "explain": [{"worker_started": False, "regions": [region(cached=cached)]}],
        "kband": [{"seconds": 2.5, "worker_started": not cached}],
        "inductor": [{"seconds": 2.0, "worker_started": False}],
    }
    summary = startup.summarize(runs, {"kband": {"host_us": {"median": 50}}, "inductor": {"host_us": {"median": 40}}})
    assert (summary["added_s"], summary["added_us"]) == (0.5, 10)
    assert summary["searched"] == summary["worker"] == (not cached)


def test_json_holds_no_bare_nan(tmp_path):
    write_json(tmp_path / "out.json", {"cells": [{"error": math.nan}]})
    assert json.loads((tmp_path / "out.json").read_text()) == {"cells": [{"error": "nan"}]}
