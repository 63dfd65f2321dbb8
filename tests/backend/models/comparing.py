"""A compiled model against eager."""

import torch


def assert_close(ours, eagers):
    """All the tensors together, then each alone with an allowance for a gradient that is no more than rounding."""
    errors = torch.stack([(x - y).norm() for x, y in zip(ours, eagers, strict=True)])
    sizes = torch.stack([x.norm() for x in eagers])
    assert errors.norm() <= 1e-4 * sizes.norm()
    assert (errors <= 1e-3 * sizes + 1e-8 * sizes.norm()).all(), errors / sizes


def assert_same_training(ours, eagers, model):
    assert_close([ours], [eagers])
    parameters, weights = list(model.parameters()), torch.randn_like(eagers)
    assert_close(*(torch.autograd.grad(out, parameters, weights, materialize_grads=True) for out in (ours, eagers)))


def assert_mixers_replaced(regions, count, with_gradients=False):
    replaced = [region for region in regions if region.status == "replaced"]
    assert len(replaced) == count, [(region.short_line, region.reason) for region in regions]
    assert not with_gradients or all(region.backward.status == "replaced" for region in replaced), replaced
