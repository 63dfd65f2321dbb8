"""The chunked lowering under every move of the search, and the algebra that finds it."""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.loop_checks import LOOPS, assert_loop_matches, slow_except, space_of
from tests.recurrences import draw_inputs
from torch_kband.lower.matrix.lowering import Chunked
from torch_kband.lower.precision import Arithmetic

CHUNKED = [name for name, entry in LOOPS.items() if entry.lowering == "chunked"]
MOVES = ("hoist", "sink", "transposed", "scan_by_dot", "exact_dots")


def moved(space, seed, **fixed):
    draw, choices = random.Random(seed), space.choices("chunked")
    moves = {name: draw.choice(choices[name]) for name in MOVES if name in choices}
    sizes = {"rows": 16, "values": choices["values"][0], "segments": draw.choice((1, 2, 4))}
    return replace(space.starts()[0], **(moves | sizes | fixed))


@pytest.mark.parametrize("name", slow_except(CHUNKED, "delta_with_memory"))
def test_any_mix_of_moves(name, device):
    inputs = LOOPS[name].inputs(37, torch.float32, device, heads=1, value=20)
    assert_loop_matches(LOOPS[name].function, inputs, lambda space: [moved(space, name)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["channel_gated_delta", "bonus_decay"])
def test_the_careful_twin_of_every_function(name, seed, device):
    q, k, v, log_gates, last = LOOPS[name].inputs(50, torch.float32, device, heads=1)
    log_gates[:, :, 20], log_gates[:, :, 40:, ::2] = -math.inf, -20.0
    inputs = [q.bfloat16(), k.bfloat16(), v.bfloat16(), log_gates, last]
    assert_loop_matches(LOOPS[name].function, inputs, lambda space: [moved(space, seed, hoist=seed > 2)])


@pytest.mark.slow
def test_keys_whose_sizes_differ_beyond_the_range_of_float16(device):
    q, k, v, beta = LOOPS["delta_rule"].inputs(40, torch.float32, device, heads=1)
    size = torch.where(torch.arange(40, device=device) % 2 == 0, 2.0**10, 2.0**-10)[:, None]
    inputs = [q.bfloat16(), (k * size).bfloat16(), (v * size).bfloat16(), beta / size[:, 0] ** 2]
    assert_loop_matches(LOOPS["delta_rule"].function, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "dtype"), [(1.0, torch.float32), (2.0, torch.float32), (2.0, torch.bfloat16)])
def test_a_key_that_repeats(strength, dtype, device):
    """Every step then undoes the one before it, and the terms of the inverse cancel."""
    q, k, v, beta = LOOPS["delta_rule"].inputs(70, torch.float32, device, heads=1)
    inputs = [x.to(dtype) for x in (q, k[:, :, :1].expand_as(k).contiguous(), v)]
    assert_loop_matches(LOOPS["delta_rule"].function, [*inputs, torch.full_like(beta, strength)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["delta_with_memory", "channel_gated_delta"])
def test_growing_gates_that_the_writes_hold_down(name, seed, device):
    """In one head of two. With so few keys the state stays small, while a chunk's gates multiply to 120."""
    q, k, v, log_gates, *others = LOOPS[name].inputs(50, torch.float32, device, key=2, value=20)
    log_gates[:, 1, 20:], others[0] = 0.3, torch.ones_like(others[0])
    inputs = [q.bfloat16(), k.bfloat16(), v.bfloat16(), log_gates, *others]
    assert_loop_matches(LOOPS[name].function, inputs, lambda space: [moved(space, seed, hoist=seed > 0)])


def loop(step):
    def function(q, unit_k, v, gates, beta, memory):
        state, outputs = memory, []
        for t in range(q.shape[2]):
            k_t, v_t = unit_k[:, :, t, :, None], v[:, :, t, None, :]
            state = step(state, k_t, v_t, gates[:, :, t, :, None], beta[:, :, t, None, None])
            outputs.append(q[:, :, t, None, :] @ state)
        return torch.cat(outputs, 2), state

    return function


def eye(k):
    return torch.eye(k.shape[-2], dtype=k.dtype, device=k.device)


# The step, and for each write whether it reads the state and whether it has a value.
SPELLINGS = {
    "merged keys": (lambda s, k, v, a, b: s - b * k @ (k.mT @ s) + (b * k) @ v, [(True, True)]),
    "one transition": (lambda s, k, v, a, b: ((eye(k) - b * k @ k.mT) @ (eye(k) * a)) @ s + b * k @ v, [(True, True)]),
    "diagonal matrix": (
        lambda s, k, v, a, b: (torch.diag_embed(a[..., 0]) - b * (a * k) @ k.mT / 2) @ s + k @ v,
        [(True, False), (False, True)],
    ),
    "quotient": (lambda s, k, v, a, b: (s + k * v) / (1 + b), [(False, True)]),
    "skipped steps": (lambda s, k, v, a, b: torch.where(b > 0.5, a * s + k * (v - k.mT @ s), s), [(True, True)]),
    "bias": (lambda s, k, v, a, b: a * s + k * v + 0.1, [(False, True), (False, True)]),
}


@pytest.mark.parametrize("name", slow_except(SPELLINGS, "one transition"))
def test_spellings_of_a_step_come_to_the_fewest_writes(name, device):
    step, writes = SPELLINGS[name]
    function = loop(step)
    inputs = draw_inputs(function, 20, device=device, heads=1)
    [state] = Chunked(space_of(function, inputs).form, Arithmetic(False, False, False)).form.states
    assert [(bool(write.read), bool(write.value)) for write in state.writes] == writes
    assert_loop_matches(function, inputs, lambda space: [moved(space, name)])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda s, k, v, a, b: torch.tanh(s + k * v), "not affine"),
        (lambda s, k, v, a, b: s * s.sum(-2, keepdim=True).sigmoid() + k * v, "not affine"),
        (lambda s, k, v, a, b: a * s + torch.tanh(k * v), "more than outer products"),
        (lambda s, k, v, a, b: a * v.sigmoid() * s + k * v, "differs between its value channels"),
        (lambda s, k, v, a, b: s.roll(1, -2) * a + k * v, "not affine"),
    ],
)
def test_other_steps_are_left_to_the_other_lowerings(step, reason):
    space = space_of(loop(step), draw_inputs(loop(step), 9, heads=1))
    assert reason in space.refusals["chunked"]


def masked_loop(step):
    def function(q, unit_k, v, gates, keep):
        state, outputs = q.new_zeros(1, 1, q.shape[-1], v.shape[-1]), []
        for t in range(q.shape[2]):
            k_t, v_t = unit_k[:, :, t, :, None], v[:, :, t, None, :]
            state = step(state, k_t, v_t, gates[:, :, t, :, None], keep[:, :, t, None, None])
            outputs.append(q[:, :, t, None, :] @ state)
        return torch.cat(outputs, 2), state

    return function


MASKED = {
    "no mask": lambda s, k, v, a, keep: a * s + k * v,
    "no mask, coupled": lambda s, k, v, a, keep: s + k * (v - k.mT @ s),
    "masked write": lambda s, k, v, a, keep: 0.9 * s + torch.where(keep, k * v, 0),
    "reset": lambda s, k, v, a, keep: torch.where(keep, a * s, 0) + k * v,
    "reset, coupled": lambda s, k, v, a, keep: torch.where(keep, s - k * (k.mT @ s), 0) + k * v,
}


@pytest.mark.parametrize("name", slow_except(MASKED, "reset"))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_no_earlier_step_and_no_step_after_a_reset(name, device):
    function = masked_loop(MASKED[name])
    q, k, v, gates = draw_inputs(lambda q, unit_k, v, gates: None, 27, device=device, heads=1, value=20)
    keep = torch.ones(1, 1, 27, dtype=torch.bool, device=device)
    v[:, :, 5, 17:], keep[:, :, [5, 9]] = math.nan, False
    assert_loop_matches(function, [q, k, v, gates, keep], lambda space: [moved(space, name)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", ["huge keys", "huge gates on an empty state"])
def test_terms_that_overflow_only_in_a_chunk(case, device):
    _, k, v, log_gates = inputs = LOOPS["gated_linear"].inputs(35, torch.float32, device, heads=1)
    if case == "huge keys":
        k *= 1e25
        v *= 1e-25
        log_gates -= 2.3
    else:
        v[:, :, :12], log_gates[:, :, :10] = 0, 14.0
    assert_loop_matches(LOOPS["gated_linear"].function, inputs, lambda space: [moved(space, case)])


def partly_rotated(x):
    a, b, rest = x.split([3, 3, x.shape[-1] - 6], -1)
    return torch.cat([0.6 * a - 0.8 * b, 0.8 * a + 0.6 * b, rest / 2], -1)


def rotated_keys(q, unit_k, v, beta, memory):
    q, k, state, outputs = partly_rotated(q), partly_rotated(unit_k), memory, []
    for t in range(q.shape[2]):
        k_t = k[:, :, t, :, None]
        state = state + beta[:, :, t, None, None] * k_t * (v[:, :, t, None] - k_t.mT @ state)
        outputs.append(q[:, :, t, None] @ state)
    return torch.cat(outputs, 2)


def difference_of_two_states(q, k, v, gate, gates, memory):
    slow, fast, outputs = memory, torch.zeros_like(memory), []
    for t in range(q.shape[2]):
        update = k[:, :, t, :, None] * v[:, :, t, None]
        slow, fast = gate[:, :, t, None, None] * slow + update, gates[:, :, t, :, None] * fast + update
        outputs.append(q[:, :, t, None] @ (slow - 0.5 * fast + update))
    return torch.cat(outputs, 2)


def trapezoid_rule(q, k, v, gate, beta, memory):
    state, previous, outputs = memory, torch.zeros_like(memory), []
    for t in range(q.shape[2]):
        update, weight = k[:, :, t, :, None] * v[:, :, t, None], beta[:, :, t, None, None]
        state, previous = gate[:, :, t, None, None] * (state + (1 - weight) * previous) + weight * update, update
        outputs.append(q[:, :, t, None] @ state)
    return torch.cat(outputs, 2), previous


def shifted_keys(q, k, v, bonus, memory):
    state, last, before_last, outputs = memory, bonus[None] * 1, bonus[None] * 2, []
    for t in range(q.shape[2]):
        state = 0.9 * state + (k[:, :, t] + last - before_last)[..., None] * v[:, :, t, None]
        before_last, last = last, k[:, :, t].tanh()
        outputs.append(q[:, :, t, None] @ state)
    return torch.cat(outputs, 2), last, before_last


def tiled_groups(unit_k3, k, v, memory):
    q, state, outputs = unit_k3.transpose(2, 3).flatten(1, 2), memory, []
    for t in range(k.shape[2]):
        state = 0.9 * state + k[:, :, t, :, None] * v[:, :, t, None]
        outputs.append(q[:, :, t, None] @ state.repeat(1, 3, 1, 1))
    return torch.cat(outputs, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [rotated_keys, difference_of_two_states, trapezoid_rule, shifted_keys, tiled_groups]
)
def test_indirect_spellings_read_each_state_once(function, device):
    inputs = draw_inputs(function, 20, device=device)
    states = Chunked(space_of(function, inputs).form, Arithmetic(False, False, False)).form.states
    assert {len(state.reads) for state in states} == {1}
    assert_loop_matches(function, inputs, lambda space: [moved(space, function.__name__)])
