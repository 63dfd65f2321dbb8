# Generated from `scalar_gated` in benchmarks/workloads/attention.py.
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
def chunked(
    buffer0, in0, in1, in2, out0,
    N_B1: tl.constexpr, N_E: tl.constexpr, N_I: tl.constexpr,
    N_J: tl.constexpr, buffer0_stride0: tl.constexpr, buffer0_stride1: tl.constexpr,
    in0_stride0: tl.constexpr, in0_stride1: tl.constexpr, in0_stride2: tl.constexpr,
    in1_stride0: tl.constexpr, in1_stride1: tl.constexpr, in1_stride2: tl.constexpr,
    in2_stride0: tl.constexpr, in2_stride1: tl.constexpr, in2_stride2: tl.constexpr,
    out0_stride0: tl.constexpr, out0_stride1: tl.constexpr, out0_stride2: tl.constexpr,
):
    # One chunk of time after another. The state holds all earlier columns, so the work is linear in time.
    program = tl.program_id(0)
    x0 = (N_E + 31) // 32
    x1 = program // x0
    b1 = x1 % N_B1
    b0 = x1 // N_B1
    e0 = program % x0 * 32
    e = tl.arange(0, 32)
    d = tl.arange(0, 64)
    r = tl.arange(0, 64)
    i_even = N_I % 64 == 0
    c = tl.arange(0, 64)
    j_even = N_J % 64 == 0
    x2 = N_J - 1
    b0_int64 = tl.cast(b0, tl.int64)
    b1_int64 = tl.cast(b1, tl.int64)
    in0_start = in0 + b0_int64 * in0_stride0 + b1_int64 * in0_stride1
    in0_offsets = (r * in0_stride2)[:, None] + d[None, :]
    buffer0_start = buffer0 + b0_int64 * buffer0_stride0 + b1_int64 * buffer0_stride1
    in1_start = in1 + b0_int64 * in1_stride0 + b1_int64 * in1_stride1
    in1_offsets = (c * in1_stride2)[:, None] + d[None, :]
    x3 = r[:, None] >= c[None, :]
    e0_int64 = tl.cast(e0, tl.int64)
    in2_start = in2 + b0_int64 * in2_stride0 + b1_int64 * in2_stride1 + e0_int64
    in2_offsets = (c * in2_stride2)[:, None] + e[None, :]
    out0_start = out0 + b0_int64 * out0_stride0 + b1_int64 * out0_stride1 + e0_int64
    out0_offsets = (r * out0_stride2)[:, None] + e[None, :]
    x4 = buffer0_start + tl.cast(tl.minimum(tl.maximum(0 - 1, 0), x2), tl.int64)
    x5 = N_I - 1
    x6 = x5 >= 0
    x7 = buffer0_start + tl.cast(tl.minimum(tl.maximum(0 + 63, 0), x2), tl.int64)
    result_state = tl.full([64, 32], 0.0, tl.float32)
    buffer0_before = tl.cast(tl.load(x4, mask=x6, other=0.0), tl.float32)
    buffer0_last = tl.cast(tl.load(x7, mask=x6, other=0.0), tl.float32)
    for t0 in range(0, N_I, 64):
        t0_int64 = tl.cast(t0, tl.int64)
        buffer0_start_2 = buffer0_start + t0_int64
        x8 = t0 + 64
        x9 = buffer0_start + tl.cast(tl.minimum(tl.maximum(x8 - 1, 0), x2), tl.int64)
        x10 = x5 >= x8
        next_buffer0_before = tl.load(x9, mask=x10, other=0.0)
        x11 = buffer0_start + tl.cast(tl.minimum(tl.maximum(x8 + 63, 0), x2), tl.int64)
        next_buffer0_last = tl.load(x11, mask=x10, other=0.0)
        i = t0 + r
        i_valid = (i < N_I) | i_even
        j = t0 + c
        j_valid = (j < N_J) | j_even
        in0_i_d0 = tl.load(in0_start + t0_int64 * in0_stride2 + in0_offsets, mask=i_valid[:, None], other=0.0)
        buffer0_i = tl.load(buffer0_start_2 + r, mask=i_valid, other=0.0)
        x12 = tl.dot(in0_i_d0, result_state.to(tl.bfloat16)) * tl.exp2(1.44269504 * (buffer0_i - buffer0_before))[:, None]
        in1_j_d0 = tl.load(in1_start + t0_int64 * in1_stride2 + in1_offsets, mask=j_valid[:, None], other=0.0)
        dots = tl.dot(in0_i_d0, tl.trans(in1_j_d0))
        buffer0_j = tl.load(buffer0_start_2 + c, mask=j_valid, other=0.0)
        x13 = tl.where(x3, buffer0_i[:, None] - buffer0_j[None, :], float("-inf"))
        weights = tl.where(j_valid[None, :], dots * tl.exp2(1.44269504 * x13), 0.0)
        in2_j_e = tl.load(in2_start + t0_int64 * in2_stride2 + in2_offsets, mask=j_valid[:, None], other=0.0)
        result = tl.dot(weights.to(tl.bfloat16), in2_j_e, x12)
        tl.store(out0_start + t0_int64 * out0_stride2 + out0_offsets, (0.125 * result).to(tl.bfloat16), mask=i_valid[:, None])
        x14 = result_state * tl.exp2(1.44269504 * (buffer0_last - buffer0_before))
        x15 = in2_j_e.to(tl.float32) * tl.exp2(1.44269504 * (buffer0_last - buffer0_j))[:, None]
        next_result_state = tl.dot(tl.trans(in1_j_d0), tl.where(j_valid[:, None], x15, 0.0).to(tl.bfloat16), x14)
        result_state, buffer0_before, buffer0_last = next_result_state, next_buffer0_before, next_buffer0_last
