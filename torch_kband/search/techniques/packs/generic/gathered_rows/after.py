import triton
import triton.language as tl


@triton.jit
def pool(table, index, out, K: tl.constexpr, D: tl.constexpr, BM: tl.constexpr):
    i, d = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    total = tl.zeros((BM, D), tl.float32)
    for k in tl.static_range(K):
        total += tl.load(table + tl.load(index + i * K + k) * D + d).to(tl.float32)
    tl.store(out + i * D + d, total)


def plan(in0, in1, out0):
    pool[in1.shape[0] // 8,](in0, in1, out0, K=in1.shape[1], D=in0.shape[1], BM=8, num_warps=4)
