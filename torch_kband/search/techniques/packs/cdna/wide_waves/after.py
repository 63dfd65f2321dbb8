import triton
import triton.language as tl


@triton.jit
def rectify(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.maximum(tl.load(x + at), 0.0))


def plan(in0, out0):
    rectify[in0.shape[0] // 2048,](in0, out0, B=2048, num_warps=4)
