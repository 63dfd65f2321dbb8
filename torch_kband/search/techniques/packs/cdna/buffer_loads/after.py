import triton
import triton.language as tl


@triton.jit
def difference(x, out, D: tl.constexpr, BM: tl.constexpr):
    i = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    at = i * D + tl.arange(0, D)[None, :]
    tl.store(out + at, tl.load(x + at) - tl.load(x + at - D, mask=i > 0, other=0.0))


def plan(in0, out0):
    difference[in0.shape[0] // 32,](in0, out0, D=in0.shape[1], BM=32, num_warps=4)
