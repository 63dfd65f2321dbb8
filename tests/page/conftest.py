import os

import pytest
import torch

from tests.page.samples import explained, make_up_a_gpu


@pytest.fixture(scope="session")
def timed(tmp_path_factory):
    """Pages and reports of a training step with made-up times: from its searches, and then from the cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KBAND_")]:
            patch.delenv(name)
        patch.setenv("KBAND_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("KBAND_INTERPRET", "1")
        patch.setenv("KBAND_FALLBACK", "eager")
        patch.setenv("KBAND_BUDGET_SECONDS", "600")  # so that a busy machine does not cut the searches short
        torch._dynamo.reset()
        make_up_a_gpu(patch)
        return [explained(tmp_path_factory.mktemp("page"), "--train") for _ in range(2)]
