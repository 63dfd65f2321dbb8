import triton
import triton.language as tl


@triton.jit
def partial_sums(x, parts, B: tl.constexpr):
    part = tl.load(x + tl.program_id(0) * B + tl.arange(0, B)).to(tl.float32)
    tl.store(parts + tl.program_id(0), tl.sum(part * part, 0))


@triton.jit
def combine(parts, out, P: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(parts + tl.program_id(0) * P + tl.arange(0, P)), 0))


def plan(in0, out0):
    m = in0.shape[0]
    p = in0.shape[1] // 8192
    parts = empty((m, p), "float32")
    partial_sums[m * p,](in0, parts, B=8192, num_warps=4)
    combine[m,](parts, out0, P=p, num_warps=1)
