import triton
import triton.language as tl


@triton.jit
def gate(x, y, out, ROW: tl.constexpr, STEP, D: tl.constexpr, BM: tl.constexpr):
    i = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    at = i * ROW + tl.arange(0, D)[None, :] * STEP
    tl.store(out + at, tl.load(x + at) * tl.load(y + at))


def plan(in0, in1, out0):
    gate[in0.shape[0] // 16,](in0, in1, out0, in0.stride(0), in0.stride(1), D=in0.shape[1], BM=16, num_warps=4)
