"""Small functions with one entry of each kind, and calls that check them against eager."""

import torch

import torch_kband
from tests.checks import assert_matches
from torch_kband.backend import entry


def attend(q, k, v):
    return (q @ k.mT).sigmoid() @ v


def fading(x, gate):
    state, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = gate[:, t].sigmoid() * state + x[:, t]
        outputs.append(state)
    return torch.stack(outputs, 1)


def run(function, inputs, plain=None, **options):
    """The report of its one region."""
    reports, replace_regions = [], entry.replace_regions
    entry.replace_regions = lambda job: reports.extend(found := replace_regions(job)) or found
    torch._dynamo.reset()
    try:
        ours = torch.compile(function, backend="kband", dynamic=False, options=options)(*inputs)
    finally:
        entry.replace_regions = replace_regions
    assert_matches(ours, theirs := (plain or function)(*inputs))
    if ours.requires_grad:
        assert_matches(*(torch.autograd.grad(x.square().sum(), inputs) for x in (ours, theirs)))
    [report] = reports
    return report


def attention(length=20, trains=False, device="cpu", dtype=torch.float32, **options):
    inputs = [torch.randn(length, 16, device=device, dtype=dtype, requires_grad=trains) for _ in range(3)]
    return run(attend, inputs, **options)


def loop_of_any_length(length=20, device="cpu", **options):
    inputs = [torch.randn(2, length, 8, device=device) for _ in range(2)]
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 1)
    return run(torch_kband.op(fading), inputs, fading, **options)
