"""A function rolled with its gradients, against autograd on that function."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.region.loops import SPELLINGS, random_writes
from tests.region.test_rolling import described, inputs, plain
from torch_kband.region.activity import gradient_of
from torch_kband.region.rolling import rolled
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable


def assert_same_gradients(fn, tensors):
    region = rolled(fn, *described(tensors), gradients=True)
    leaves = [x.clone().requires_grad_() for x in tensors]
    outputs = [x for x in tree_leaves(fn(*leaves)) if torch.is_tensor(x)]
    given = [number for number, x in enumerate(outputs) if x.requires_grad]
    gradient = gradient_of(region, range(len(tensors)))
    assert set(gradient.given if gradient else ()) <= set(given)
    if given:
        seeds = {number: torch.randn_like(outputs[number]) for number in given}
        ends = [outputs[number] for number in given]
        expected = torch.autograd.grad(ends, leaves, list(seeds.values()), materialize_grads=True)
        results = run(gradient.region, [*tensors, *map(seeds.get, gradient.given)]) if gradient else []
        found = dict(zip(gradient.wanted if gradient else (), results))
        actual = [found.get(number, torch.zeros_like(x)) for number, x in enumerate(tensors)]
        torch.testing.assert_close(actual, list(expected), rtol=1e-4, atol=1e-4)
    return region


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(name):
    fn, tensors = SPELLINGS[name][0], inputs(13)
    try:
        sum(x.sum() for x in tree_leaves(fn(*(x.clone().requires_grad_() for x in tensors)))).backward()
    except RuntimeError:
        pytest.skip("autograd itself refuses this spelling")
    assert_same_gradients(fn, tensors)


@pytest.mark.parametrize("seed", range(8))
def test_writes_through_views(seed):
    assert_same_gradients(random_writes(seed), inputs(9))


def random_stops(seed):
    """A loop with two carries, whose values lose their gradients in every way, on every step or on some."""
    draw = random.Random(seed)

    def without_gradients(x):
        with torch.no_grad():
            return x[:] * 1

    def with_gradients_again(x):
        with torch.no_grad(), torch.enable_grad():
            return x * 1

    ways = [torch.Tensor.detach, lambda x: x.data, without_gradients, with_gradients_again, lambda x: x.detach()[:]]
    whens = [lambda t: False] * 5 + [lambda t: True] * 3 + [lambda t: t == 0, lambda t: t > 1, lambda t: t % 7 == 6]
    places = [(draw.choice(ways), draw.choice(whens)) for _ in range(7)]

    def fn(x, a, w):
        def stop(place, value, t):
            way, when = places[place]
            return way(value) if when(t) else value

        h, g, rows = stop(0, x[:, -1], 0), w.expand(3, 5), []
        for t in range(x.shape[1]):
            h, g = stop(1, h, t) * stop(2, a[:, t], t) + stop(3, g, t), (stop(4, x, t)[:, t] * stop(5, w, t) + h).sin()
            rows.append(stop(6, h, t))
        return torch.stack(rows, 1), g

    return fn


@pytest.mark.parametrize("seed", range(24))
def test_stops_at_random_places(seed):
    assert_same_gradients(random_stops(seed), inputs(17))


def test_only_stops_change_a_region_and_only_where_gradients_are_asked_for():
    def stopping(x, a, w):
        return plain(x, a.detach(), w)

    regions = [rolled(fn, *described(inputs(9)), gradients) for fn in (plain, stopping) for gradients in (False, True)]
    assert regions[0] == regions[1] == regions[2] != regions[3]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming


def in_inference_mode(x, a, w):
    with torch.inference_mode():
        y = x * a
    return x + y


def detached_in_place(x, a, w):
    y = x + a
    before = y * 2
    y.detach_()
    return before + y * w


@pytest.mark.parametrize("fn", [in_inference_mode, detached_in_place])
def test_other_ways_to_stop_gradients(fn):
    assert_same_gradients(fn, inputs(5))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, a, w: Doubled.apply(x) * a, "autograd.Function"),
        (lambda x, a, w: (x * a).detach()[0].add_(w), "detached"),
        (lambda x, a, w: (x * a).register_hook(torch.neg), "hook"),
        (lambda x, a, w: (x * a).detach().requires_grad_() * w, "requires_grad"),
    ],
)
def test_what_cannot_be_a_detach_is_refused(fn, reason):
    with pytest.raises(Untraceable, match=reason):
        rolled(fn, *described(inputs(5)), gradients=True)
