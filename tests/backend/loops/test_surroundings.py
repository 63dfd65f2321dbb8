"""All around a replaced loop stays as in eager: writes, aliases, randomness and autocast."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_kband
from tests.backend.graphs import assert_same_effects, attend, draw
from tests.backend.loops.samples import smooth, squash
from tests.checks import assert_matches, compiled

REPLACED = "replaced"
slow = pytest.mark.slow


def state_in_place(q, k, v):
    state, rows = v[:, :, 0], []
    for t in range(q.shape[2]):
        state.mul_(q[:, :, t].sigmoid()).add_(k[:, :, t])
        rows.append(state.clone())
    return torch.stack(rows, 2), state


def buffer_of_the_caller(q, k, v):
    state = q[:, :, 0]
    for t in range(q.shape[2]):
        state = state * 0.5 + k[:, :, t]
        v[:, :, t] = state
    return v.mT


def buffer_seen_before_and_after(q, k, v):
    out = torch.zeros_like(v)
    view, before, state = out[0], out + 1, q[:, :, 0]
    for t in range(q.shape[2]):
        state = state * 0.5 + k[:, :, t]
        out[:, :, t] = state
    return view, before, out, out.sum()


def input_changed_after_its_use(q, k, v):
    gate = k * 2
    k.add_(1)
    out = smooth(q, gate) + k
    q.zero_()
    return out


def factor_changed_in_place(q, k, v):
    gate = k * 2
    gate[:, :, 3] = -5.0
    out = smooth(q, gate)
    out += v
    return out, gate


def buffer_read_between_its_filling_and_the_loop(q, k, v):
    out = torch.zeros_like(v)
    out[:, :, 2] = 1
    doubled, (state, where) = out * 2, (out + q).max(2)
    for t in range(q.shape[2]):
        out[:, :, t] = state = state * k[:, :, t].sigmoid() + doubled[:, :, t]
    return out, doubled, where


def largest_of_an_input_that_is_overwritten(q, k, v):
    q[:, :, 2] = 9
    state, where = q.max(2)
    for t in range(q.shape[2]):
        q[:, :, t] = state = state * k[:, :, t].sigmoid()
    return where


def result_changed_through_a_view_between_loops(q, k, v):
    first = squash(q)
    v.add_(1)
    gate = first * 2
    first[0].zero_()
    return smooth(k, gate)


def rows_used_elsewhere(q, k, v):
    state, rows = v[:, :, 0], []
    for t in range(q.shape[2]):
        row = q[:, :, t]
        state = (state + row).tanh()
        rows.append(state)
    last = state.cumsum(-1)
    return torch.stack(rows, 2), state, state[0], row, last


def last_state_alone(q, k, v):
    state = v[:, :, 0]
    for t in range(q.shape[2]):
        state = (state + q[:, :, t]).tanh()
    return state


def rows_made_before_and_finished_after(q, k, v):
    rows, states = [q[:, :, t] * k[:, :, t] for t in range(q.shape[2])], [v[:, :, 0]]
    for row in rows:
        states.append((states[-1] + row).tanh())
    return torch.stack([state.exp() for state in states[1:]], 2)


def both_directions(q, k, v):
    return smooth(q, k) + squash(q.flip(2)).flip(2)


def random_calls_around(q, k, v):
    return F.dropout(smooth(F.dropout(q, 0.5), k + torch.rand_like(k)), 0.5)


def gradients_off_inside(q, k, v):
    with torch.no_grad():
        out = smooth(q, k)
    return out * 2


def reversed_in_time(q, k, v):
    return smooth(q.flip(2), k.flip(2)).flip(2).transpose(1, 2).contiguous()


def checkpointed(q, k, v):
    return checkpoint(smooth, q * 2, k, use_reentrant=False) + v


@pytest.mark.parametrize(
    "function",
    [state_in_place, buffer_seen_before_and_after]
    + [
        pytest.param(x, marks=slow)
        for x in (
            *(buffer_of_the_caller, input_changed_after_its_use, factor_changed_in_place, rows_used_elsewhere),
            *(last_state_alone, random_calls_around, gradients_off_inside, reversed_in_time, checkpointed),
            *(rows_made_before_and_finished_after, both_directions, result_changed_through_a_view_between_loops),
            *(buffer_read_between_its_filling_and_the_loop, largest_of_an_input_that_is_overwritten),
        )
    ],
)
def test_writes_aliases_and_randomness_around_a_loop_are_eagers(function, backend):
    assert_same_effects(backend, function)
    loops = 2 if function in (both_directions, result_changed_through_a_view_between_loops) else 1
    backend.assert_outcomes(*[REPLACED] * loops)


@slow
def test_a_state_of_the_caller_keeps_its_strides(backend):
    def function(x, state):
        rows = []
        for t in range(x.shape[1]):
            rows.append(state.contiguous())  # a copy, as the state has gaps
            state.mul_(0.5).add_(x[:, t])
        return torch.stack(rows)

    x, states = torch.randn(3, 10, 4), torch.randn(3, 2, 4)
    copy = states.clone()
    assert_matches([backend.compile(function)(x, states[:, 0]), states], [function(x, copy[:, 0]), copy])
    backend.assert_outcomes(REPLACED)


@slow
def test_attention_between_loops_is_found_and_gets_real_inputs(backend):
    def function(q, k, v):
        x = F.scaled_dot_product_attention(smooth(q, k), k, v)
        return squash(attend(squash(x), k, v))

    assert_same_effects(backend, function)
    backend.assert_outcomes(*[REPLACED] * 4)
    assert all(backend.examples)


@slow
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_casts_once(inside, backend, monkeypatch):
    def function(q, k, v):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
            return marked(q @ k[0, 0, :8], k, v)

    def loop(q, k, v):
        with torch.autocast("cpu", enabled=False):
            exact = k @ v[0, 0, :8]
        state, rows = q[:, :, 0].float(), []
        for t in range(q.shape[2]):
            state = (state[..., None, :] @ v[:, :, :8]).squeeze(-2).float().tanh() + exact[:, :, t] + q[:, :, t]
            rows.append(state)
        return torch.stack(rows, 2)

    inputs = draw()
    for marked in (loop, torch_kband.op(loop)):  # noqa: B007
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            assert_matches(backend.compile(function)(*inputs), function(*inputs))
    backend.assert_outcomes(REPLACED, REPLACED)


_AROUND = [
    lambda x, y: x * y,
    lambda x, y: x.add_(y),
    lambda x, y: x.mT.contiguous().mT,
    lambda x, y: x[:],
    lambda x, y: x.bfloat16().float(),
    lambda x, y: x.softmax(-1),
    lambda x, y: F.relu(x, True),
    lambda x, y: x - y.mean(-1, keepdim=True),
    lambda x, y: x.flip(2),
    lambda x, y: F.dropout(x, 0.3),
]


@slow
@pytest.mark.parametrize("seed", range(8))
def test_random_calls_around_random_loops(seed, backend):
    def function(*values):
        values = list(values)
        for call, a, b in plan:
            values.append(call(values[a], values[b]))
        return [values[number] for number in returned]

    rng, loops = random.Random(seed), [smooth, torch_kband.op(smooth), lambda x, y: squash(x)]
    plan = [
        (rng.choice(loops if number in (3, 7) else _AROUND), -rng.choice([1, 1, 2]), rng.randrange(3 + number))
        for number in range(11)
    ]
    returned = [6, 10, 13, rng.randrange(14)]
    assert_same_effects(backend, function)
    backend.assert_outcomes(REPLACED, REPLACED)


@slow
def test_inductor_compiles_what_is_emitted(device, request, monkeypatch):
    def function(x, gate, state):
        out = marked(x.cumsum(-1), gate, state)
        for t in range(x.shape[1]):
            state.mul_(0.5).add_(out[:, t])
        return out.mT

    request.getfixturevalue("backend" if device == "cpu" else "on_gpu")
    monkeypatch.delenv("KBAND_FALLBACK", raising=False)
    marked = torch_kband.op(lambda x, gate, state: smooth(x.cumsum(-1), gate, state).sort(-1).values)
    inputs = [x.to(device) for x in (*draw((2, 40, 8), 2), torch.randn(2, 8))]
    copies = [x.clone() for x in inputs]
    assert_matches([compiled(function)(*inputs), inputs], [function(*copies), copies])
