"""The backend with the first derived kernel in place of a search, for tests of the graph side alone."""

import pytest
import torch

from torch_kband.backend import entry, pipeline
from torch_kband.backend.report import Cause, Kept
from torch_kband.formula.errors import Unsupported
from torch_kband.lower.space import DerivedSpace


class Ungated:
    def __init__(self):
        self.regions, self.keys, self.examples = [], [], []

    def compile(self, function, dynamic=False, **options):
        return torch.compile(function, backend="kband", dynamic=dynamic, **options)

    def assert_outcomes(self, *expected):
        """Each is "replaced", or words from the reason that the region is kept."""
        actual = [region.reason or region.status for region in self.regions]
        assert len(actual) == len(expected), actual
        for outcome, words in zip(actual, expected):
            assert outcome == words if words == "replaced" else words in outcome, actual


@pytest.fixture
def ungated(interpreted, monkeypatch):
    backend, replace_regions = Ungated(), entry.replace_regions

    def first_kernel(attempt, cut):
        try:
            space = DerivedSpace(cut.region)
        except Unsupported as error:
            raise Kept(Cause.NOT_LIFTED, str(error)) from None
        backend.keys.append(cut.region.key)
        job = attempt.job
        backend.examples.append(pipeline.real_inputs(job.module, job.arguments, attempt.operations, cut))
        return space.build(space.starts()[0])

    def recorded(*args, **kwargs):
        regions = replace_regions(*args, **kwargs)
        backend.regions += regions
        return regions

    monkeypatch.setattr(pipeline._Attempt, "_kernel", first_kernel)
    monkeypatch.setattr(entry, "replace_regions", recorded)
    return backend
