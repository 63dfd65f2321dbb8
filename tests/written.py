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


def fenced(code):
    return f"Here is my answer.\n```python\n{code}```\nIt should be fast."


def role_of(prompt):
    request = prompt.rpartition("# Request\n")[2]
    starts = {"Write": "first", "Make": "rewrite", "Find": "repair", "Pick": "select", "Say": "summarise"}
    return starts.get(request.split()[0], "restate")
