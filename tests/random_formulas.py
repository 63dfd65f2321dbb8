"""A seeded generator of pairwise formulas, in random spellings and layouts."""

import math
import random

import torch
import torch.nn.functional as F

FEATURES = [lambda x: x, lambda x: F.elu(x) + 1, torch.tanh, F.silu, lambda x: x * 0.5, torch.relu]
PRODUCTS = [
    lambda a, b: a @ b.transpose(-1, -2),
    lambda a, b: torch.einsum("bhid,bhjd->bhij", a, b),
    lambda a, b: (b @ a.mT).mT,
    lambda a, b: torch.bmm(a.flatten(0, 1), b.flatten(0, 1).mT).unflatten(0, a.shape[:2]),
    lambda a, b: (a.unsqueeze(-2) * b.unsqueeze(-3)).sum(-1),
]
BENDS = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    F.softplus,
    F.gelu,
    torch.abs,
    lambda s: s * s / 4,
    lambda s: s.clamp(-1, 1.5),
    lambda s: 1 - s,
    lambda s: F.leaky_relu(s, 0.2),
    lambda s: s / (1 + s.abs()),
    lambda s: (s * s + 1).log(),
    lambda s: s - s.mean(-1, keepdim=True),
    lambda s: s.cumsum(-1) / 8,
]


def random_formula(seed, device="cpu"):
    """A function and its float32 inputs."""
    rng = random.Random(seed)
    batch, groups, repeats = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 2])
    heads, rows = groups * repeats, rng.choice([7, 33, 48, 70])
    columns = rows if rng.random() < 0.7 else rng.choice([19, 64, 81])
    key, value = rng.choice([8, 16, 20]), rng.choice([5, 16, 24])
    query_map, key_map, product, apply = *rng.choices(FEATURES, k=2), *rng.choices(PRODUCTS, k=2)
    linear = rng.random() < 0.4
    bends = [] if linear else rng.sample(BENDS, rng.randrange(3))
    decay = rng.choice(["none", "gate", "rate", "power", "column", "row"])
    mask_kind = rng.choice(["none", "causal", "causal", "future", "window", "stripes", "input", "padding", "prefix"])
    offset, width, spelling = rng.choice([0, 0, 1, -3, rows - columns]), rng.randrange(2, 40), rng.randrange(3)
    finish = rng.choice(
        ["plain", "normalised", "sum"] + ["softmax", "softmax", "lse", "max", "stabilised"] * (not linear)
    )
    fill = rng.choice([-math.inf, torch.finfo(torch.float32).min])

    def visible(allowed, present):
        i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
        return {
            "none": lambda: None,
            "causal": lambda: i - j >= offset if spelling else torch.ones_like(allowed).tril(-offset),
            "future": lambda: j >= i + offset,
            "window": lambda: (i >= j) & (i - j < width) if spelling else (i - j).abs() <= width,
            "stripes": lambda: (i // 5 + j) % 3 != 1,
            "input": lambda: allowed,
            "padding": lambda: present[:, None, None, :] & (i >= j),
            "prefix": lambda: (j <= i) | (j < width),
        }[mask_kind]()

    def log_decay(gate, rate):
        i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
        total = gate.cumsum(-1)
        return {
            "gate": lambda: total[..., :rows, None] - total[..., None, :columns],
            "rate": lambda: rate[:, None, None] * (j - i),
            "column": lambda: 20 * gate[..., None, :columns],
            "row": lambda: 20 * gate[..., :rows, None],
        }[decay]()

    def hide(x, mask, value):
        if mask is None:
            return x
        if spelling == 0:
            return x.masked_fill(~mask, value)
        if spelling == 1:
            return torch.where(mask, x, value)
        return x * mask if value == 0 else x + torch.zeros_like(mask, dtype=x.dtype).masked_fill(~mask, value)

    def function(q, k, v, gate, rate, allowed, present):
        k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
        scores, mask = product(query_map(q), key_map(k)) / key**0.5, visible(allowed, present)
        for bend in bends:
            scores = bend(scores)
        if finish in ("softmax", "lse", "max", "stabilised"):
            scores = hide(scores if decay in ("none", "power") else scores + log_decay(gate, rate), mask, fill)
            if finish == "softmax":
                return apply(scores.softmax(-1), v.mT)
            if finish != "stabilised":
                return (scores.logsumexp(-1) if finish == "lse" else scores.amax(-1)).clamp(min=-50)
            weights = (scores - scores.amax(-1, keepdim=True).clamp(min=0)).exp()
            return apply(weights, v.mT) / (1 + weights.sum(-1, keepdim=True))
        if decay == "power":
            steps = torch.arange(rows, device=device)[:, None] - torch.arange(columns, device=device)
            scores = scores * (1 - rate)[:, None, None] ** steps
        elif decay != "none":
            scores = scores * log_decay(gate, rate).exp()
        weights = hide(scores, mask, 0.0)
        if finish == "sum":
            return weights.sum(-1)
        return apply(weights / (1 + weights.abs().sum(-1, keepdim=True)) if finish == "normalised" else weights, v.mT)

    generator = torch.Generator().manual_seed(seed)

    def normal(count, time, size):
        if rng.random() < 0.5:
            return torch.randn(batch, time, count, size, generator=generator).to(device).transpose(1, 2)
        return torch.randn(batch, count, time, size, generator=generator).to(device)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator).to(device)

    tensors = [normal(heads, rows, key), normal(groups, columns, key), normal(groups, columns, value)]
    tensors += [-0.1 * uniform(batch, heads, max(rows, columns)), 0.05 * uniform(heads)]
    return function, [*tensors, (uniform(rows, columns) < 0.6).tril(width), uniform(batch, columns) < 0.8]
