"""Generated kernels compile for an H100 and fit on it. The interpreter accepts much that Triton's compiler refuses."""

import re
import subprocess
from dataclasses import replace

import pytest
import torch
import triton

from benchmarks import workloads
from tests.checks import split_in_time
from tests.formulas import FORMULAS, draw_inputs
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.trace import trace_region

SHARED_BYTES = 227 * 1024


def first_guess(function, inputs):
    region = trace_region(function, inputs)
    space = PairwiseSpace(region)
    return compile_kernel(space.build(space.starts()[0]), region, cuda_target((9, 0)))


def unwritten_uniform_registers(cubin, folder):
    """Uniform registers that an addition reads before any instruction above it has named them."""
    (folder / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", folder / "kernel.cubin"], text=True)
    seen, unwritten = set(), []
    for name, operands in re.findall(r"\*/\s+(?:@\S+ )?(\S+) ([^;]*);", listing):
        registers = [int(number) for number in re.findall(r"\bUR(\d+)", operands)]
        if name.startswith("UIADD3"):
            unwritten += [register for register in registers[1:] if register not in seen]
        seen.update(registers)
        if registers and (".64" in name or "WIDE" in name):
            seen.add(registers[0] + 1)
    return unwritten


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "normalized_linear" else pytest.mark.slow) for n in workloads.ATTENTION]
)
def test_workload_uses_tensor_cores_and_assembles_soundly(name, tmp_path):
    function = workloads.ATTENTION[name]
    main = first_guess(function, workloads.make_inputs(function, device="meta"))[-1]
    assert "wgmma" in main.ptx
    assert main.shared_bytes <= SHARED_BYTES
    assert unwritten_uniform_registers(main.cubin, tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_compiles(name):
    function, _ = FORMULAS[name]
    launches = first_guess(function, draw_inputs(function, time=300, dim=64, dtype=torch.bfloat16))
    assert 0 < max(launch.shared_bytes for launch in launches) <= SHARED_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, lowering) in FORMULAS.items() if lowering == "chunked"][::3])
def test_summaries_and_the_other_layouts_compile(name, tmp_path):
    function, _ = FORMULAS[name]
    region = trace_region(function, draw_inputs(function, time=300, dim=64, dtype=torch.bfloat16))
    space = PairwiseSpace(region)
    schedule = replace(split_in_time(space, rows=64)[1], values=64)
    for launch in compile_kernel(space.build(schedule), region, cuda_target((9, 0))):
        assert launch.shared_bytes <= SHARED_BYTES
        assert unwritten_uniform_registers(launch.cubin, tmp_path) == []


@pytest.mark.slow
def test_a_wide_head_with_a_normaliser_on_tensor_cores_fits():
    function = workloads.ATTENTION["matrix_lstm"]
    region = trace_region(function, workloads.make_inputs(function, dim=256, device="meta"))
    space = PairwiseSpace(region)
    kernel = space.build(next(start for start in space.starts() if start.scan_by_dot))
    assert max(launch.shared_bytes for launch in compile_kernel(kernel, region, cuda_target((9, 0)))) <= SHARED_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("name", ["normalized_linear", "forgetting"])
def test_wide_heads_fit_in_shared_memory(name, dim, dtype):
    function = workloads.ATTENTION[name]
    launches = first_guess(function, workloads.make_inputs(function, dim=dim, dtype=dtype, device="meta"))
    assert max(launch.shared_bytes for launch in launches) <= SHARED_BYTES
