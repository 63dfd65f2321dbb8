"""The slope of `clamp` where its input equals a limit, on which releases of torch disagree."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def clamp_slope(limit_is_tensor: bool) -> float:
    """1, 0.5 or 0. A tensor limit gets the rest."""

    def ask() -> float:
        x = torch.ones((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(x.clamp(min=x.detach().clone()) if limit_is_tensor else x.clamp(min=1), x)[0])

    # A new thread has none of the caller's modes, such as fake tensors, no_grad or a checkpoint's hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ask).result()
