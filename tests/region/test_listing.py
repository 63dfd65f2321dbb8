import pytest
import torch

from tests.region.regions import NAMES, region_and_inputs
from torch_kband.region.listing import listing
from torch_kband.region.run import run
from torch_kband.region.trace import trace_region


@pytest.mark.parametrize("name", NAMES)
def test_the_listing_computes_what_the_region_does(name):
    region, inputs = region_and_inputs(name)
    scope = {}
    exec(listing(region), scope)
    torch.testing.assert_close(list(scope["region"](*inputs)), run(region, inputs), equal_nan=True)


def test_the_listing_reads_as_people_write():
    def function(q, k):
        return (q @ k.mT / 2).softmax(-1).topk(2)

    inputs = torch.randn(2, 3, 5, 4), torch.randn(2, 5, 3, 4).transpose(1, 2)
    assert listing(trace_region(function, inputs)).splitlines()[3:] == [
        "def region(in0, in1):",
        "    # in0: float32[2, 3, 5, 4], strides (60, 20, 4, 1)",
        "    # in1: float32[2, 3, 5, 4], strides (60, 4, 12, 1)",
        "    # out0: float32[2, 3, 5, 2], strides (30, 10, 2, 1)",
        "    # out1: int64[2, 3, 5, 2], strides (30, 10, 2, 1)",
        "    t0 = in0 @ in1.mT  # float32[2, 3, 5, 5]",
        "    t1 = t0 / 2  # float32[2, 3, 5, 5]",
        "    t2 = t1.softmax(-1)  # float32[2, 3, 5, 5]",
        "    t3, t4 = t2.topk(2)  # float32[2, 3, 5, 2], int64[2, 3, 5, 2]",
        "    return (t3, t4)",
    ]
