"""Recurrences written without a loop, and a generator of more."""

import math
import random

import torch
import torch.nn.functional as F

RUNNING = {}
WITH_DECAY = set()  # those whose growing factors become a decay of the step


def running(function):
    RUNNING[function.__name__] = function
    return function


def with_decay(function):
    WITH_DECAY.add(function.__name__)
    return running(function)


def draw_inputs(function, length=21, dtype=torch.float32, device="cpu", batch=2, width=3):
    """Arguments named `start` have one row, `rate` one entry for each channel, and all others a row for each step."""
    shapes = {"start": (batch, 1, width), "rate": (width,)}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    generator = torch.Generator().manual_seed(length)
    return [torch.randn(shapes.get(x, (batch, length, width)), generator=generator).to(device, dtype) for x in names]


def positions(x, first=0):
    return torch.arange(first, first + x.shape[1], device=x.device)[:, None]


@running
def mean(x):
    return x.cumsum(1) / positions(x, 1)


@running
def standardised(x):
    count = torch.ones_like(x).cumsum(1)
    centre = x.cumsum(1) / count
    return (x - centre) * (x.square().cumsum(1) / count - centre.square() + 0.1).rsqrt()


@running
def masked_mean(x, y):
    seen = y > 0
    return (x * seen).cumsum(1) / seen.cumsum(1).clamp(min=1)


@running
def moving_average(x):
    total = F.pad(x.cumsum(1), (0, 0, 1, 0))
    return (total[:, 4:] - total[:, :-4]) / 4


@running
def transmittance(density, colour):
    opacity = density.sigmoid()
    passed = torch.cat([torch.ones_like(opacity[:, :1]), (1 - opacity).cumprod(1)[:, :-1]], 1)
    return passed * opacity * colour


@running
def along_the_last_axis(x, y):
    return (x.mT.contiguous().cumsum(-1) * y.mT).tanh()


@running
def likelihood_of_a_ranking(x):
    return x - x.flip(1).logcumsumexp(1).flip(1)


@running
def range_so_far(x):
    return x.cummax(1).values - torch.cummin(x, 1)[0]


@running
def twice_summed(x):
    return (x.cumsum(1)[:, 1:] * 0.1).cumsum(1)


@running
def weighted_key_values(k, v, rate):
    ahead = positions(k) * rate.sigmoid()
    weights = (k + ahead).exp()
    above, below = (F.pad(x.cumsum(1), (0, 0, 1, -1)) for x in (weights * v, weights))
    own = (k + ahead + 0.3).exp()
    return (above + own * v) / (below + own)


@with_decay
def stabilised_by_a_maximum(gate, k, v):
    total = F.logsigmoid(gate + 2).cumsum(1)
    peak = (k - total).cummax(1).values
    return (total + peak).exp() * ((k - total - peak).exp() * v).cumsum(1)


@with_decay
def drawdown(x):
    level = x.cumsum(1)
    return level.cummax(1).values - level


@with_decay
def log_space_unit(gate, x):
    total = F.logsigmoid(-gate).cumsum(1)
    return (total + (F.logsigmoid(gate) + F.logsigmoid(x) - total).logcumsumexp(1)).exp()


@with_decay
def log_space_unit_with_a_start(gate, x, start):
    total = F.pad((-F.softplus(gate)).cumsum(1), (0, 0, 1, 0))
    values = torch.cat([start, -F.softplus(-gate) + torch.where(x >= 0, (F.relu(x) + 0.5).log(), -F.softplus(-x))], 1)
    state = (total + torch.logcumsumexp(values - total, 1)).exp()
    return state[:, 1:], state[:, -1]


@with_decay
def product_form(gate, x, start):
    kept = (gate + 2).sigmoid().cumprod(1)
    return kept * (start + (x / kept).cumsum(1))


@with_decay
def exponential_form(gate, k, x):
    total = F.logsigmoid(gate + 2).cumsum(1)
    return (x * (k - total).exp()).cumsum(1) * total.exp() * gate.tanh()


@with_decay
def exclusive_exponential_form(gate, x):
    total = F.logsigmoid(gate + 2).cumsum(1)
    return total.exp() * F.pad((x * (-total).exp()).cumsum(1)[:, :-1], (0, 0, 1, 0))


@with_decay
def discounted_returns(reward):
    discount = 0.9 ** positions(reward).float()
    return (reward.flip(1) / discount).cumsum(1).mul(discount).flip(1)


@with_decay
def decay_for_each_channel(x, rate):
    discount = (rate + 3).sigmoid() ** positions(x)
    return discount * (x / discount).cumsum(1)


@with_decay
def decayed_outer_products(gate, k, v):
    kept = (gate + 3).sigmoid().cumprod(1)
    return kept[..., None] * ((k / kept)[..., None] * v[:, :, None]).cumsum(1)


def read_of_outer_products(gate, q, k, v):
    total = F.logsigmoid(gate + 3).cumsum(1)
    states = ((k * (-total).exp())[..., None] * v[:, :, None]).cumsum(1)
    return torch.einsum("btk,btkv->btv", q * total.exp(), states)


def _shifted(x, by, fill):
    return F.pad(x, (0, 0, by, -by), value=fill)


_TOTALS = (
    (lambda x: x.cumsum(1), 0.0),
    (lambda x: (1 + x.tanh() / 4).cumprod(1), 1.0),
    (lambda x: x.logcumsumexp(1), -2.0),
    (lambda x: x.cummax(1).values, 0.5),
    (lambda x: x.cummin(1).values, 0.0),
)
_JOINS = (torch.add, torch.sub, torch.maximum, lambda x, y: x * y.tanh(), lambda x, y: torch.where(x > 0, x, y + x))


def _decayed(kind, gate, x):
    total = (gate.tanh() / 4).cumsum(1)
    if kind == 0:
        return total.exp() * (x / total.exp()).cumsum(1)
    if kind == 1:
        return total + (x - total).logcumsumexp(1)
    if kind == 2:
        return (2 * total).exp() * (x * (-total).exp()).cumsum(1)  # the factors do not cancel
    return 0.5 * (x + 2 * total).cummin(1).values - total


def random_running(seed):
    """A function of two inputs with up to five running operations, nested, shifted and perhaps reversed."""

    def function(x, y):
        draw = random.Random(seed)
        backwards = draw.random() < 0.3
        values = [x.flip(1), y.flip(1)] if backwards else [x, y]
        for _ in range(draw.randint(1, 3)):
            term = draw.choice(_JOINS)(values[-1], draw.choice(values[:-1]))
            total, fill = draw.choice(_TOTALS)
            result = _decayed(draw.randrange(4), draw.choice(values), term) if draw.random() < 0.4 else total(term)
            values.append(_shifted(result, draw.choice((0, 0, 1, 1, 2, -1)), fill) / math.e)
        last = draw.choice(_JOINS)(values[-1], draw.choice(values[:-1]))
        last = last[:, draw.choice((0, 0, 2)) : draw.choice((None, None, -1))]
        return (last.flip(1) if backwards else last), values[2] * 2

    return function
