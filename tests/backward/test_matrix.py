"""The chunked backward kernels of matrix states, under every move of the search and on every kind of gate."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.checks import TOLERANCE, assert_matches, followed_by_nan
from tests.gradient_checks import assert_gradients_match, cotangents_for, gradient_of, true_gradients
from tests.loop_checks import LOOPS, slow_except, space_of
from tests.recurrence import test_chunked as forward
from tests.recurrences import draw_inputs
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive
from torch_kband.lower.matrix.lowering import Chunked
from torch_kband.lower.precision import Arithmetic

# Autograd refuses the first, and the second holds a table of Python numbers.
LEFT_OUT = ("plain_gates_in_place", "mean_of_outer_products")
CHUNKED = [name for name in forward.CHUNKED if name not in LEFT_OUT]
WITH_SEVERAL_PROGRAMS = ("gated_linear", "gated_delta", "diagonal_plus_low_rank", "normalised_linear")
MOVES = ("apart", "two_trips", "transposed", "scan_by_dot", "exact_dots", "columns", "values")


def moved(seed, **fixed):
    def schedules(space):
        draw, choices = random.Random(seed), space.choices("chunked")
        moves = {name: draw.choice(choices[name]) for name in MOVES if name in choices}
        return [replace(space.starts()[0], **(moves | {"rows": 16, "segments": draw.choice((1, 1, 2, 4))} | fixed))]

    return schedules


def first_guess(space):
    return space.starts()[:1]


def narrowed(inputs, dtype, count=3):
    return [*(x.to(dtype) for x in inputs[:count]), *inputs[count:]]


def gradients_and_truth(function, inputs, schedules, last_resort=True):
    gradient = gradient_of(function, inputs)
    space, cotangents = derive(gradient.region), cotangents_for(gradient, inputs[0].device)
    kernel = space.build(*schedules(space))
    if not last_resort:
        end = [launch.function for launch in kernel.launches].index("judge")
        sums = [launch for launch in kernel.launches[end:] if "any_untrusted" not in launch.arguments]
        kernel = replace(kernel, launches=(*kernel.launches[:end], *sums))
    ours = Runner(kernel, gradient.region, inputs[0].device)(*inputs, *cotangents)
    return ours, true_gradients(function, inputs, gradient, cotangents)


def assert_chunks_match(function, inputs, schedules):
    """With no help from the stepped kernel."""
    assert_matches(*gradients_and_truth(function, inputs, schedules, last_resort=False), inputs[0].dtype)


@pytest.mark.parametrize("name", slow_except(CHUNKED, "delta_with_memory"))
def test_any_mix_of_moves(name, device):
    length, key, value = (35, 24, 20) if name in WITH_SEVERAL_PROGRAMS else (19, 12, 10)
    inputs = LOOPS[name].inputs(length, torch.float32, device, heads=1, key=key, value=value)
    assert_chunks_match(LOOPS[name].function, list(map(followed_by_nan, inputs)), moved(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        forward.rotated_keys,
        forward.difference_of_two_states,
        forward.trapezoid_rule,
        forward.shifted_keys,
        forward.tiled_groups,
        *(pytest.param(forward.loop(step), id=name) for name, (step, _) in forward.SPELLINGS.items()),
    ],
)
def test_indirect_spellings(function, device):
    assert_chunks_match(function, draw_inputs(function, 20, device=device, heads=1), moved(1))


def everything_gated(q, q2, unit_k, v, gate, beta, memory):
    """It reads before the decay, after it and after the write. Its gate may have a key axis."""
    state, outputs = memory, []
    for t in range(q.shape[2]):
        k_t, before = unit_k[:, :, t, :, None].float(), q2[:, :, t, None].float() @ state
        state = gate[:, :, t].reshape(*gate.shape[:2], -1, 1) * state
        state = state + beta[:, :, t, None, None] * k_t * (v[:, :, t, None] - k_t.mT @ state)
        outputs.append(q[:, :, t, None].float() @ state + before)
    return torch.cat(outputs, 2).to(v.dtype), state


def _with_resets(value):
    def change(gates):
        gates[:, :, [3, 16, 17, 26]] = value
        return gates

    return change


PLAIN_GATES = {
    "zero": _with_resets(0.0),
    "negative": _with_resets(-0.7),
    "tiny": _with_resets(1e-7),
    "all zero": torch.zeros_like,
    "all small": lambda gates: gates * 1e-9,
}


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("zero", ()),
        *(pytest.param(case, (), marks=pytest.mark.slow) for case in ("negative", "tiny", "all small")),
        *(pytest.param(case, (16,), marks=pytest.mark.slow) for case in ("zero", "negative", "all zero")),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_plain_gate_has_its_gradient_at_any_value(case, keys, device):
    dtype = random.Random(f"{case}{keys}").choice([torch.float32, torch.bfloat16])
    inputs = narrowed(draw_inputs(everything_gated, 29, device=device, heads=1), dtype, 4)
    inputs[4] = PLAIN_GATES[case](0.8 + torch.rand(1, 1, 29, *keys, device=device) / 5)
    assert_chunks_match(everything_gated, inputs, moved(case))


LOG_GATES = {
    "weak": lambda logs: logs / 100,
    "-1.4": lambda logs: logs - 1.4,
    "-20": lambda logs: logs - 20,
    "-1e30": _with_resets(-1e30),
    "-inf": _with_resets(-math.inf),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("gated_delta", case) for case in ("-20", "-1e30", "-inf")),
        *(("channel_gated_delta", case) for case in ("-1.4", "-20", "-1e30")),
        *(("bonus_decay", case) for case in ("weak", "-inf")),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_log_gates_of_any_strength(name, case, device):
    dtype = random.Random(name + case).choice([torch.float32, torch.bfloat16, torch.float16])
    inputs = narrowed(LOOPS[name].inputs(28, torch.float32, device, heads=1), dtype)
    inputs[3] = LOG_GATES[case](inputs[3])
    assert_chunks_match(LOOPS[name].function, inputs, moved(name + case))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated_delta", "gated_linear"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_tiny_gradient_of_one_strong_gate_is_right_beside_its_neighbours(name, device):
    inputs = narrowed(LOOPS[name].inputs(30, torch.float32, device, heads=1), torch.bfloat16)
    inputs[3][:, :, 7] = -25.0
    ours, truth = gradients_and_truth(LOOPS[name].function, inputs, moved(0), last_resort=False)
    assert (ours[3] - truth[3])[:, :, 7].norm() < 0.05 * truth[3][:, :, 7].norm()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", ["a key that repeats", "growing gates", "a masked NaN"])
def test_where_chunks_cannot_be_trusted_the_steps_are_taken_one_by_one(case, device):
    function = LOOPS["gated_delta"].function
    _, k, v, log_gate, beta = inputs = LOOPS["gated_delta"].inputs(20, torch.float32, device, heads=1)
    wanted = (0, 1, 2) if case == "a masked NaN" else None  # eager gives the gate at the reset 0 times NaN
    if case == "a key that repeats":
        k[:], log_gate[:], beta[:] = k[:, :, :1].clone(), 0.0, 2.0
    elif case == "growing gates":
        log_gate[:, :, 8:] = 0.3
    else:
        function, keep = forward.masked_loop(forward.MASKED["reset"]), torch.ones_like(beta, dtype=torch.bool)
        v[:, :, 5, 3], keep[:, :, 9] = math.nan, False
        inputs = [*inputs[:3], torch.rand_like(k), keep]
    assert_gradients_match(function, inputs, moved(0, rows=32), wanted)


def normed_keys_and_a_squashed_state(q, k, v, log_gate, gate_v, memory, norm_weight):
    state, outputs = memory.tanh() * norm_weight, []
    for t in range(q.shape[2]):
        k_t = F.normalize(k[:, :, t], dim=-1)[..., None]
        state = log_gate[:, :, t, None, None].exp() * state
        state = state + k_t.detach() * (v[:, :, t, None].exp() - k_t.mT @ state) / 2
        outputs.append(q[:, :, t, None].sigmoid() @ state * gate_v[:, :, t, None])
    return torch.cat(outputs, 2), (state * norm_weight).sin()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_work_on_either_side_of_the_state(seed, device):
    function = normed_keys_and_a_squashed_state
    inputs = draw_inputs(function, 18, device=device, key=24, value=20)
    assert_chunks_match(function, inputs, moved(seed, columns=16 << seed % 2, segments=seed // 2 + 1))


@pytest.mark.slow
@pytest.mark.parametrize(("wanted", "given"), [((2,), (0,)), ((0, 3), (1,)), ((5,), (0, 1))])
def test_some_gradients_from_some_results(wanted, given, device):
    entry = LOOPS["delta_with_memory"]
    assert_gradients_match(entry.function, entry.inputs(20, device=device, heads=1), moved(0), wanted, given)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "key", "value"), [(9, 8, 8), (17, 130, 136)])
def test_few_steps_and_states_that_take_several_programs(length, key, value, device):
    entry = LOOPS["channel_gates_with_memory"]
    inputs = entry.inputs(length, device=device, heads=1, key=key, value=value)
    assert_chunks_match(entry.function, inputs, first_guess)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["channel_gated_delta", "diagonal_plus_low_rank"])
def test_under_weak_decay_bfloat16_stays_well_inside_the_tolerance(name, device):
    inputs = narrowed(LOOPS[name].inputs(96, torch.float32, device, heads=1, key=64, value=64), torch.bfloat16)
    inputs[3] /= 100
    for ours, truth in zip(*gradients_and_truth(LOOPS[name].function, inputs, first_guess, last_resort=False)):
        assert (ours - truth).norm() < 0.55 * TOLERANCE[torch.bfloat16] * truth.norm()


def normed_and_grouped(qt, kt, grouped_x, grouped_dt, grouped_rate):
    q, k = (x.repeat_interleave(2, dim=2).float() for x in (qt, kt))
    q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    gate, beta = torch.exp(-grouped_rate.exp() * F.softplus(grouped_dt - 2)), grouped_dt.sigmoid()
    state, outputs = k.new_zeros(k.shape[0], *k.shape[2:], grouped_x.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * gate[:, t, :, None, None]
        error = (grouped_x[:, t] - (state * k[:, t, :, :, None]).sum(2)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * error[:, :, None]
        outputs.append((state * q[:, t, :, :, None]).sum(2) / 4)
    return torch.stack(outputs, 1).to(qt.dtype)


@pytest.mark.slow
def test_the_norm_of_a_query_needs_no_second_reading(device):
    def schedules(space):
        schedule = replace(space.starts()[0], rows=16)
        assert "read" not in [launch.function for launch in space.build(schedule).launches]
        return [schedule]

    assert_chunks_match(normed_and_grouped, draw_inputs(normed_and_grouped, 19, device=device, heads=1), schedules)


def under_autocast(q, unit_k, v, log_gates, beta, memory):
    """Products see the keys and the state in bfloat16, and the other operations see them in float32."""
    state, outputs = memory, []
    with torch.autocast(q.device.type, torch.bfloat16):
        for t in range(q.shape[2]):
            k_t, state = unit_k[:, :, t, :, None], log_gates[:, :, t, :, None].exp() * state
            state = state + beta[:, :, t, None, None] * (k_t @ v[:, :, t, None] - k_t * (k_t.mT @ state))
            outputs.append(q[:, :, t, None] @ state)
    return torch.cat(outputs, 2), state.bfloat16()


def test_casts_hide_neither_the_state_nor_a_key(device):
    inputs = draw_inputs(under_autocast, 19, device=device, heads=1)
    [state] = Chunked(space_of(under_autocast, inputs).form, Arithmetic(True, False, False)).form.states
    assert [read.decayed for read in state.own_reads.values()] == [True] and len(state.writes) == 1
    assert_matches(*gradients_and_truth(under_autocast, inputs, first_guess, last_resort=False), torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
def test_the_walks_of_the_first_guess_fit_in_shared_memory(dim):
    entry = LOOPS["diagonal_plus_low_rank"]
    inputs = narrowed(entry.inputs(70, heads=1, key=dim, value=dim), torch.bfloat16)
    space = derive(gradient_of(entry.function, inputs).region)
    kernel = space.build(*first_guess(space))
    walks = replace(kernel, launches=tuple(launch for launch in kernel.launches if launch.function == "walks"))
    [compiled] = compile_kernel(walks, space.region, cuda_target((9, 0)))
    assert compiled.shared_bytes <= 227 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gated_delta", "channel_gated_delta"])
def test_the_first_guess_on_tensor_cores(name):
    inputs = narrowed(LOOPS[name].inputs(150, torch.float32, "cuda", key=64, value=64), torch.bfloat16)
    inputs[3][:, 1, 70:] -= 20
    assert_chunks_match(LOOPS[name].function, inputs, first_guess)


@pytest.mark.slow
def test_wide_keys_under_a_sum_are_guessed_whole_and_in_blocks():
    function = LOOPS["bonus_decay"].function
    inputs = draw_inputs(function, heads=1, key=80)

    def in_blocks(space):
        assert space.starts()[0].columns == 128
        return [start for start in space.starts() if (start.lowering, start.columns) == ("chunked", 64)][:1]

    assert_chunks_match(function, inputs, in_blocks)
