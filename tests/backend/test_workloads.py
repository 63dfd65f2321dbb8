import pytest
import torch

from benchmarks import workloads
from tests.checks import assert_matches, compiled, statuses, truth_of

pytestmark = pytest.mark.usefixtures("interpreted")

STREAMED = {"taylor", "forgetting", "sigmoid", "stick_breaking", "windowed_softcap"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", workloads.ATTENTION)
def test_attention_workload_is_replaced(name, dtype):
    function = workloads.ATTENTION[name]
    inputs = workloads.make_inputs(function, 1, 4, 72, 16, dtype, "cpu")
    assert statuses(function, *inputs) == [("replaced", "streamed" if name in STREAMED else "chunked")]
    assert_matches(compiled(function)(*inputs), truth_of(function, inputs), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in workloads.ALL if name not in workloads.ATTENTION])
def test_other_workloads_still_give_eager_values(name):
    function = workloads.ALL[name]
    inputs = workloads.make_inputs(function, 2, 2, 6, 16, torch.float32, "cpu")
    assert_matches(compiled(function)(*inputs), function(*inputs))
