"""Gated linear attention: its formula, and a chunked kernel for it that tests break in chosen places."""

import torch
import torch.nn.functional as F

from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.measure.protocol import Task
from torch_kband.region.trace import trace_region

SOURCE = """import triton
import triton.language as tl

@triton.jit
def chunked(q, k, v, gates, out, T: tl.constexpr, D: tl.constexpr, C: tl.constexpr):
    head = tl.program_id(0)
    step = tl.arange(0, C)
    dim = tl.arange(0, D)
    state = tl.zeros((D, D), tl.float32)
    for start in range(0, T, C):
        time = start + step
        inside = time < T
        place = (head * T + time[:, None]) * D + dim[None, :]
        query = tl.load(q + place, mask=inside[:, None], other=0.0)
        key = tl.load(k + place, mask=inside[:, None], other=0.0)
        value = tl.load(v + place, mask=inside[:, None], other=0.0)
        gate = tl.load(gates + head * T + time, mask=inside, other=0.0)
        total = tl.cumsum(gate, 0)
        last = tl.sum(gate, 0)
        decay = tl.where(step[:, None] >= step[None, :], tl.exp(total[:, None] - total[None, :]), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="tf32x3") * decay
        result = tl.dot(scores.to(value.dtype), value, input_precision="tf32x3")
        result += tl.dot(query, state.to(query.dtype), input_precision="tf32x3") * tl.exp(total)[:, None]
        faded = (key * tl.exp(last - total)[:, None]).to(key.dtype)
        state = state * tl.exp(last) + tl.dot(tl.trans(faded), value, input_precision="tf32x3")
        tl.store(out + place, result, mask=inside[:, None])
"""
STORE = "tl.store(out + place, result, mask=inside[:, None])"


def formula(q, k, v, log_gate):
    total = log_gate.cumsum(-1)
    causal = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).tril()
    decay = (total[..., :, None] - total[..., None, :]).masked_fill(~causal, -torch.inf).exp()
    return (q @ k.mT * decay.to(q.dtype)) @ v


def kernel(old="", new="", grid="in0.shape[0]"):
    assert old in SOURCE
    arguments = ("in0", "in1", "in2", "in3", "out0", "in0.shape[1]", "in0.shape[2]", "32")
    return Kernel(SOURCE.replace(old, new), (Launch("chunked", (grid,), arguments),))


def inputs(length=128, dtype=torch.bfloat16, device="cpu", heads=2):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(heads, length, 16, generator=generator).to(device, dtype) for _ in range(3))
    return [q, k, v, F.logsigmoid(torch.randn(heads, length, generator=generator) + 1).to(device)]


def task(real, lengths=(1, 65)):
    dtype, device = real[0].dtype, real[0].device
    others = tuple(trace_region(formula, inputs(length, dtype, device)) for length in lengths)
    return Task(trace_region(formula, real), device, real, others)
