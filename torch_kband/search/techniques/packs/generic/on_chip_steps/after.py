import triton
import triton.language as tl


@triton.jit
def series(a, out, D: tl.constexpr):
    at = (tl.program_id(0) * D + tl.arange(0, D)[:, None]) * D + tl.arange(0, D)[None, :]
    m = (tl.load(a + at) * 0.0625).to(tl.bfloat16)
    x = m
    for _ in tl.static_range(3):
        x = (tl.dot(x, m) + m).to(tl.bfloat16)
    tl.store(out + at, x)


def plan(in0, out0):
    series[in0.shape[0],](in0, out0, D=in0.shape[1], num_warps=1)
