import triton
import triton.language as tl


@triton.jit
def mix(q, k, v, out, T: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1) * T * D + tl.arange(0, D)[None, :]
    i = head + (tl.program_id(0) * BM + tl.arange(0, BM)[:, None]) * D
    rows, total = tl.load(q + i), tl.zeros((BM, D), tl.float32)
    for start in range(0, T, BN):
        j = head + (start + tl.arange(0, BN)[:, None]) * D
        s = tl.sigmoid(tl.dot(rows, tl.trans(tl.load(k + j))))
        total = tl.dot(s.to(tl.bfloat16), tl.load(v + j), total)
    tl.store(out + i, total)


def plan(in0, in1, in2, out0):
    t = in0.shape[1]
    mix[t // 128, in0.shape[0]](in0, in1, in2, out0, t, 64, BM=128, BN=128, num_warps=8, num_stages=2)
