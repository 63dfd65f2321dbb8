import triton
import triton.language as tl


@triton.jit
def largest(x, out, D: tl.constexpr, K: tl.constexpr):
    j = tl.arange(0, D)
    row = tl.load(x + tl.program_id(0) * D + j).to(tl.float32)
    for rank in tl.static_range(K):
        best = tl.argmax(row, 0)
        tl.store(out + tl.program_id(0) * K + rank, best)
        row = tl.where(j == best, -float("inf"), row)


def plan(in0, out0):
    largest[in0.shape[0],](in0, out0, D=in0.shape[1], K=out0.shape[1], num_warps=1)
