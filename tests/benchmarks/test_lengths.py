import json
import os
from unittest import mock

import pytest

from benchmarks import lengths


@pytest.mark.slow
def test_it_counts_compiles_and_checks_each_length(tmp_path):
    size = ["--batch=2", "--heads=1", "--time=4", "--dim=2", "--dtype=float32", "--device=cpu", "--backward"]
    files = [f"--cache-dir={tmp_path}", f"--output={tmp_path / 'results.json'}"]
    with mock.patch.dict(os.environ, KBAND_FALLBACK="eager"):
        lengths.main(["independent_rnn", "--count=6", "--longest=3", *size, *files])
    cell = json.loads((tmp_path / "results.json").read_text())["workloads"]["independent_rnn"]
    # Without kernels, Dynamo unrolls the loop for each length.
    assert cell["compiles"] == len({call["length"] for call in cell["calls"]})
    assert cell["worst_error"] < 1e-6 and cell["static"]["call_ms"]["median"] > 0
