"""Right kernels for the regions that do not lift, which tests break in chosen places."""

import torch

from benchmarks.workloads import irregular

HEAD = "import triton\nimport triton.language as tl\n\n@triton.jit\n"

ROUTE = """def route(x, weights, experts, E: tl.constexpr):
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    e = tl.arange(0, E)[None, :]
    slot = tl.arange(0, 8)[None, :]
    logits = tl.load(x + row * E + e).to(tl.float32)
    peak = tl.max(logits, 1)[:, None]
    top = tl.zeros((16, 8), tl.float32)
    chosen = tl.zeros((16, 8), tl.int32)
    for k in tl.static_range(8):
        best = tl.max(logits, 1)[:, None]
        index = tl.max(tl.where(logits == best, e, -1), 1)[:, None]
        top = tl.where(slot == k, tl.exp(best - peak), top)
        chosen = tl.where(slot == k, index, chosen)
        logits = tl.where(e == index, float("-inf"), logits)
    tl.store(weights + row * 8 + slot, top / tl.sum(top, 1)[:, None])
    tl.store(experts + row * 8 + slot, chosen)

def plan(in0, out0, out1):
    route[in0.shape[0] // 16](in0, out0, out1, in0.shape[1])
"""

SINKHORN = """def mix(x, out):
    place = tl.reshape(tl.arange(0, 1024), (64, 4, 4))
    p = tl.exp(tl.load(x + place))
    for _ in range(20):
        p = p / tl.sum(p, 2)[:, :, None]
        p = p / tl.sum(p, 1)[:, None, :]
    tl.store(out + place, p)

def plan(in0, out0):
    mix[1](in0, out0)
"""

GATHERED = """def attend(left, right, neighbours, out):
    row = tl.arange(0, 32)[:, None]
    d = tl.arange(0, 16)[None, :]
    index = tl.load(neighbours + row * 8 + tl.arange(0, 8)[None, :])
    index = tl.where(index < 0, index + 50, index)
    chosen = tl.load(right + index[:, :, None] * 16 + d[:, None, :]).to(tl.float32)
    scores = tl.sum(chosen * tl.load(left + row * 16 + d).to(tl.float32)[:, None, :], 2)
    p = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(out + row * 16 + d, tl.sum(p[:, :, None] * chosen, 1) / tl.sum(p, 1)[:, None])

def plan(in0, in1, in2, out0):
    attend[1](in0, in1, in2, out0)
"""

ORTHOGONALIZE = """def iterate(blocks, out):
    place = tl.program_id(0) * 256 + tl.reshape(tl.arange(0, 256), (16, 16))
    x = tl.load(blocks + place).to(tl.float32)
    x = x / tl.sqrt(tl.sum(x * x))
    for _ in range(6):
        narrow = x.to(tl.bfloat16)
        x = 1.5 * x - 0.5 * tl.dot(tl.dot(narrow, tl.trans(narrow)).to(tl.bfloat16), narrow)
    tl.store(out + place, x)

def plan(in0, out0):
    iterate[in0.shape[0]](in0, out0)
"""


def workload(name, device):
    """The function, mild inputs for it, and its kernel's text."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    neighbours = torch.randint(0, 50, (32, 8), generator=generator)
    inputs, text = {
        "route_top_experts": ([normal(64, 32).bfloat16()], ROUTE),
        "sinkhorn_mixing": ([normal(64, 4, 4) / 4], SINKHORN),
        "gathered_attention": ([normal(32, 16).bfloat16(), normal(50, 16).bfloat16() / 4, neighbours], GATHERED),
        "orthogonalize_blocks": ([normal(4, 16, 16).bfloat16()], ORTHOGONALIZE),
    }[name]
    return getattr(irregular, name), [x.to(device) for x in inputs], HEAD + text
