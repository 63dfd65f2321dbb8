import triton
import triton.language as tl


@triton.jit
def energy(x, out, N: tl.constexpr, B: tl.constexpr):
    total = tl.zeros((B,), tl.float32)
    for start in range(0, N, B):
        part = tl.load(x + tl.program_id(0) * N + start + tl.arange(0, B)).to(tl.float32)
        total += part * part
    tl.store(out + tl.program_id(0), tl.sum(total, 0))


def plan(in0, out0):
    energy[in0.shape[0],](in0, out0, N=in0.shape[1], B=1024, num_warps=4)
