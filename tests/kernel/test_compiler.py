import contextvars

import pytest
import torch
import triton
from triton.runtime import _allocation

from torch_kband.kernel import compiler
from torch_kband.kernel.binding import bind
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.runner import Runner
from torch_kband.region.trace import trace_region

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def described(x, out, M: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [M, 64], [64, 1], [32, 64])
    target = tl.make_tensor_descriptor(out, [M, 64], [64, 1], [32, 64])
    target.store([tl.program_id(0) * 32, 0], source.load([tl.program_id(0) * 32, 0]) * 2)

@triton.jit
def plain(x, out, M: tl.constexpr):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out + at, tl.load(x + at, at < M * 64) * 2, at < M * 64)
"""


def doubling(function, x):
    launch = Launch(function, ("cdiv(in0.shape[0], 32)",), ("in0", "out0", "in0.shape[0]"), max_registers=64)
    return Kernel(SOURCE, (launch,)), trace_region(lambda x: x * 2, [x])


@pytest.mark.parametrize(("function", "scratch"), [("described", True), ("plain", False)])
def test_only_descriptors_need_scratch(function, scratch):
    [call] = bind(*doubling(function, torch.empty(100, 64))).calls
    binary = compiler.compile_call(call, compiler.named_target("sm_90"))
    assert (binary.metadata.global_scratch_size > 0) == scratch
    assert binary.metadata.global_scratch_align <= 512


def test_the_users_allocator_is_back_after_a_launch_that_fails():
    def launch(seen):
        seen.append(_allocation._allocator.get())
        raise RuntimeError("launch failed")

    def as_a_user():
        own, seen = object(), []
        triton.set_allocator(own)
        with pytest.raises(RuntimeError, match="launch failed"):
            compiler._run_with_scratch(launch, seen)
        assert seen == [compiler._scratch] and _allocation._allocator.get() is own

    contextvars.copy_context().run(as_a_user)


@pytest.mark.parametrize(("rows", "buffer_loads"), [(128, True), (2**23, False)])
def test_amd_gets_buffer_loads_only_under_2_gb(rows, buffer_loads):
    kernel, region = doubling("plain", torch.empty(rows, 64, device="meta"))
    [compiled] = compiler.compile_kernel(kernel, region, compiler.named_target("gfx942"))
    assert (compiled.threads, compiled.spills) == (256, 0) and 0 < compiled.registers < 64
    assert ("buffer_load" in compiled.amdgcn) == buffer_loads


@pytest.mark.gpu
def test_descriptors_run_and_replay_in_a_cuda_graph():
    x, allocator = torch.randn(100, 64, device="cuda"), _allocation._allocator.get()
    runner = Runner(*doubling("described", x), x.device)
    assert torch.equal(runner(x)[0], x * 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        [out] = runner(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, x * 2)
    assert _allocation._allocator.get() is allocator


def test_descriptors_are_interpreted_up_to_a_ragged_edge():
    x = torch.randn(100, 64)
    assert torch.equal(Runner(*doubling("described", x), "cpu")(x)[0], x * 2)
