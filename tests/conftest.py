import gc
import os

import pytest
import torch

from torch_kband.backend import pipeline

# Workers inherit it. Two test processes and their workers already fill a small machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each collection would visit all that torch and transformers have imported
    gc.set_threshold(50_000, 20, 100)  # tracing makes many objects that last
    torch._dynamo.config.run_gc_after_compile = False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("KBAND_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KBAND_CACHE_DIR", str(tmp_path / "kband cache"))
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def interpreted(monkeypatch):
    """kband with interpreted kernels and an eager rest, raising where it would warn."""
    monkeypatch.setenv("KBAND_INTERPRET", "1")
    monkeypatch.setenv("KBAND_FALLBACK", "eager")
    monkeypatch.setenv("KBAND_STRICT", "1")
    torch._dynamo.reset()


@pytest.fixture
def on_gpu(monkeypatch):
    """kband with a short search, on regions of any size."""
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "0")
    monkeypatch.setenv("KBAND_STRICT", "1")
    monkeypatch.setattr(pipeline, "MIN_ELEMENTS", 0)
    torch._dynamo.reset()
