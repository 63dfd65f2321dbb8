import triton
import triton.language as tl


@triton.jit
def log_sum(x, y, out, N: tl.constexpr, D: tl.constexpr, B: tl.constexpr):
    i, j, d = tl.program_id(0) * B + tl.arange(0, B), tl.arange(0, B), tl.arange(0, D)
    rows = tl.load(x + i[:, None] * D + d[None, :])
    top, total = tl.full((B,), -float("inf"), tl.float32), tl.zeros((B,), tl.float32)
    for start in range(0, N, B):
        s = tl.dot(rows, tl.load(y + (start + j[None, :]) * D + d[:, None]))
        higher = tl.maximum(top, tl.max(s, 1))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(s - higher[:, None]), 1)
        top = higher
    tl.store(out + i, top + tl.log(total))


def plan(in0, in1, out0):
    log_sum[in0.shape[0] // 64,](in0, in1, out0, N=in1.shape[0], D=in0.shape[1], B=64, num_warps=4, num_stages=3)
