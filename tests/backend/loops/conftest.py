import pytest

from tests.backend.conftest import StandIn
from torch_kband.backend import pipeline
from torch_kband.backend.loops.stage import LoopStage
from torch_kband.backend.report import Cause, Kept


@pytest.fixture(autouse=True)
def _advised(monkeypatch):
    monkeypatch.setattr(LoopStage, "advised", True)


@pytest.fixture
def backend(standing_in, monkeypatch):
    """Every loop's core is run eagerly in its kernel's place, unless `refuses` says that it is kept."""
    first_kernel = pipeline.resolve

    def resolve(request, report, note):
        if not request.region.forward.loops:
            return first_kernel(request, report, note)
        standing_in.requests.append(request)
        if standing_in.refuses(request.region):
            raise Kept(Cause.SLOWER, "says the test")
        standing_in.examples.append(request.real_inputs())
        return StandIn(request.region)

    standing_in.refuses = lambda region: False
    monkeypatch.setattr(pipeline, "resolve", resolve)
    return standing_in
