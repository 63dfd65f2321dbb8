import triton
import triton.language as tl


@triton.jit
def score(x, y, scores, N: tl.constexpr, D: tl.constexpr, B: tl.constexpr):
    i, j, d = tl.program_id(0) * B + tl.arange(0, B), tl.program_id(1) * B + tl.arange(0, B), tl.arange(0, D)
    s = tl.dot(tl.load(x + i[:, None] * D + d[None, :]), tl.load(y + j[None, :] * D + d[:, None]))
    tl.store(scores + i[:, None] * N + j[None, :], s)


@triton.jit
def log_sum(scores, out, N: tl.constexpr):
    s = tl.load(scores + tl.program_id(0) * N + tl.arange(0, N))
    top = tl.max(s, 0)
    tl.store(out + tl.program_id(0), top + tl.log(tl.sum(tl.exp(s - top), 0)))


def plan(in0, in1, out0):
    m = in0.shape[0]
    n = in1.shape[0]
    scores = empty((m, n), "float32")
    score[m // 64, n // 64](in0, in1, scores, N=n, D=in0.shape[1], B=64, num_warps=4)
    log_sum[m,](scores, out0, N=n, num_warps=4)
