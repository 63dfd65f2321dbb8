import triton
import triton.language as tl


@triton.jit
def magnitude(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    bits = tl.load((x + at).to(tl.pointer_type(tl.int16)))
    tl.store(out + at, (bits & 0x7FFF).to(tl.bfloat16, bitcast=True))


def plan(in0, out0):
    magnitude[in0.shape[0] // 2048,](in0, out0, B=2048, num_warps=4)
