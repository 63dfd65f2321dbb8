import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _fewer_collections():
    """Tracing a model makes many objects that last, and at Python's own pace collecting takes a tenth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, 50, 100)
    yield
    gc.set_threshold(*before)
