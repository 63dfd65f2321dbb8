import triton
import triton.language as tl


@triton.jit
def product(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, B: tl.constexpr, BK: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [B, BK])
    right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [B, BK])
    i, j = tl.program_id(0) * B, tl.program_id(1) * B
    total = tl.zeros((B, B), tl.float32)
    for start in tl.range(0, K, BK, warp_specialize=True):
        total = tl.dot(left.load([i, start]), tl.trans(right.load([j, start])), total)
    tl.store(out + (i + tl.arange(0, B)[:, None]) * N + j + tl.arange(0, B)[None, :], total)


def plan(in0, in1, out0):
    m = in0.shape[0]
    n = in1.shape[0]
    product[m // 128, n // 128](in0, in1, out0, m, n, in0.shape[1], B=128, BK=64, num_warps=4, num_stages=3)
