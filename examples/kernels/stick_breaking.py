# Generated from `stick_breaking` in benchmarks/workloads/attention.py.
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def fill_magnitudes(
    in1, in2, magnitudes,
    N_B1: tl.constexpr, N_J: tl.constexpr, N_PART: tl.constexpr,
    in1_stride0: tl.constexpr, in1_stride1: tl.constexpr, in1_stride2: tl.constexpr,
    in2_stride0: tl.constexpr, in2_stride1: tl.constexpr, in2_stride2: tl.constexpr,
    magnitudes_stride0: tl.constexpr, magnitudes_stride1: tl.constexpr,
):
    # These sums are finite only if every column is.
    program = tl.program_id(0)
    part = program % N_PART
    x0 = program // N_PART
    b1 = x0 % N_B1
    b0 = x0 // N_B1
    c = tl.arange(0, 64)
    j_even = N_J % 64 == 0
    d = tl.arange(0, 64)
    b0_int64 = tl.cast(b0, tl.int64)
    b1_int64 = tl.cast(b1, tl.int64)
    in1_start = in1 + b0_int64 * in1_stride0 + b1_int64 * in1_stride1
    in1_offsets = (c * in1_stride2)[:, None] + d[None, :]
    in2_start = in2 + b0_int64 * in2_stride0 + b1_int64 * in2_stride1
    in2_offsets = (c * in2_stride2)[:, None] + d[None, :]
    sizes = tl.full([64], 0.0, tl.float32)
    for j0 in range(part * 64, N_J, 1024):
        j = j0 + c
        j_valid = (j < N_J) | j_even
        j0_int64 = tl.cast(j0, tl.int64)
        in1_j_d0 = tl.load(in1_start + j0_int64 * in1_stride2 + in1_offsets, mask=j_valid[:, None], other=0.0)
        in2_j_d0 = tl.load(in2_start + j0_int64 * in2_stride2 + in2_offsets, mask=j_valid[:, None], other=0.0)
        x1 = tl.sum(tl.abs(in1_j_d0.to(tl.float32)), 1) + tl.sum(tl.abs(in2_j_d0.to(tl.float32)), 1)
        sizes = sizes + tl.where(j_valid, x1, 0.0)
    magnitudes_start = magnitudes + b0_int64 * magnitudes_stride0 + b1_int64 * magnitudes_stride1
    tl.store(magnitudes_start + tl.cast(part, tl.int64), tl.sum(sizes, 0))


@triton.jit
def streamed(
    in0, in1, in2, magnitudes, out0,
    N_B0: tl.constexpr, N_B1: tl.constexpr, N_I: tl.constexpr,
    N_J: tl.constexpr, in0_stride0: tl.constexpr, in0_stride1: tl.constexpr,
    in0_stride2: tl.constexpr, in1_stride0: tl.constexpr, in1_stride1: tl.constexpr,
    in1_stride2: tl.constexpr, in2_stride0: tl.constexpr, in2_stride1: tl.constexpr,
    in2_stride2: tl.constexpr, magnitudes_stride0: tl.constexpr, magnitudes_stride1: tl.constexpr,
    out0_stride0: tl.constexpr, out0_stride1: tl.constexpr, out0_stride2: tl.constexpr,
):
    # One block of rows against tiles of columns. The score matrix is never stored.
    program = tl.program_id(0)
    b1 = program % N_B1
    x0 = program // N_B1
    b0 = x0 % N_B0
    i0 = ((N_I + 63) // 64 - 1 - x0 // N_B0) * 64
    e = tl.arange(0, 64)
    r = tl.arange(0, 64)
    i = i0 + r
    i_even = N_I % 64 == 0
    i_valid = (i < N_I) | i_even
    last = tl.minimum(i0 + 63, N_J)
    inner_stop = tl.minimum(i0, N_J) // 64 * 64
    b0_int64 = tl.cast(b0, tl.int64)
    b1_int64 = tl.cast(b1, tl.int64)
    part = tl.arange(0, 16)
    magnitudes_start = magnitudes + b0_int64 * magnitudes_stride0 + b1_int64 * magnitudes_stride1
    magnitudes_part = tl.load(magnitudes_start + part)
    is_finite = tl.sum(magnitudes_part, 0) < float("inf")
    x1 = inner_stop + (last - 1) // 64 * 64
    c = tl.arange(0, 64)
    j_even = N_J % 64 == 0
    d = tl.arange(0, 64)
    i0_int64 = tl.cast(i0, tl.int64)
    in0_start = in0 + b0_int64 * in0_stride0 + b1_int64 * in0_stride1 + i0_int64 * in0_stride2
    in0_i_d0 = tl.load(in0_start + ((r * in0_stride2)[:, None] + d[None, :]), mask=i_valid[:, None], other=0.0)
    in1_start = in1 + b0_int64 * in1_stride0 + b1_int64 * in1_stride1
    in1_offsets = (c * in1_stride2)[:, None] + d[None, :]
    c_to = tl.arange(0, 64)
    triangle = tl.where(c_to[None, :] < c[:, None], 1.0, 0.0).to(tl.bfloat16)
    in2_start = in2 + b0_int64 * in2_stride0 + b1_int64 * in2_stride1
    in2_offsets = (c * in2_stride2)[:, None] + e[None, :]
    running = tl.full([64], 0.0, tl.float32)
    result = tl.full([64, 64], 0.0, tl.float32)
    for j0 in range(inner_stop, last, 64):
        j0_reversed = x1 - j0
        j = j0_reversed + c
        j_valid = (j < N_J) | j_even
        x2 = (i[:, None] >= (j + 1)[None, :]) & (i[:, None] >= j[None, :])
        j0_reversed_int64 = tl.cast(j0_reversed, tl.int64)
        in1_j_d0 = tl.load(in1_start + j0_reversed_int64 * in1_stride2 + in1_offsets, mask=j_valid[:, None], other=0.0)
        dots = tl.dot(in0_i_d0, tl.trans(in1_j_d0))
        x3 = tl.exp2(-0.18033688 * tl.abs(dots))
        x4 = tl.where(x3 < 0.00048828125, x3, 0.693147181 * libdevice.fast_log2f(1.0 + x3))
        x5 = tl.where(x2, tl.minimum(-0.125 * dots, 0.0, tl.PropagateNan.ALL) - x4, 0.0)
        terms = tl.where(j_valid[None, :], x5, 0.0)
        x6 = (terms.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        x7 = tl.dot((terms - x6).to(tl.bfloat16), triangle, terms + running[:, None])
        next_running = running + tl.sum(terms, 1)
        x8 = tl.minimum(0.125 * dots, 0.0, tl.PropagateNan.ALL) - x4 + (tl.dot(x6.to(tl.bfloat16), triangle, x7) - x5)
        weights = tl.where(j_valid[None, :], tl.where(x2, tl.exp2(1.44269504 * x8), 0.0), 0.0)
        in2_j_e = tl.load(in2_start + j0_reversed_int64 * in2_stride2 + in2_offsets, mask=j_valid[:, None], other=0.0)
        next_result = tl.dot(weights.to(tl.bfloat16), in2_j_e, result)
        running, result = next_running, next_result
    x2 = (inner_stop - 1) // 64 * 64
    for leg in range(0, 5):
        leg_start = tl.minimum(leg * leg * 192, inner_stop)
        x3 = leg + 1
        leg_end = tl.where(leg < 4, tl.minimum(x3 * x3 * 192, inner_stop), inner_stop)
        x4 = tl.max(tl.where(i_valid, tl.where(running <= -105.0, 0, 1), 0), 0)
        has_faded = is_finite & (x4 == 0)
        running_2 = running
        for j0 in range(leg_start, tl.where(has_faded, leg_start, leg_end), 64):
            j0_reversed = x2 - j0
            j0_reversed_int64 = tl.cast(j0_reversed, tl.int64)
            in1_j_d0 = tl.load(in1_start + j0_reversed_int64 * in1_stride2 + in1_offsets)
            dots = tl.dot(in0_i_d0, tl.trans(in1_j_d0))
            x5 = tl.exp2(-0.18033688 * tl.abs(dots))
            x6 = tl.where(x5 < 0.00048828125, x5, 0.693147181 * libdevice.fast_log2f(1.0 + x5))
            terms = tl.minimum(-0.125 * dots, 0.0, tl.PropagateNan.ALL) - x6
            x7 = (terms.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            x8 = tl.dot((terms - x7).to(tl.bfloat16), triangle, terms + running_2[:, None])
            next_running = running_2 + tl.sum(terms, 1)
            x9 = tl.minimum(0.125 * dots, 0.0, tl.PropagateNan.ALL) - x6 + (tl.dot(x7.to(tl.bfloat16), triangle, x8) - terms)
            weights = tl.exp2(1.44269504 * x9)
            in2_j_e = tl.load(in2_start + j0_reversed_int64 * in2_stride2 + in2_offsets)
            next_result = tl.dot(weights.to(tl.bfloat16), in2_j_e, result)
            running_2, result = next_running, next_result
        running, result = running_2, result
    out0_start = out0 + b0_int64 * out0_stride0 + b1_int64 * out0_stride1 + i0_int64 * out0_stride2
    tl.store(out0_start + ((r * out0_stride2)[:, None] + e[None, :]), result.to(tl.bfloat16), mask=i_valid[:, None])
