"""Regions with a loop, each put together from what comes before it, one step, and what comes after."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from torch_kband.region.graph import Loop, Ref, Region, renumbered
from torch_kband.region.trace import trace_region


@dataclass(frozen=True)
class Parts:
    draw: object  # length, width -> inputs
    before: object  # inputs -> carries, sequences with time first, shared tensors
    step: object
    after: object = lambda *results: results

    def inputs(self, length=9, width=4, device="cpu"):
        torch.manual_seed(0)
        return [x.to(device) for x in self.draw(length, width)]

    def __call__(self, *inputs):
        carries, sequences, shared = self.before(*inputs)
        rows = []
        for row in zip(*sequences):
            results = self.step(*carries, *row, *shared)
            carries = results[: len(carries)]
            rows.append(results[len(carries) :])
        return list(self.after(*(x.contiguous() for x in carries), *map(torch.stack, zip(*rows))))

    def region(self, inputs):
        carries, sequences, shared = self.before(*inputs)
        head = trace_region(self.before, inputs)
        body = trace_region(self.step, [x.clone() for x in (*carries, *(x[0] for x in sequences), *shared)])
        operands = iter(head.outputs)
        groups = [tuple(next(operands) for _ in group) for group in (carries, sequences, shared)]
        loop = Loop(body, *groups, len(sequences[0])).step
        tail = trace_region(self.after, [spec.empty(inputs[0].device) for spec in loop.results])
        refs = [Ref(len(head.specs) + number) for number in range(len(tail.specs))]
        outputs = tuple(refs[ref.number] for ref in tail.outputs)
        return Region(head.inputs, (*head.steps, loop, *renumbered(tail.steps, refs)), outputs)


def in_time(*tensors):
    """From [batch, time, ...]."""
    return [x.movedim(1, 0) for x in tensors]


def normal(*shape):
    return torch.randn(shape)


def log_gates(*shape):
    return F.logsigmoid(normal(*shape) + 3)


def unit_keys(*shape):
    return F.normalize(normal(*shape), dim=-1)


def opposed(length, width):
    keys = unit_keys(2, length, width)
    return normal(2, length, width), -keys, keys * torch.rand(2, length, 1), normal(2, length, width)


def matrix_state(k):
    return k.new_zeros(len(k), k.shape[-1], k.shape[-1], dtype=torch.float32)


def read(vector, state):
    return (vector.float()[:, None] @ state)[:, 0]


def outer(left, right):
    return left.float()[..., None] * right.float()[:, None]


def twice(state):
    return state, state


def gated_step(state, q, k, v, gates):
    state = gates.exp()[..., None] * state + outer(k, v)
    return state, read(q, state)


def delta_step(state, q, k, v, gate, beta):
    state = state * gate.exp()[:, None, None]
    state = state + outer(k, beta[:, None] * (v - (k[..., None] * state).sum(1)))
    return state, read(q, state)


def low_rank_step(state, q, a, b, v):
    state = state + outer(b, read(a, state)) + outer(q, v)
    return state, read(q, state)


def selective_before(x, step, log_a, b):
    dt = F.softplus(step - 2)
    decay, drive = (dt[..., None] * -log_a.exp()).exp(), dt[..., None] * b[:, :, None] * x[..., None]
    return [torch.zeros_like(decay[:, 0])], in_time(decay, drive, b), []


def selective_step(state, decay, drive, c):
    state = decay * state + drive
    return state, torch.einsum("bcn,bn->bc", state, c)


def average_step(top, bottom, peak, x, key, rate):
    faded = peak - rate.exp()
    peak = torch.maximum(faded, key)
    old, new = (faded - peak).exp(), (key - peak).exp()
    top, bottom = old * top + new * x, old * bottom + new
    return top, bottom, peak, top / bottom


def spike_step(potential, x):
    potential = 0.9 * potential + x
    fires = potential > 1
    return potential.masked_fill(fires, 0), fires.float()


def windows_before(x, y, z):
    return [z[0]], [x.unfold(1, 3, 1).transpose(0, 1), y[1::2], y.view(-1, 2, len(x)), z[1:], z[:-1]], []


def counted_before(x, weights):
    delayed = F.pad(x @ weights, (0, 0, 1, -1)).unbind(0)[1]
    return [x.new_ones(2, len(weights))], [delayed, torch.arange(x.shape[1], device=x.device)], []


def batch_first(*results):
    return results[-1].movedim(0, 1).contiguous(), *results[:-1]


LOOPS = {
    "gated": Parts(
        lambda t, w: (*(normal(2, t, w) for _ in range(3)), log_gates(2, t, w), normal(2, w, w)),
        lambda q, k, v, gates, state: ([state], in_time(q, k, v, gates), []),
        gated_step,
        batch_first,
    ),
    "delta": Parts(
        lambda t, w: (normal(2, t, w), unit_keys(2, t, w), normal(2, t, w), log_gates(2, t), torch.rand(2, t)),
        lambda q, k, *others: ([matrix_state(k)], in_time(q, k, *others), []),
        delta_step,
        batch_first,
    ),
    "low rank": Parts(opposed, lambda *inputs: ([matrix_state(inputs[0])], in_time(*inputs), []), low_rank_step),
    "selective": Parts(
        lambda t, w: (normal(2, t, w), normal(2, t, w), normal(w, 3), normal(2, t, 3)), selective_before, selective_step
    ),
    "step times rate": Parts(
        lambda t, w: (normal(2, t, w), torch.rand(2, t, w), -torch.rand(w)),
        lambda x, dt, rate: ([torch.zeros_like(x[:, 0])], in_time(x, dt), [rate]),
        lambda state, x, dt, rate: twice((dt * rate).exp() * state + dt * x),
    ),
    "plain gate": Parts(
        lambda t, w: (normal(2, t, w), torch.rand(2, t, w), normal(2, w)),
        lambda x, gate, state: ([state], in_time(x, gate), []),
        lambda state, x, gate: twice(gate * state + x),
        batch_first,
    ),
    "masked": Parts(
        lambda t, w: (normal(2, t, w), torch.rand(2, t) < 0.1),
        lambda x, done: ([torch.zeros_like(x[:, 0])], in_time(x, done), []),
        lambda state, x, done: twice(state.masked_fill(done[:, None], 0) + x),
    ),
    "average": Parts(
        lambda t, w: (normal(2, t, w), normal(2, t, w), normal(w)),
        lambda x, key, rate: ([x[:, 0] * 0, x[:, 0] * 0, x[:, 0] * 0 - 1e30], in_time(x, key), [rate]),
        average_step,
        lambda top, bottom, peak, rows: (rows,),
    ),
    "network": Parts(
        lambda t, w: (normal(t, 2, w), normal(w, w) / w),
        lambda x, weights: ([torch.zeros_like(x[0])], [x], [weights]),
        lambda state, x, weights: twice((state @ weights + x).tanh()),
    ),
    "spikes": Parts(lambda t, w: [normal(t, w)], lambda x: ([torch.zeros_like(x[0])], [x], []), spike_step),
    "swapped": Parts(
        lambda t, w: [normal(t, w)],
        lambda x: ([x[0], x[-1]], [x.flip(0)], []),
        lambda older, newer, x: (newer, x, older - newer),
        lambda older, newer, rows: (rows.flip(0), rows[-1], rows[-3:], older),
    ),
    "windows": Parts(
        lambda t, w: (normal(w, t + 2), normal(2 * t, w), normal(t + 1, w)),
        windows_before,
        lambda state, x, odd, pair, ahead, now: twice(state / 2 + x.sum(1) + odd * pair[0] + ahead - now),
        lambda state, rows: (torch.cat([state[None], rows]), rows.flatten(), rows.mean(0)),
    ),
    "counted": Parts(
        lambda t, w: (normal(2, t, w), normal(w, w)),
        counted_before,
        lambda mean, x, t: twice(mean + (x - mean) / (t + 1)),
    ),
}


def loop_and_inputs(name, *sizes, **options):
    inputs = LOOPS[name].inputs(*sizes, **options)
    return LOOPS[name].region(inputs), inputs
