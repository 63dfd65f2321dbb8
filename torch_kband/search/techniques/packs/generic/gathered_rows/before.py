import triton
import triton.language as tl


@triton.jit
def pool(table, index, out, K: tl.constexpr, D: tl.constexpr):
    i, d = tl.program_id(0), tl.arange(0, D)
    total = tl.zeros((D,), tl.float32)
    for k in range(K):
        total += tl.load(table + tl.load(index + i * K + k) * D + d).to(tl.float32)
    tl.store(out + i * D + d, total)


def plan(in0, in1, out0):
    pool[in1.shape[0],](in0, in1, out0, K=in1.shape[1], D=in0.shape[1], num_warps=4)
