import triton
import triton.language as tl


@triton.jit
def ranks(x, out, D: tl.constexpr, K: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * D + tl.arange(0, D))
    for k in range(K):
        above = row > tl.load(x + tl.program_id(0) * D + k)
        tl.store(out + tl.program_id(0) * K + k, tl.sum(above.to(tl.int32), 0))


def plan(in0, out0):
    ranks[in0.shape[0],](in0, out0, D=in0.shape[1], K=out0.shape[1], num_warps=1)
