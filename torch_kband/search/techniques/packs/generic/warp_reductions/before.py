import triton
import triton.language as tl


@triton.jit
def recentre(x, out, D: tl.constexpr):
    at = tl.program_id(0) * D + tl.arange(0, D)
    row = tl.load(x + at).to(tl.float32)
    for _ in range(4):
        row -= tl.sum(tl.clamp(row, -1.0, 1.0), 0) / D
    tl.store(out + at, row)


def plan(in0, out0):
    recentre[in0.shape[0],](in0, out0, D=in0.shape[1], num_warps=4)
