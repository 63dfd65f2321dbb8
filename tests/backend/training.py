"""Small functions to train, and the comparison of their gradients with eager's."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.checks import assert_matches
from torch_kband import op


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def smooth(x, gate):
    state, rows = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = gate[:, t] * state + x[:, t]
        rows.append(state)
    return torch.stack(rows, 1), state


marked_smooth = op(smooth)


class Model(nn.Module):
    """A loop and then a score matrix, between projections."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(8, 16), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        values, gate = self.first(x).chunk(2, -1)
        x = marked_smooth(values, gate.sigmoid())[0]
        return self.last(attend(*self.second(x).chunk(3, -1)))


def _drawn(count, shape, device):
    generator = torch.Generator().manual_seed(3)
    return [torch.rand(shape, generator=generator).to(device).requires_grad_() for _ in range(count)]


def attention_inputs(shape=(2, 20, 8), device="cpu"):
    return _drawn(3, shape, device)


def loop_inputs(length=10, device="cpu"):
    return _drawn(2, (2, length, 4), device)


def squares(outputs):
    return sum(x.float().square().sum() for x in tree_leaves(outputs) if x.requires_grad)


def assert_trains_like(variant, function, inputs, loss=squares, dtype=torch.float32):
    """The same values, the same results with gradients, and None for the same inputs."""
    results = [tree_leaves(f(*inputs)) for f in (variant, function)]
    assert_matches(*([x.detach() for x in outputs] for outputs in results), dtype)
    assert [x.requires_grad for x in results[0]] == [x.requires_grad for x in results[1]]
    leaves = [x for x in inputs if x.requires_grad]
    ours, eagers = (torch.autograd.grad(loss(outputs), leaves, allow_unused=True) for outputs in results)
    assert [x is None for x in ours] == [x is None for x in eagers]
    assert_matches([x for x in ours if x is not None], [x for x in eagers if x is not None], dtype)
