import triton
import triton.language as tl


@triton.jit
def product(a, b, out, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    j = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        x = tl.load(a + i * K + start + tl.arange(0, BK)[None, :])
        y = tl.load(b + j * K + start + tl.arange(0, BK)[:, None])
        total = tl.dot(x, y, total)
    tl.store(out + i * N + j, total)


def plan(in0, in1, out0):
    m = in0.shape[0]
    n = in1.shape[0]
    k = in0.shape[1]
    product[m // 128, n // 256](in0, in1, out0, n, k, BM=128, BN=256, BK=64, num_warps=8, num_stages=3)
