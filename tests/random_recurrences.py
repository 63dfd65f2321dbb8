"""A seeded generator of recurrences, in random spellings and layouts. Every step shrinks differences in the state."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

# Of any number, a gate in [-1, 1].
GATES = [
    lambda z: torch.sigmoid(z + 2),
    lambda z: torch.exp(-F.softplus(z - 2)),
    lambda z: torch.exp(-torch.exp(z - 2)),
    lambda z: 1 - torch.sigmoid(z) / 4,
    lambda z: torch.tanh(z + 1),
    lambda z: (z + 1.5).clamp(0, 1),
    lambda z: torch.where(z > -1.3, 0.95, 0.0),
]
# None has a slope above 1.
BENDS = [
    torch.tanh,
    torch.sin,
    torch.sigmoid,
    torch.relu,
    torch.abs,
    F.softplus,
    F.elu,
    lambda s: s.clamp(-1, 1.5),
    lambda s: s / (1 + s.abs()),
    lambda s: F.leaky_relu(s, 0.2),
    lambda s: torch.sqrt(1 + s * s) - 1,
]
JOINS = [
    lambda a, b: (a + b) / 2,
    lambda a, b: (a - b) / 2,
    torch.maximum,
    torch.minimum,
    torch.logaddexp,
    lambda a, b: torch.where(a > b, a, 0.25 * a + 0.75 * b),
]
FEATURES = [lambda x: x, lambda x: x, lambda x: F.elu(x) + 1, torch.tanh, F.silu, lambda x: x * 0.5]
OUTERS = [
    lambda a, b: a[..., :, None] * b[..., None, :],
    lambda a, b: torch.einsum("bhk,bhv->bhkv", a, b),
    lambda a, b: a.unsqueeze(-1) @ b.unsqueeze(-2),
]
READS = [
    lambda a, state: (a[..., None] * state).sum(-2),
    lambda a, state: torch.einsum("bhk,bhkv->bhv", a, state),
    lambda a, state: (a.unsqueeze(-2) @ state).squeeze(-2),
    lambda a, state: (state.mT @ a.unsqueeze(-1)).squeeze(-1),
]


class Drawn(NamedTuple):
    function: Callable
    inputs: list
    lowering: str  # the one that suits it best


class Step(NamedTuple):
    advance: Callable  # (states, rows, parameter, t) -> (states, output)
    state_shapes: list
    row_shapes: list
    parameter_shape: tuple
    lowering: str


def _vector_shape(rng):
    return rng.choice([(5,), (1, 7), (2, 3), (2, 1, 4), (1, 17)])


def _affine(rng):
    shape, gate, feature, bend = _vector_shape(rng), rng.choice(GATES), rng.choice(FEATURES), rng.choice(BENDS)
    source, form = rng.choice(["row", "row", "parameter", "number", "time", "shared"]), rng.randrange(5)
    reading = rng.choice(["after", "after", "before", "bent", "gated", "summed"])

    def advance(states, rows, parameter, t):
        [old], (x, z) = states, rows
        a = {
            "row": lambda: gate(z),
            "parameter": lambda: gate(parameter),
            "number": lambda: 0.9,
            "time": lambda: 1 - 1 / (t + 2),
            "shared": lambda: gate(z[..., :1]),
        }[source]()
        u = feature(x)
        new = [
            lambda: a * old + u,
            lambda: (old + u) * a,
            lambda: u + a * (old - u),
            lambda: old - (1 - a) * old + u * parameter,
            lambda: (2 * u - old * a) / 1.25,
        ][form]()
        output = {
            "after": lambda: new,
            "before": lambda: old + x,
            "bent": lambda: bend(new),
            "gated": lambda: new * F.silu(z),
            "summed": lambda: (new * parameter).sum(-1, keepdim=True),
        }[reading]()
        return [new], output

    return Step(advance, [shape], [shape, shape], shape[-1:], "scanned")


def _nonlinear(rng):
    shape, count = _vector_shape(rng), rng.randint(1, 3)
    rules = [(rng.choice(BENDS), rng.choice(JOINS), rng.choice(GATES), rng.randrange(count)) for _ in range(count)]
    in_turn, centred = rng.random() < 0.5, rng.random() < 0.2

    def advance(states, rows, parameter, t):
        (x, z), new = rows, list(states)
        for number, (bend, join, gate, other) in enumerate(rules):
            seen = new if in_turn else states
            mixed = join(seen[number], seen[other] + x)
            mixed = (mixed - mixed.mean(-1, keepdim=True)) / 2 if centred else mixed
            new[number] = bend(0.9 * gate(z if number else parameter) * mixed + x)
        return new, sum(new[1:], new[0] + z)

    return Step(advance, [shape] * count, [shape, shape], shape[-1:], "stepped")


def _matrix(rng):
    lead, key, value = rng.choice([(1, 1), (1, 2), (2, 1)]), rng.choice([4, 7, 16]), rng.choice([2, 3, 4])
    decay, gate = rng.choice(["none", "number", "head", "token", "token", "key", "key"]), rng.choice(GATES)
    decays_first, rank, in_turn = rng.random() < 0.7, rng.choice([0, 0, 1, 1, 2]), rng.random() < 0.5
    writes = rng.choice([0, 1, 1, 2]) if rank else rng.choice([1, 1, 2])
    reading, flipped = rng.choice(["after", "after", "before", "both", "bent"]), rng.random() < 0.3
    query_map, key_map, bend = *rng.choices(FEATURES, k=2), rng.choice(BENDS)
    plain_outer, plain_read = rng.choice(OUTERS), rng.choice(READS)

    def outer(k, v):
        return plain_outer(v, k) if flipped else plain_outer(k, v)

    def read(k, state):
        return plain_read(k, state.mT if flipped else state)

    def faded(state, z, parameter):
        if decay in ("none", "number"):
            return state if decay == "none" else 0.9 * state
        factor = gate({"head": parameter, "token": z[..., :1], "key": z}[decay])
        return state * factor.unsqueeze(-2 if flipped else -1)

    def advance(states, rows, parameter, t):
        [old], (q, z, *pairs) = states, rows
        keys, values = pairs[:2], pairs[2:]
        start = state = faded(old, z, parameter) if decays_first else old
        for number in range(rank):
            # Rates that add up to less than 2 never stretch the state.
            k, rate = F.normalize(keys[number], dim=-1), z[..., number + 1, None].sigmoid()
            recalled = read(k, state if in_turn else start)
            state = (
                state - outer(k * rate, recalled) if writes else state + outer(k, rate * (values[number] - recalled))
            )
        for number in range(writes):
            state = state + outer(key_map(keys[-1 - number]), values[number])
        state = state if decays_first else faded(state, z, parameter)
        output = {
            "after": lambda: read(query_map(q), state),
            "before": lambda: read(query_map(q), old) + values[0],
            "both": lambda: read(q, state) - 0.5 * read(keys[0], old),
            "bent": lambda: bend(read(q, state) / 16) * values[1],
        }[reading]()
        return [state], output

    state_shape = (*lead, value, key) if flipped else (*lead, key, value)
    return Step(advance, [state_shape], [(*lead, key)] * 4 + [(*lead, value)] * 2, (lead[1], 1), "chunked")


def random_recurrence(seed, device="cpu"):
    """A function and its float32 inputs. The seed's remainder by 4 picks the kind of step; half have a matrix state."""
    rng = random.Random(seed)
    step = [_matrix, _affine, _matrix, _nonlinear][seed % 4](rng)
    length, axis = rng.choice([13, 17, 18, 21]), rng.randrange(len(step.row_shapes[0]) + 1)
    taking, keeping = rng.choice(["index", "select", "unbind", "split"]), rng.choice(["stack", "cat", "buffer"])
    backwards, starts_given, returns_state = rng.random() < 0.25, rng.random() < 0.5, rng.random() < 0.5

    def at(t):
        return (slice(None),) * axis + (t,)

    def rows_of(x):
        if taking == "unbind":
            return x.unbind(axis).__getitem__
        if taking == "split":
            pieces = x.split(1, axis)
            return lambda t: pieces[t].squeeze(axis)
        return lambda t: x[at(t)] if taking == "index" else x.select(axis, t)

    def function(parameter, *tensors):
        sequences, given = tensors[: len(step.row_shapes)], tensors[len(step.row_shapes) :]
        states = list(given) or [parameter.new_zeros(shape) for shape in step.state_shapes]
        count, getters, outputs, buffer = sequences[0].shape[axis], [rows_of(x) for x in sequences], {}, None
        for t in reversed(range(count)) if backwards else range(count):
            states, outputs[t] = step.advance(states, [get(t) for get in getters], parameter, t)
            if keeping == "buffer":
                if buffer is None:
                    buffer = parameter.new_empty(_with_time(outputs[t].shape, axis, count))
                buffer[at(t)] = outputs[t]
        if keeping == "stack":
            buffer = torch.stack([outputs[t] for t in range(count)], axis)
        elif keeping == "cat":
            buffer = torch.cat([outputs[t].unsqueeze(axis) for t in range(count)], axis)
        return (buffer, *states) if returns_state else buffer

    generator = torch.Generator().manual_seed(seed)

    def normal(shape):
        return torch.randn(shape, generator=generator).to(device)

    def sequence(shape):
        stored_axis = axis if rng.random() < 0.7 else 0
        return normal(_with_time(shape, stored_axis, length)).movedim(stored_axis, axis)

    inputs = [normal(step.parameter_shape), *map(sequence, step.row_shapes)]
    return Drawn(function, inputs + [normal(shape) for shape in step.state_shapes if starts_given], step.lowering)


def _with_time(shape, axis, length):
    return (*shape[:axis], length, *shape[axis:])
