import triton
import triton.language as tl


@triton.jit
def mix(q, k, v, out, T: tl.constexpr, D: tl.constexpr, B: tl.constexpr):
    i, first = tl.arange(0, B), tl.program_id(0) * B
    tile = (tl.program_id(1) * T + i[:, None]) * D + tl.arange(0, D)[None, :]
    rows = tl.load(q + tile + first * D)
    total = tl.zeros((B, D), tl.float32)
    for start in range(0, T, B):
        s = tl.dot(rows, tl.trans(tl.load(k + tile + start * D)))
        total = tl.dot(tl.maximum(s, 0.0).to(tl.bfloat16), tl.load(v + tile + start * D), total)
    tl.store(out + tile + first * D, total)


def plan(in0, in1, in2, out0):
    length = in0.shape[1]
    mix[length // 64, in0.shape[0]](in0, in1, in2, out0, T=length, D=in0.shape[2], B=64, num_warps=4, num_stages=2)
