import triton
import triton.language as tl


@triton.jit
def step(a, x, out, SCALE: tl.constexpr, D: tl.constexpr):
    at = (tl.program_id(0) * D + tl.arange(0, D)[:, None]) * D + tl.arange(0, D)[None, :]
    m = (tl.load(a + at) * 0.0625).to(tl.bfloat16)
    tl.store(out + at, tl.dot(tl.load(x + at), m) / SCALE + m)


def plan(in0, out0):
    n = in0.shape[0]
    d = in0.shape[1]
    first = empty((n, d, d), "bfloat16")
    second = empty((n, d, d), "bfloat16")
    step[n,](in0, in0, first, SCALE=16, D=d, num_warps=1)
    step[n,](in0, first, second, SCALE=1, D=d, num_warps=1)
    step[n,](in0, second, out0, SCALE=1, D=d, num_warps=1)
