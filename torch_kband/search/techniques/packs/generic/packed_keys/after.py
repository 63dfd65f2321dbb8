import triton
import triton.language as tl


@triton.jit
def largest(x, out, D: tl.constexpr, K: tl.constexpr):
    j = tl.arange(0, D)
    bits = tl.load(x + tl.program_id(0) * D + j).to(tl.int16, bitcast=True).to(tl.int32)
    keys = (tl.where(bits < 0, -(bits & 0x7FFF), bits) << 16) | (D - 1 - j)
    for rank in tl.static_range(K):
        best = tl.max(keys, 0)
        tl.store(out + tl.program_id(0) * K + rank, D - 1 - (best & 0xFFFF))
        keys = tl.where(keys == best, -2147483647, keys)


def plan(in0, out0):
    largest[in0.shape[0],](in0, out0, D=in0.shape[1], K=out0.shape[1], num_warps=1)
