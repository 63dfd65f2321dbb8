"""What the tests of graphs share: a plain attention, and a comparison of all that a function does."""

import math

import torch
from torch.utils._pytree import tree_leaves

from tests.checks import assert_matches


def draw(shape=(2, 3, 20, 8), count=3):
    return [torch.randn(shape) for _ in range(count)]


def future(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)


def weights(q, k):
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(q), -math.inf).softmax(-1)


def attend(q, k, v):
    return weights(q, k) @ v


def sharing(tensors):
    return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]


def assert_same_effects(backend, function, **options):
    """Results, their strides and aliases, the inputs afterwards and the random state are all eager's."""
    seen = []
    for variant in (backend.compile(function, **options), function):
        torch.manual_seed(0)
        inputs = draw()
        tensors = [*tree_leaves(variant(*inputs)), *inputs]
        seen.append((tensors, [x.stride() for x in tensors], sharing(tensors), torch.rand(1)))
    assert_matches(seen[0][0], seen[1][0])
    assert seen[0][1:] == seen[1][1:]
