import json

import pytest

from benchmarks import shipping
from tests.offline.models import saved


@pytest.mark.slow
def test_the_shipped_kernels_are_those_that_were_searched(tmp_path, monkeypatch):
    monkeypatch.setenv("KBAND_FALLBACK", "eager")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(shipping.torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(shipping.RUNS, "inductor", "eager")  # Inductor's compile for a CPU would take most of the time
    shipping.main([str(saved(tmp_path)), "--repeats", "1", "--output", str(tmp_path / "out.json")])
    summary = json.loads((tmp_path / "out.json").read_text())["summary"]
    assert summary["kernels"] == 1 and summary["same result, bit for bit"] and summary["shipped: call_ms"] > 0
