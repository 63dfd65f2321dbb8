"""Functions that the compiler cannot lift, beyond the benchmark workloads. A parameter's name says how it is drawn."""

import inspect

import torch
import torch.nn.functional as F

IRREGULAR = {}


def irregular(function):
    IRREGULAR[function.__name__] = function
    return function


def draw_inputs(function, rows=24, width=16, device="cpu"):
    def normal(*shape):
        return torch.randn(*shape, device=device)

    draw = {
        **dict.fromkeys(("x", "y"), lambda: normal(rows, width)),
        "matrices": lambda: normal(rows, 6, 6),
        "vectors": lambda: normal(rows, 6),
        "image": lambda: normal(2, 3, rows, width),
        "ids": lambda: torch.randint(rows, (rows,), device=device),
        "bags": lambda: torch.randint(rows, (rows, 5), device=device),
        "classes": lambda: torch.randint(width, (rows,), device=device),
        "edges": lambda: torch.linspace(-2, 2, 9, device=device),
    }
    return tuple(draw[name]() for name in inspect.signature(function).parameters)


@irregular
def nucleus_filter(x):
    ordered, order = (x / 0.7).sort(-1, descending=True)
    shares = ordered.softmax(-1)
    dropped = shares.cumsum(-1) - shares > 0.9
    return x.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)


@irregular
def sparsemax(x):
    ordered = torch.sort(x, dim=-1, descending=True).values
    totals = ordered.cumsum(-1) - 1
    support = (ordered * torch.arange(1, x.shape[-1] + 1, device=x.device) > totals).sum(-1, keepdim=True)
    return (x - totals.gather(-1, support - 1) / support).clamp(min=0)


@irregular
def grouped_routing(x):
    scores = x.sigmoid()
    groups = scores.unflatten(-1, (4, -1))
    best = groups.topk(2, -1)[0].sum(-1).topk(2, -1).indices
    allowed = torch.zeros_like(groups[..., 0]).scatter(1, best, 1.0)
    weights, experts = (groups * allowed[..., None]).flatten(1).topk(3)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), experts.int()


@irregular
def median_deviation(x):
    centre = x.median(-1, keepdim=True).values
    return (x - centre) / (x - centre).abs().median(-1, keepdim=True).values


@irregular
def ranks(x):
    return x.argsort(-1).argsort(-1).float() / x.shape[-1]


@irregular
def edge_softmax(x, y, ids):
    weights = (x[ids] * y).sum(-1).exp()
    totals = torch.zeros_like(weights).index_add(0, ids, weights)
    return torch.zeros_like(x).index_add(0, ids, y * (weights / totals[ids])[:, None])


@irregular
def best_of_bag(x, y, bags):
    distances = (x[bags] - y[:, None]).square().sum(-1)
    nearest, which = distances.min(-1)
    return nearest.sqrt(), bags.gather(1, which[:, None])


@irregular
def power_iteration(matrices, vectors):
    v = vectors[..., None]
    for _ in range(5):
        v = F.normalize(matrices @ v, dim=1)
    return v


@irregular
def matrix_exponential(matrices):
    term = total = matrices / 8
    for order in range(2, 7):
        term = term @ matrices / (8 * order)
        total = total + term
    return total


@irregular
def threshold_by_bisection(x):
    low, high = x.amin(-1, keepdim=True) - 1, x.amax(-1, keepdim=True)
    for _ in range(12):
        middle = (low + high) / 2
        heavy = (x - middle).relu().sum(-1, keepdim=True) > 1
        low, high = torch.where(heavy, middle, low), torch.where(heavy, high, middle)
    return (x - low).relu()


@irregular
def median_filter(image):
    windows = F.pad(image, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(-2).median(-1).values


@irregular
def expert_slots(x):
    chosen = F.one_hot(x.argmax(-1), x.shape[-1])
    slots = (chosen.cumsum(0) * chosen).sum(-1) - 1
    return slots, x.softmax(-1).amax(-1) * (slots < 3)


@irregular
def running_drawdown(x):
    wealth = (x / 10).cumsum(-1).exp()
    return (1 - wealth / wealth.cummax(-1).values).amax(-1)


@irregular
def two_of_four(x):
    groups = x.view(x.shape[0], -1, 4)
    mask = torch.zeros_like(groups)
    mask.scatter_(-1, groups.abs().topk(2).indices, 1.0)
    return (groups * mask).view_as(x)
