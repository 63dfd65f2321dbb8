"""Standard attention written out by hand, for which torch has a kernel of its own."""

import torch


def causal_softmax(q, k, v):
    later = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(later, float("-inf")).softmax(-1) @ v
