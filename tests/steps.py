"""Single steps that each read their state in another way, and the loop regions that repeat them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from torch_kband.region.graph import Loop, Ref, Region, TensorSpec
from torch_kband.region.trace import trace_region


class Case(NamedTuple):
    step: Callable  # (*carries, *rows, *shared) -> (*carries, *rows)
    carries: tuple
    rows: tuple
    shared: tuple
    scans: bool

    def inputs(self, length, dtype=torch.float32, device="cpu"):
        """A shape stands for normal numbers, and a pair of a shape and a function for that function of them."""
        generator = torch.Generator().manual_seed(length)

        def draw(how, *leading, dtype=dtype):
            shape, change = how if how and callable(how[-1]) else (how, lambda x: x)
            value = change(torch.randn((*leading, *shape), generator=generator))
            return value.to(device, dtype if value.is_floating_point() else value.dtype)

        carries = [draw(how, dtype=torch.float32) for how in self.carries]
        return [*carries, *(draw(how, length) for how in self.rows), *map(draw, self.shared)]

    def _parts(self, inputs):
        first, second = len(self.carries), len(self.carries) + len(self.rows)
        return inputs[:first], inputs[first:second], inputs[second:]

    def region(self, inputs):
        carries, sequences, shared = self._parts(inputs)
        body = trace_region(self.step, [x.contiguous() for x in (*carries, *(x[0] for x in sequences), *shared)])
        loop = Loop(body, *self._parts(tuple(map(Ref, range(len(inputs))))), len(sequences[0]))
        outputs = tuple(Ref(len(inputs) + number) for number in range(len(body.outputs)))
        return Region(tuple(map(TensorSpec.of, inputs)), (loop.step,), outputs)

    def truth(self, inputs):
        state, sequences, shared = self._parts([x.double() if x.is_floating_point() else x for x in inputs])
        rows = []
        for row in zip(*sequences):
            results = self.step(*state, *row, *shared)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        return [*state, *map(torch.stack, zip(*rows))]


STEPS = {}


def case(carries, rows, shared=(), scans=False):
    def register(step):
        STEPS[step.__name__] = Case(step, tuple(carries), tuple(rows), tuple(shared), scans)
        return step

    return register


def small(*shape):
    return shape, lambda x: x / shape[-1] ** 0.5 / 2


def flags(*shape):
    return shape, lambda x: x > 0.8


def integers(limit, *shape):
    return shape, lambda x: (x * 100).long() % limit


@case([(2, 3)], [(2, 3), (2, 3)], scans=True)
def gated(h, x, gate):
    new = gate.tanh() * h + x
    return new, new - h


@case([(3,)], [(3,), (3,), flags(1)], scans=True)
def blended_with_resets(h, x, weight, reset):
    h = torch.where(reset, x.to(h.dtype), torch.lerp(h, x.to(h.dtype), weight.sigmoid().to(h.dtype)) / 1.5)
    return h, h


@case([(2,), (2, 3), (2, 3)], [(2,), (2, 3)], scans=True)
def triangle(peak, total, twice, key, x):
    top = torch.maximum(peak - 0.1, key)
    total = (peak - 0.1 - top).exp()[:, None] * total + (key - top).exp()[:, None] * x
    return top, total, 0.5 * twice + total.square(), twice, top


@case([(2,), (2,), (3,)], [(2,), (3,)], scans=True)
def unrelated(total, soft, low, x, y):
    return (
        total + x,
        torch.logaddexp(soft - 0.2, x.to(soft.dtype)),
        torch.minimum(low, y),
        torch.cat([total, soft]),
        low,
    )


@case([(3, 2)], [(3, 2), (3,)], scans=True)
def rotation(z, x, angle):
    cos, sin = angle.to(z.dtype).cos(), angle.to(z.dtype).sin()
    z = 0.9 * torch.stack([cos * z[:, 0] - sin * z[:, 1], sin * z[:, 0] + cos * z[:, 1]], -1) + x
    return z, z


@case([(2, 3, 3)], [(2, 3), (2, 3), (2, 3)], [(3, 3)], scans=True)
def read_out(h, x, b, c, rate):
    x = x.to(h.dtype)
    h = (-F.softplus(x)[..., None] * rate.to(h.dtype).exp()).exp() * h + x[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1), h.amax(-1)


@case([(2,)], [(2, 260)], scans=True)
def wider_output(mean, x):
    return 0.9 * mean + x[:, 0], x * mean[:, None]


@case([()], [(100,)], scans=True)
def scalar_state(total, x):
    total = 0.5 * total + x.to(total.dtype).mean()
    return total, total


@case([(3, 48)], [(3, 5)], [small(48, 144), small(5, 144), small(48, 7)])
def gru(h, x, inner, outer, last):
    (a, b, c), (d, e, f) = (h @ inner.to(h.dtype)).chunk(3, 1), (x.to(h.dtype) @ outer.to(h.dtype)).chunk(3, 1)
    h = torch.lerp((f + (a + d).sigmoid() * c).tanh(), h, (b + e).sigmoid())
    return h, h @ last.to(h.dtype)


@case([(2, 3), ((2, 3, 3), lambda x: x @ x.mT)], [(2,)], [small(3, 3)])
def kalman(mean, spread, seen, move):
    move = move.to(mean.dtype)
    mean, spread = mean @ move.T, move @ spread @ move.T + torch.eye(3, device=move.device)
    gain = spread[:, :, 0] / (spread[:, :1, 0] + 1)
    mean, spread = mean + gain * (seen - mean[:, 0])[:, None], spread - gain[:, :, None] * spread[:, None, 0]
    return mean, (spread + spread.mT) / 2, mean, spread.diagonal(0, 1, 2)


@case([(2, 100)], [(2, 100)])
def ring(h, x):
    h = (h.roll(1, 1) + F.pad(h[:, 2:], (0, 2)) + h.flip(1)).tanh() + x
    return h, h[:, ::3]


@case([(3, 5)], [(3,)], [small(5)])
def shift_register(taps, x, weights):
    y = x + (taps * weights).sum(1)
    return torch.cat([y[:, None], taps[:, :-1]], 1), y, taps.cumsum(1)


@case([(5, 6)], [(5, 6)])
def plate(h, x):
    h = (h.roll(1, 0) - h.roll((2, -1), (0, 1))) / 3 + x
    return h, h.sum()


@case([((2, 48), torch.exp)], [(2, 48)])
def nan_in_padded_lanes(p, x):
    p = (p / p + p.log().abs()) * x.to(p.dtype).softmax(1)
    return p, (-p).amax(1)


@case([(2, 20, 6)], [small(2, 20), (2, 6)])
def delta(state, k, v):
    state = state + k[..., None] * (v - (k[..., None] * state).sum(1)).tanh()[:, None]
    return state, (state * k[..., None]).sum(1)


@case([integers(5, 3), flags(3), integers(9)], [integers(4, 3)], [integers(5, 5, 4), (5, 2)])
def automaton(state, seen, count, symbol, table, emitted):
    state = table[state, symbol]
    return state, seen ^ (state == 2), count + 2**33, emitted[state], seen


@case([(3, 6), flags(3, 6)], [integers(6, 3, 1), (3, 6)])
def chosen_entry(h, marks, which, x):
    return h.gather(1, which).tanh() + x, marks.roll(1, 1) ^ (x > 1), marks[:, 2]


@case([(1, 1)], [(1, 1)])
def one_number(h, x):
    return ((h + x).sin(),)
