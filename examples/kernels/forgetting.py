# Generated from `forgetting` in benchmarks/workloads/attention.py.
import triton
import triton.language as tl


@triton.jit
def fill_buffer0(
    buffer0, in3,
    N_B1: tl.constexpr, N_T: tl.constexpr, buffer0_stride0: tl.constexpr,
    buffer0_stride1: tl.constexpr, in3_stride0: tl.constexpr, in3_stride1: tl.constexpr,
):
    # The running sum along one axis.
    program = tl.program_id(0)
    b1 = program % N_B1
    b0 = program // N_B1
    c = tl.arange(0, 2048)
    t_even = N_T % 2048 == 0
    b0_int64 = tl.cast(b0, tl.int64)
    b1_int64 = tl.cast(b1, tl.int64)
    in3_start = in3 + b0_int64 * in3_stride0 + b1_int64 * in3_stride1
    x0 = c == 2047
    buffer0_start = buffer0 + b0_int64 * buffer0_stride0 + b1_int64 * buffer0_stride1
    carry = tl.cast(0.0, tl.float64)
    for t0 in range(0, N_T, 2048):
        t = t0 + c
        t_valid = (t < N_T) | t_even
        t0_int64 = tl.cast(t0, tl.int64)
        in3_t = tl.load(in3_start + t0_int64 + c, mask=t_valid, other=0.0)
        running = tl.cumsum(in3_t.to(tl.float64), 0) + carry
        tl.store(buffer0_start + t0_int64 + c, running.to(tl.float32), mask=t_valid)
        carry = tl.sum(tl.where(x0, running, 0.0), 0)


@triton.jit
def streamed(
    buffer0, in0, in1, in2, out0,
    N_B0: tl.constexpr, N_B1: tl.constexpr, N_I: tl.constexpr,
    N_J: tl.constexpr, buffer0_stride0: tl.constexpr, buffer0_stride1: tl.constexpr,
    in0_stride0: tl.constexpr, in0_stride1: tl.constexpr, in0_stride2: tl.constexpr,
    in1_stride0: tl.constexpr, in1_stride1: tl.constexpr, in1_stride2: tl.constexpr,
    in2_stride0: tl.constexpr, in2_stride1: tl.constexpr, in2_stride2: tl.constexpr,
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
    last = tl.minimum(i0 + 64, N_J)
    inner_stop = tl.minimum(i0 + 1, N_J) // 64 * 64
    c = tl.arange(0, 64)
    j_even = N_J % 64 == 0
    d = tl.arange(0, 64)
    b0_int64 = tl.cast(b0, tl.int64)
    b1_int64 = tl.cast(b1, tl.int64)
    i0_int64 = tl.cast(i0, tl.int64)
    in0_start = in0 + b0_int64 * in0_stride0 + b1_int64 * in0_stride1 + i0_int64 * in0_stride2
    in0_i_d0 = tl.load(in0_start + ((r * in0_stride2)[:, None] + d[None, :]), mask=i_valid[:, None], other=0.0)
    in1_start = in1 + b0_int64 * in1_stride0 + b1_int64 * in1_stride1
    in1_offsets = (c * in1_stride2)[:, None] + d[None, :]
    buffer0_start = buffer0 + b0_int64 * buffer0_stride0 + b1_int64 * buffer0_stride1
    buffer0_i = tl.load(buffer0_start + i0_int64 + r, mask=i_valid, other=0.0)
    in2_start = in2 + b0_int64 * in2_stride0 + b1_int64 * in2_stride1
    in2_offsets = (c * in2_stride2)[:, None] + e[None, :]
    peak = tl.full([64], float("-inf"), tl.float32)
    result = tl.full([64, 64], 0.0, tl.float32)
    total = tl.full([64], 0.0, tl.float32)
    for j0 in range(0, inner_stop, 64):
        j0_int64 = tl.cast(j0, tl.int64)
        in1_j_d0 = tl.load(in1_start + j0_int64 * in1_stride2 + in1_offsets)
        dots = tl.dot(in0_i_d0, tl.trans(in1_j_d0))
        buffer0_j = tl.load(buffer0_start + j0_int64 + c)
        scores = 0.125 * dots + buffer0_i[:, None] - buffer0_j[None, :]
        next_peak = tl.maximum(peak, tl.max(scores, 1))
        x1 = tl.where(~(next_peak == float("-inf")), next_peak, 0.0)
        fade = tl.exp2(1.44269504 * (peak - x1))
        weights = tl.exp2(1.44269504 * (scores - x1[:, None]))
        in2_j_e = tl.load(in2_start + j0_int64 * in2_stride2 + in2_offsets)
        next_result = tl.dot(weights.to(tl.bfloat16), in2_j_e, result * fade[:, None])
        next_total = total * fade + tl.sum(weights, 1)
        peak, result, total = next_peak, next_result, next_total
    for j0 in range(inner_stop, last, 64):
        j = j0 + c
        j_valid = (j < N_J) | j_even
        j0_int64 = tl.cast(j0, tl.int64)
        in1_j_d0 = tl.load(in1_start + j0_int64 * in1_stride2 + in1_offsets, mask=j_valid[:, None], other=0.0)
        dots = tl.dot(in0_i_d0, tl.trans(in1_j_d0))
        buffer0_j = tl.load(buffer0_start + j0_int64 + c, mask=j_valid, other=0.0)
        x1 = tl.where(i[:, None] >= j[None, :], 0.125 * dots + buffer0_i[:, None] - buffer0_j[None, :], float("-inf"))
        scores = tl.where(j_valid[None, :], x1, float("-inf"))
        next_peak = tl.maximum(peak, tl.max(scores, 1))
        x2 = tl.where(~(next_peak == float("-inf")), next_peak, 0.0)
        fade = tl.exp2(1.44269504 * (peak - x2))
        weights = tl.where(j_valid[None, :], tl.exp2(1.44269504 * (x1 - x2[:, None])), 0.0)
        in2_j_e = tl.load(in2_start + j0_int64 * in2_stride2 + in2_offsets, mask=j_valid[:, None], other=0.0)
        next_result = tl.dot(weights.to(tl.bfloat16), in2_j_e, result * fade[:, None])
        next_total = total * fade + tl.sum(weights, 1)
        peak, result, total = next_peak, next_result, next_total
    out0_start = out0 + b0_int64 * out0_stride0 + b1_int64 * out0_stride1 + i0_int64 * out0_stride2
    tl.store(out0_start + ((r * out0_stride2)[:, None] + e[None, :]), (result / total[:, None]).to(tl.bfloat16), mask=i_valid[:, None])
