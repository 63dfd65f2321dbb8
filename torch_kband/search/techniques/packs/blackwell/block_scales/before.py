import triton
import triton.language as tl


@triton.jit
def product(a, b, a_scales, b_scales, out, N: tl.constexpr, K: tl.constexpr, B: tl.constexpr):
    i, j = tl.program_id(0) * B + tl.arange(0, B), tl.program_id(1) * B + tl.arange(0, B)
    total = tl.zeros((B, B), tl.float32)
    for start in range(0, K, B):
        k, group = start + tl.arange(0, B), (start + tl.arange(0, B)) // 32
        x, y = tl.load(a + i[:, None] * K + k[None, :]), tl.load(b + j[None, :] * K + k[:, None])
        x_scale = tl.load(a_scales + i[:, None] * (K // 32) + group[None, :])
        y_scale = tl.load(b_scales + j[None, :] * (K // 32) + group[:, None])
        x = (x.to(tl.float32) * tl.exp2(x_scale.to(tl.float32) - 127)).to(tl.bfloat16)
        y = (y.to(tl.float32) * tl.exp2(y_scale.to(tl.float32) - 127)).to(tl.bfloat16)
        total = tl.dot(x, y, total)
    tl.store(out + i[:, None] * N + j[None, :], total)


def plan(in0, in1, in2, in3, out0):
    n = in1.shape[0]
    product[in0.shape[0] // 128, n // 128](in0, in1, in2, in3, out0, n, in0.shape[1], B=128, num_warps=8, num_stages=2)
