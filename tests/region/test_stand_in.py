"""Tensors without data can claim a GPU that is not there."""

import pytest
import torch
import torch.nn.functional as F

from torch_kband.cache.fingerprint import under_precision
from torch_kband.region.graph import Gradient, TensorSpec
from torch_kband.region.rolling.program import rolled
from torch_kband.region.stand_in import as_on_gpu

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA")


def scores(x):
    normal = F.layer_norm(x, [8])
    return F.logsigmoid(normal @ normal.transpose(0, 1)) @ x


def loop(x):
    state, outputs = x.new_zeros(8), []
    for row in x.unbind():
        outputs.append(state := F.logsigmoid(state + row))
    return torch.stack(outputs)


@pytest.mark.parametrize("precision", ["", "tf32"])
@pytest.mark.parametrize("function", [scores, loop])
def test_it_is_the_region_that_a_gpu_traces(function, precision):
    specs = [TensorSpec.contiguous((12, 8), torch.bfloat16)]
    with under_precision(precision):
        on_cpu, on_gpu = (rolled(function, specs, [torch.device(name)]) for name in ("cpu", "cuda:0"))
        assert on_cpu != on_gpu and bool(on_gpu.loops) == (function is loop)
        assert not any(x.has_empty_tensor for x in (on_gpu, *(loop.body for loop in on_gpu.loops)))
        assert as_on_gpu(on_cpu).key == on_gpu.key
        assert as_on_gpu(Gradient(on_cpu, (0,), (0,)).region).key == Gradient(on_gpu, (0,), (0,)).region.key
