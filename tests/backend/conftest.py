"""The backend with the first derived kernel in place of a search, for tests of the graph side alone."""

from dataclasses import dataclass

import pytest
import torch

from tests.backend.changing import SizedStandIn
from torch_kband.backend import entry, pipeline, sized, splice
from torch_kband.backend.report import Cause, Kept
from torch_kband.formula.errors import Unsupported
from torch_kband.lower.derive import derive
from torch_kband.region.run import run


class Ungated:
    def __init__(self):
        self.regions, self.requests, self.examples, self.sized = [], [], [], []
        self.stands_in = False  # whether a region that is not lifted is replaced too, by a call that runs it eagerly

    @property
    def keys(self):
        return [request.region.key for request in self.requests]

    def compile(self, function, dynamic=False, **options):
        return torch.compile(function, backend="kband", dynamic=dynamic, **options)

    def assert_outcomes(self, *expected):
        """Each is "replaced", or words from the reason that the region is kept."""
        actual = [region.reason or region.status for region in self.regions]
        assert len(actual) == len(expected), actual
        for outcome, words in zip(actual, expected):
            assert outcome == words if words == "replaced" else words in outcome, actual


@dataclass
class StandIn:
    """Like a kernel, it reads all its inputs at one moment, relies on their layout and gives fresh outputs."""

    region: object
    source = digest = "stand-in"

    def __call__(self, *inputs):
        for x, spec in zip(inputs, self.region.inputs, strict=True):
            assert (x.shape, x.dtype) == (spec.shape, spec.dtype)
        results = zip(self.region.output_specs, run(self.region, inputs))
        return [spec.empty(result.device).copy_(result) for spec, result in results]


@pytest.fixture
def ungated(interpreted, monkeypatch):
    backend, replace_regions, runner = Ungated(), entry.replace_regions, splice.Runner

    def first_kernel(request, report, note):
        backend.requests.append(request)
        try:
            if request.unlifted:
                raise Unsupported(request.unlifted)
            space = derive(request.region)
            kernel = space.build(space.starts()[0])
        except Unsupported as error:
            if not backend.stands_in:
                raise Kept(Cause.NOT_LIFTED, str(error)) from None
            kernel = StandIn(request.region)
        backend.examples.append(request.real_inputs())
        return kernel

    def sized_stand_in(request, family, report, note):
        assert family.at(family.traced) == request.region
        backend.sized.append(SizedStandIn(family))
        backend.examples.append(request.real_inputs())
        return backend.sized[-1]

    def recorded(*args, **kwargs):
        regions = replace_regions(*args, **kwargs)
        backend.regions += regions
        return regions

    monkeypatch.setattr(pipeline, "resolve", first_kernel)
    monkeypatch.setattr(sized, "sized_kernel", sized_stand_in)
    monkeypatch.setattr(splice, "Runner", lambda x, *rest: x if isinstance(x, StandIn) else runner(x, *rest))
    monkeypatch.setattr(entry, "replace_regions", recorded)
    return backend


@pytest.fixture
def standing_in(ungated):
    ungated.stands_in = True
    return ungated


@pytest.fixture
def in_eager(ungated, monkeypatch):
    """Every region, forward or backward, is replaced by a call that runs it eagerly."""

    def stand_in(request, report, note):
        ungated.requests.append(request)
        return StandIn(request.region)

    monkeypatch.setattr(pipeline, "resolve", stand_in)
    return ungated
