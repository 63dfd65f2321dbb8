"""First guesses for recurrences compile for an H100 and fit on it."""

import pytest
import torch

from benchmarks.workloads import make_inputs
from tests.loop_checks import LOOPS, WORKLOADS, first_guesses, stretched_space
from torch_kband.kernel.compiler import compile_kernel, cuda_target

pytestmark = pytest.mark.slow

SHARED_BYTES = 227 * 1024
TRACED_LENGTH = 37


def launches_of(function, inputs, lowering):
    space = stretched_space(function, inputs, 4096)
    [schedule] = [start for start in first_guesses(space) if start.lowering == lowering]
    launches = compile_kernel(space.build(schedule), space.region, cuda_target((9, 0)))
    assert max(launch.shared_bytes for launch in launches) <= SHARED_BYTES
    return launches


@pytest.mark.parametrize(("name", "dim"), [*((name, 64) for name in WORKLOADS), ("channel_gated_delta", 128)])
def test_workload_compiles(name, dim):
    function, lowering = WORKLOADS[name]
    launches = launches_of(function, make_inputs(function, time=TRACED_LENGTH, dim=dim, device="meta"), lowering)
    assert lowering != "chunked" or any("mma" in launch.ptx for launch in launches)


@pytest.mark.parametrize("name", ["delta_product_of_two", "mlstm", "longhorn_like", "lstm", "kalman_filter", "garch"])
def test_other_loop_compiles(name):
    inputs = LOOPS[name].inputs(TRACED_LENGTH, torch.bfloat16, "meta", key=64, value=64, width=32)
    assert launches_of(LOOPS[name].function, inputs, LOOPS[name].lowering)


@pytest.mark.parametrize(
    ("name", "dtype"), [("gated_delta_product_of_three", torch.bfloat16), ("delta_with_memory", torch.float16)]
)
def test_256_keys_fit(name, dtype):
    inputs = LOOPS[name].inputs(TRACED_LENGTH, dtype, "meta", key=256, value=256)
    assert launches_of(LOOPS[name].function, inputs, "chunked")
