import threading
import warnings

import pytest
import torch

from torch_kband.kernel.compiler import GPUTarget, compile_kernel
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Buffer, Kernel, Launch
from torch_kband.kernel.runner import Runner
from torch_kband.region.trace import trace_region

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

TILE = """
@triton.jit
def twice(x):
    return x + x

@triton.jit
def affine(a, b, c, d):
    return a * c, b * c + d

@triton.jit
def branching_maximum(a, b):
    if b > a:
        a = b
    return a

@triton.jit
def tile(a, b, out, n, A0: tl.constexpr, A1: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)[:, None]
    j = tl.arange(0, N)[None, :]
    x = tl.load(a + i * A0 + j * A1, mask=j < n, other=0.0)
    y = tl.load(b + i * N + j)
    {}
    tl.store(out + i * N + j, z)
"""


def tile_kernel(body):
    arguments = ("in0", "in1", "out0", "in0.shape[1]", "in0.stride(0)", "in0.stride(-1)", "in1.shape[0]")
    return Kernel(HEADER + TILE.format(body.replace("\n", "\n    ")), (Launch("tile", ("1",), arguments),))


def tile_runner(body, x, y, dtype=None):
    region = trace_region(lambda x, y: y.to(dtype or y.dtype).clone(), [x, y])
    return Runner(tile_kernel(body), region, x.device)


def run_tile(body, x, y, dtype=None):
    return tile_runner(body, x, y, dtype)(x, y)[0]


def pair(device="cpu", dtype=torch.float32, size=16):
    return torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype).unbind()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("z = x * y", lambda x, y: x * y),
        ("z = twice(x) - y", lambda x, y: x + x - y),
        ("z = -x * 0.5", lambda x, y: -x * 0.5),
        (
            "z = tl.where((x > y) & (x < 1), x, tl.full((N, N), 3, tl.bfloat16))",
            lambda x, y: x.where((x > y) & (x < 1), 3),
        ),
        ("z = (i - j).to(tl.bfloat16)", lambda x, y: (torch.arange(16)[:, None] - torch.arange(16)).to(x)),
        ("z = x.to(tl.int32)", lambda x, y: x.int().to(x)),
    ],
)
def test_bfloat16_arithmetic_is_exact(device, body, expected):
    x, y = pair(device, torch.bfloat16)
    assert torch.equal(run_tile(body, x, y), expected(x, y))


def test_bfloat16_sum():
    x, y = pair(dtype=torch.bfloat16)
    assert torch.equal(run_tile("z = tl.sum(x, 1)[:, None]", x, y), x.sum(1, keepdim=True).expand(16, 16))


@pytest.mark.parametrize("device", DEVICES)
def test_casts_to_bfloat16_round_to_nearest_even(device):
    x, y = pair(device)
    special = [1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, 3.4e38, -3.4e38, torch.inf, torch.nan, 1e-39, 2.0**-134, -0.0]
    x[0, : len(special)] = torch.tensor(special)
    torch.testing.assert_close(run_tile("z = x", x, y, torch.bfloat16), x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "option", "low", "high"),
    [
        (torch.bfloat16, "", 0, 1e-6),
        (torch.float16, "", 0, 1e-6),
        (torch.float32, "", 1e-4, 2e-3),
        (torch.float32, "input_precision='tf32'", 1e-4, 2e-3),
        (torch.float32, "input_precision='tf32x3'", 0, 1e-6),
        (torch.float32, "input_precision='ieee'", 0, 1e-6),
    ],
)
def test_dot_has_the_precision_of_a_gpu(device, dtype, option, low, high):
    x, y = pair(device, dtype)
    truth = x.double() @ y.double()
    assert low <= (run_tile(f"z = tl.dot(x, y, {option})", x, y, torch.float32) - truth).norm() / truth.norm() < high


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("product", ["tl.dot(x, y, {})", "tl.trans(tl.dot(tl.trans(y), tl.trans(x), {}))"])
def test_an_interpreted_dot_is_rounded_once_on_every_host(dtype, product):
    x, y = pair(dtype=dtype, size=64)
    result = run_tile("z = " + product.format("input_precision='ieee'"), x, y, torch.float32)
    assert torch.equal(result, (x.double() @ y.double()).float())


@pytest.mark.parametrize("device", DEVICES)
def test_library_functions_and_run_time_loops(device):
    x, y = pair(device)
    body = """z = tl.zeros((N, N), tl.float32) + tl.cumsum(x, 1) + y.max(1)[:, None] + tl.sum(y, 0)[None, :]
for step in range(tl.cdiv(n, 3), 0, -2):
    z += step.to(tl.float32)
for step in tl.range(1, min(n, 4), num_stages=2):
    z += tl.sigmoid(x) * step"""
    expected = x.cumsum(1) + y.amax(1, keepdim=True) + y.sum(0) + 12 + 6 * x.sigmoid()
    torch.testing.assert_close(run_tile(body, x, y), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scans_with_a_combining_function(device, axis):
    x, y = pair(device)
    state, states = 0, []
    for gate, drive in zip(x.unbind(axis), y.unbind(axis)):
        states.append(state := gate * state + drive)
    result = run_tile(f"_, z = tl.associative_scan((x, y), {axis}, affine)", x, y)
    torch.testing.assert_close(result, torch.stack(states, axis))
    result = run_tile(f"z = tl.associative_scan(x, {axis}, branching_maximum)", x, y)
    assert torch.equal(result, x.cummax(axis).values)


@pytest.mark.parametrize("device", DEVICES)
def test_libdevice(device):
    x, y = (value.abs() + 0.5 for value in pair(device))
    unary = ["tanh", "log1p", "expm1", "erf", "sin", "cos", "atan", "sinh", "cosh", "trunc"]
    terms = {f"{name}(x)": getattr(torch, name)(x) for name in unary}
    terms |= {"rint(x)": x.round(), "fast_log2f(x)": x.log2(), "fast_dividef(x, y)": x / y, "pow(2.0, y)": 2**y}
    body = "z = " + " + ".join(f"libdevice.{term}" for term in terms)
    torch.testing.assert_close(run_tile(body, x, y), sum(terms.values()))


@pytest.mark.parametrize("device", DEVICES)
def test_bool_tensors(device):
    x, y = (value > 0 for value in pair(device))
    assert torch.equal(run_tile("z = x & ~y", x, y), x & ~y)


@pytest.mark.parametrize("device", DEVICES)
def test_other_layouts_are_copied_to_the_verified_one(device):
    x, y = pair(device)
    runner = tile_runner("z = x + y", x, y)
    unaligned = torch.cat([y.new_zeros(1), y.flatten()])[1:].view(16, 16)
    assert torch.equal(runner(x.T, unaligned)[0], x.T + y)
    for overlapping in (x[:1].expand(16, 16), x.flatten()[:31].unfold(0, 16, 1)):
        assert torch.equal(tile_runner("z = x + y", overlapping, y)(overlapping.contiguous(), y)[0], overlapping + y)
    with pytest.raises(KernelError, match="in0 must be"):
        runner(x[:8], y)


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_pass_between_launches(device):
    source = """
@triton.jit
def step(source, target, n):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(target + i, tl.load(source + i, mask=i < n) + 1, mask=i < n)
"""
    hops = [("in0", "a"), ("a", "b"), ("b", "out0")]
    launches = tuple(Launch("step", ("cdiv(a.shape[0], 8)",), (*hop, "in0.shape[0]")) for hop in hops)
    buffers = (Buffer("a", ("in0.shape[0]",), "float32"), Buffer("b", ("a.shape[0]",), "float64"))
    for length in (0, 1, 21):
        x = torch.arange(float(length), device=device)
        runner = Runner(Kernel(HEADER + source, launches, buffers), trace_region(lambda x: x + 3, [x]), device)
        assert torch.equal(runner(x)[0], x + 3)


@pytest.mark.parametrize(
    ("body", "size", "message"),
    [
        ("z = tl.dot(x, y)", 8, "at least 16"),
        ("z = tl.load(b + i * N + j + 1)", 16, r"line \d+ `z = tl.load.*reads out of bounds: byte 1024 of in1"),
        ("z = x\ntl.store(out + i * N + j - 1, z)", 16, "writes out of bounds"),
        ("z = x\ntl.store(b + i * N + j, z)", 16, "writes the input in1"),
        ("z = libdevice.tanh(x.to(tl.bfloat16))", 16, "does not take bf16"),
    ],
)
def test_interpreter_faults(body, size, message):
    x, y = (value.clone() for value in pair(size=size))
    with pytest.raises(KernelError, match=message):
        run_tile(body, x, y)


def test_interpreter_leaks_no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = run_tile("z = tl.max(tl.log(-tl.exp(x * 1000) - 1), 1)[:, None]", *pair())
    assert result.isnan().all()


def test_threads_take_turns_in_the_interpreter():
    x, y = pair()
    runners = [tile_runner(f"z = tl.cumsum(x, 0) * {n}", x, y) for n in range(4)]
    results = {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: runners[n](x, y)[0]})) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n in range(4):
        torch.testing.assert_close(results[n], x.cumsum(0) * n)


def test_compiles_for_a_gpu_after_interpreting(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, y = pair(dtype=torch.bfloat16, size=64)
    runner = tile_runner("z = libdevice.tanh(tl.dot(twice(x), y)) + x.sum(1)[:, None]", x, y)
    runner(x, y)
    [compiled] = compile_kernel(runner.kernel, runner.region, GPUTarget("cuda", 90, 32))
    assert "wgmma" in compiled.ptx
    assert (compiled.threads, compiled.spills) == (128, 0)
    assert 16 <= compiled.registers <= 255
    assert compiled.shared_bytes > 0
    with pytest.raises(KernelError, match=r"(?s)does not compile.*power of 2"):
        compile_kernel(tile_kernel("z = tl.arange(0, 3)"), runner.region, GPUTarget("cuda", 90, 32))


@pytest.mark.gpu
def test_first_call_can_be_captured_and_replayed_on_new_values():
    x, y = pair("cuda")
    runner, graph = tile_runner("z = x + y", x, y), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        [result] = runner(x, y)
    x.mul_(2)
    graph.replay()
    assert torch.equal(result, x + y)


@pytest.mark.gpu
def test_too_much_shared_memory_is_refused():
    with pytest.raises(KernelError, match="shared memory"):
        tile_runner("z = tl.dot(x, y)", *pair("cuda", torch.bfloat16, 256))
