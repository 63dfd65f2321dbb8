"""Custom ops as their users write them, each with a Triton kernel of its own."""

import math
import os

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton
from triton.language import exp

FLOOR = tl.constexpr(-0.5)
SETTINGS = {"gain": 2.0}


def op(function):
    """With a first argument that the one result is like."""
    made = torch.library.custom_op(f"own::{function.__name__}", function, mutates_args=())
    made.register_fake(lambda x, *args, **kwargs: x.new_empty(x.shape))
    return made


@triton.jit
def floored(x, scale=1.0):
    return tl.maximum(x, FLOOR) * scale


@triton.jit
def _leaky(x, bias, out, n, gain, stride, MODE: tl.constexpr, ACT: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i * stride, mask=i < n).to(tl.float32) * gain
    if bias is not None:
        v += tl.load(bias + i, mask=i < n)
    if MODE == "turn":
        v *= math.pi
    tl.store(out + i, ACT(v), mask=i < n)


@op
def leaky(x: Tensor, bias: Tensor | None = None, mode: str = "turn") -> Tensor:
    flat = x.contiguous().view(-1)
    out, n = torch.empty_like(flat), flat.numel()
    _leaky[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](
        flat, bias, out, n, SETTINGS["gain"], flat.stride(0), mode, floored, BLOCK=32
    )
    return out.view(x.shape)


def leaky_formula(x, gain=2.0, floor=-0.5):
    return (x * gain * math.pi).clamp(min=floor)


@triton.jit
def _softmax(x, out, tops, row_stride, width, WIDTH: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * row_stride + j, mask=j < width, other=-float("inf"))
    top = tl.max(v, 0)
    e = exp(v - top)
    tl.store(out + row * width + j, e / tl.sum(e, 0), mask=j < width)
    tl.store(tops + row, top)


@triton_op("own::later_softmax", mutates_args=())
def later_softmax(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x[:, 3:]
    out, tops = x.new_empty(x.shape), x.new_empty(len(x))
    wrap_triton(_softmax)[(len(x),)](x, out, tops, x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out, tops


@triton.jit
def _block_sums(x, sums, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + i, mask=i < n, other=0.0), 0))


@triton.jit
def _block_scans(x, sums, out, n, BLOCK: tl.constexpr, COUNT: tl.constexpr):
    i, k = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, COUNT)
    before = tl.sum(tl.load(sums + k, mask=k < tl.program_id(0), other=0.0), 0)
    tl.store(out + i, before + tl.cumsum(tl.load(x + i, mask=i < n, other=0.0), 0), mask=i < n)


@op
def scan(x: Tensor) -> Tensor:
    count = (len(x) + 63) // 64
    sums, out = x.new_empty(count), torch.empty_like(x)
    _block_sums[(count,)](x, sums, len(x), 64)
    _block_scans[(count,)](x, sums, out, len(x), 64, triton.next_power_of_2(count))
    return out


def no_tiny_blocks(configs, named, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] > 2]


@triton.autotune(
    [triton.Config({"BLOCK": 2**power}, num_warps=warps) for power in (1, 6, 5, 7, 8, 9) for warps in (2, 4)],
    key=["n"],
    prune_configs_by={"early_config_prune": no_tiny_blocks},
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def _squares(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i) if EVEN else tl.load(x + i, mask=i < n, other=0.0)
    tl.atomic_add(total, tl.sum(v * v, 0))


@torch.library.custom_op("own::squares", mutates_args=())
def squares(x: Tensor) -> Tensor:
    total = torch.full((), 1.5, device=x.device)
    _squares[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
    return total


squares.register_fake(lambda x: x.new_empty(()))


@triton.jit
def _centred(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n, other=0.0)
    tl.store(out + i, v - tl.sum(v, 0) / BLOCK, mask=i < n)


@op
def centred(x: Tensor) -> Tensor:
    """BLOCK looks like a block size, and is the length of a row."""
    out = torch.empty_like(x)
    _centred[(len(x),)](x, out, x.numel(), x.shape[1])
    return out


@triton.jit
def _normed(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n, other=0.0).to(tl.float32)
    tl.store(out + i, v * tl.rsqrt(tl.sum(v * v, 0) / BLOCK + 1e-6), mask=i < n)


@op
def normed(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _normed[(len(x),)](x, out, x.numel(), x.shape[1])
    return out


@triton.jit
def _log_sums(x, out, width, BLOCK: tl.constexpr):
    top, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        v = tl.load(x + tl.program_id(0) * width + j, mask=j < width, other=-float("inf"))
        new = tl.maximum(top, tl.max(v, 0))
        total, top = total * tl.exp(top - new) + tl.sum(tl.exp(v - new), 0), new
    tl.store(out + tl.program_id(0), top + tl.log(total))


@torch.library.custom_op("own::log_sums", mutates_args=())
def log_sums(x: Tensor) -> Tensor:
    """With a smaller BLOCK, a row that starts with a block of minus infinity gives NaN."""
    out = x.new_empty(len(x))
    _log_sums[(len(x),)](x, out, x.shape[1], 64)
    return out


log_sums.register_fake(lambda x: x.new_empty(len(x)))


@triton.jit
def _picked(x, places, out, n: tl.int64, flip, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + tl.load(places + i, mask=i < n, other=0), mask=i < n)
    tl.store(out + i, tl.where(flip, -v, v), mask=i < n)


@op
def picked(x: Tensor, places: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _picked[(triton.cdiv(len(x), 32),)](x, places, out, len(x), True, 32)
    return out


def product_kernel(shift):
    @triton.heuristics({"STEPS": lambda args: triton.cdiv(args["k"], args["BK"])})
    @triton.jit
    def _product(a, b, out, m, n, k, STEPS, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SUM: tl.constexpr):
        i = tl.program_id(0) // tl.cdiv(n, BN) * BM + tl.arange(0, BM)[:, None]
        j = tl.program_id(0) % tl.cdiv(n, BN) * BN + tl.arange(0, BN)[None, :]
        total = tl.zeros((BM, BN), SUM)
        for step in range(STEPS):
            inner = step * BK + tl.arange(0, BK)
            left = tl.load(a + i * k + inner[None, :], mask=(i < m) & (inner[None, :] < k), other=0.0)
            right = tl.load(b + inner[:, None] * n + j, mask=(j < n) & (inner[:, None] < k), other=0.0)
            total += tl.dot(left, right, input_precision="ieee")
        tl.store(out + i * n + j, total + shift, mask=(i < m) & (j < n))

    return _product


KERNELS = {"product": product_kernel(tl.constexpr(3))}


@torch.library.custom_op("own::product", mutates_args=())
def product(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = torch.zeros(m, n, device=a.device)
    KERNELS["product"][lambda meta: (triton.cdiv(m, meta["BM"]) * -(-n // meta["BN"]),)](
        a, b, out, m, n, k, BM=16, BN=32, BK=16, SUM=tl.float32, num_stages=2
    )
    return out


product.register_fake(lambda a, b: a.new_empty(len(a), b.shape[1]))


@op
def with_other_work(x: Tensor) -> Tensor:
    doubled, out = x * 2, torch.empty_like(x)
    _centred[(len(x),)](doubled, out, x.numel(), x.shape[1])
    return out


@op
def reading_values(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _centred[(len(x),)](x, out, int(x[0, 0]), x.shape[1])
    return out


@op
def returning_a_part(x: Tensor) -> Tensor:
    out = x.new_empty(len(x) + 1, x.shape[1])
    _centred[(len(x),)](x, out, x.numel(), x.shape[1])
    return out[:-1]


@op
def in_clusters(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _centred[(len(x),)](x, out, x.numel(), x.shape[1], num_ctas=2)
    return out


@triton.jit
def _noise(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.rand(1, tl.arange(0, BLOCK)))


@op
def noise(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _noise[(1,)](out, x.numel())
    return out


@op
def by_environment(x: Tensor) -> Tensor:
    out, n, gain = torch.empty_like(x), len(x), float(os.getenv("OWN_GAIN", "2")) * len(SETTINGS)
    _leaky[(triton.cdiv(n, 32),)](x, None, out, n, gain, 1, "turn", floored, 32)
    return out


@op
def by_offset(x: Tensor) -> Tensor:
    out, offset = torch.empty_like(x), lambda tensor: tensor.storage_offset()
    _centred[(len(x),)](x, out, x.numel() - offset(x), x.shape[1])
    return out


@triton.jit
def _shifted_blocks(x, shifts, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(shifts + tl.program_id(0)), mask=i < n)


@op
def shifted_blocks(x: Tensor, shifts: Tensor) -> Tensor:
    """While all shifts are equal, as in a warm-up, any larger block gives the same."""
    out = torch.empty_like(x)
    _shifted_blocks[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, shifts, out, len(x), 32)
    return out


@triton.jit
def _flagged(x, out, flags, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n, other=0.0)
    tl.store(out + i, 2 * v, mask=i < n)
    tl.store(flags + tl.program_id(0), 1, mask=tl.sum((v != v).to(tl.int32), 0) > 0)


@triton_op("own::flagged", mutates_args=())
def flagged(x: Tensor) -> tuple[Tensor, Tensor]:
    """Without a NaN, any block gives the same."""
    out, flags = torch.empty_like(x), x.new_zeros(triton.cdiv(len(x), 32), dtype=torch.int32)
    wrap_triton(_flagged)[(len(flags),)](x, out, flags, len(x), 32)
    return out, flags


@op
def overwriting(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _centred[(len(x),)](x, out, x.numel(), x.shape[1])
    _centred[(len(x),)](out, x, x.numel(), x.shape[1])
    return out
