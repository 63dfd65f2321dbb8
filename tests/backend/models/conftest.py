import gc

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def _fewer_collections():
    """Tracing a model makes many objects that last, and at Python's own pace collecting takes a tenth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, 50, 100)
    with torch._dynamo.config.patch(run_gc_after_compile=False):
        yield
    gc.set_threshold(*before)
