"""A region that does not lift, and kernels for it as a model might write them."""

import torch


def balance(logits):
    plan = logits.sigmoid()
    for _ in range(6):
        plan = plan / plan.sum(-1, keepdim=True)
        plan = plan / plan.sum(-2, keepdim=True)
    return plan


def balance_input(count=5):
    return torch.randn(count, 4, 4)


def balance_kernel(idea="all on chip", steps=6, knobs="tune(4, 2, 8)"):
    return f"""\
# idea: {idea}
import triton
import triton.language as tl

@triton.jit
def balanced(x, out, n, ROWS: tl.constexpr):
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    at = i * 16 + tl.arange(0, 4)[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    plan = tl.sigmoid(tl.load(x + at, mask=i < n, other=0.0))
    for _ in range({steps}):
        plan = plan / tl.sum(plan, 2, keep_dims=True)
        plan = plan / tl.sum(plan, 1, keep_dims=True)
    tl.store(out + at, plan, mask=i < n)

def plan(in0, out0):
    ROWS = {knobs}
    balanced[cdiv(in0.shape[0], ROWS)](in0, out0, in0.shape[0], ROWS)
"""


def balance_backward_kernel(steps=6):
    axes = list(enumerate([2, 1] * steps))
    there = [f"s{n} = tl.sum(p{n}, {axis}, keep_dims=True); p{n + 1} = p{n} / s{n}" for n, axis in axes]
    back = [f"g = (g - tl.sum(g * p{n + 1}, {axis}, keep_dims=True)) / s{n}" for n, axis in reversed(axes)]
    lines = "\n    ".join(there + back)
    return f"""\
# idea: recompute every step on chip
import triton
import triton.language as tl

@triton.jit
def pulled_back(x, cotangent, out, n):
    i = (tl.program_id(0) * 8 + tl.arange(0, 8))[:, None, None]
    at = i * 16 + tl.arange(0, 4)[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    p0 = tl.sigmoid(tl.load(x + at, mask=i < n, other=0.0))
    g = tl.load(cotangent + at, mask=i < n, other=0.0)
    {lines}
    tl.store(out + at, g * p0 * (1 - p0), mask=i < n)

def plan(in0, in1, out0):
    pulled_back[cdiv(in0.shape[0], 8)](in0, in1, out0, in0.shape[0])
"""


def fenced(code):
    return f"Here is my answer.\n```python\n{code}```\nIt should be fast."


def role_of(prompt):
    request = prompt.rpartition("# Request\n")[2]
    starts = {"Write": "first", "Make": "rewrite", "Find": "repair", "Pick": "select", "Say": "summarise"}
    return starts.get(request.split()[0], "restate")
