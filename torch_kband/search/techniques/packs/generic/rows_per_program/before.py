import triton
import triton.language as tl


@triton.jit
def normalise(x, out, D: tl.constexpr):
    at = tl.program_id(0) * D + tl.arange(0, D)
    row = tl.load(x + at).to(tl.float32)
    tl.store(out + at, row / tl.sum(tl.abs(row), 0))


def plan(in0, out0):
    normalise[in0.shape[0],](in0, out0, D=in0.shape[1], num_warps=4)
