import triton
import triton.language as tl


@triton.jit
def soften(x, out, D: tl.constexpr, BM: tl.constexpr):
    at = (tl.program_id(0) * BM + tl.arange(0, BM)[:, None]) * D + tl.arange(0, D)[None, :]
    rows = tl.load(x + at).to(tl.float32)
    for _ in range(4):
        weights = tl.exp2(rows * (1.4426950408889634 / 3))
        rows -= weights * (16 / tl.sum(weights, 1))[:, None]
    tl.store(out + at, rows)


def plan(in0, out0):
    soften[in0.shape[0] // 32,](in0, out0, D=in0.shape[1], BM=32, num_warps=4)
