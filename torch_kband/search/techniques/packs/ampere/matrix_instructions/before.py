import triton
import triton.language as tl


@triton.jit
def best_match(x, y, out, D: tl.constexpr, N: tl.constexpr, BM: tl.constexpr):
    i, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    rows = tl.load(x + i[:, None] * D + d[None, :])
    columns = tl.load(y + tl.arange(0, N)[None, :] * D + d[:, None])
    s = tl.sum(rows.to(tl.float32)[:, None, :] * tl.trans(columns).to(tl.float32)[None, :, :], 2)
    tl.store(out + i, tl.max(s, 1))


def plan(in0, in1, out0):
    best_match[in0.shape[0] // 64,](in0, in1, out0, D=in0.shape[1], N=in1.shape[0], BM=64, num_warps=4)
