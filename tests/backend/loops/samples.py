"""Two small loops: one with an affine step, and one without."""

import torch


def smooth(x, gate, state=None, dim=-2):
    rows = []
    state = torch.zeros_like(x.select(dim, 0)) if state is None else state
    for t in range(x.shape[dim]):
        state = gate.select(dim, t).sigmoid() * state + x.select(dim, t)
        rows.append(state)
    return torch.stack(rows, dim)


def squash(x):
    state, rows = torch.zeros_like(x[..., 0, :]), []
    for row in x.unbind(-2):
        state = torch.tanh(state + row)
        rows.append(state)
    return torch.stack(rows, -2)
