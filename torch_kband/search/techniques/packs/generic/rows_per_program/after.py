import triton
import triton.language as tl


@triton.jit
def normalise(x, out, M: tl.constexpr, D: tl.constexpr, BM: tl.constexpr):
    i = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    at = i * D + tl.arange(0, D)[None, :]
    rows = tl.load(x + at, mask=i < M, other=1.0).to(tl.float32)
    tl.store(out + at, rows / tl.sum(tl.abs(rows), 1)[:, None], mask=i < M)


def plan(in0, out0):
    normalise[cdiv(in0.shape[0], 16),](in0, out0, M=in0.shape[0], D=in0.shape[1], BM=16, num_warps=4)
