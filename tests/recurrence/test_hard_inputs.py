"""Inputs on which kernels for recurrences are known to go wrong."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.reference import in_float64
from tests.checks import assert_matches, followed_by_nan
from tests.loop_checks import LOOPS, assert_loop_matches, chunked_if_any, first_guesses, loop_results, stretched_space
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.runner import Runner

pytestmark = pytest.mark.slow

LOG_GATED = [
    "gated_linear",
    "gated_delta",
    "channel_gated_delta",
    "bonus_decay",
    "diagonal_plus_low_rank",
    "log_gated_sum",
]
PLAIN_GATED = ["plain_gates_in_place", "delta_values_first", "rank_two_transition", "channels_first_gates"]
WITH_STATE = ["delta_with_memory", "channel_gates_with_memory", "log_gated_sum"]


def draw(name, length, device, dtype=torch.float32, heads=1, **sizes):
    """The inputs, and the gate among them with time first. Gates stay in float32."""
    inputs = list(LOOPS[name].inputs(length, torch.float32, device, heads=heads, **sizes))
    names, gate = list(inspect.signature(LOOPS[name].function).parameters), None
    for position, parameter in enumerate(names):
        if "gate" in parameter or "decay" in parameter:
            gate = inputs[position].movedim(1 if "decay" in parameter else 2, 0)
        elif parameter in ("q", "k", "v", "unit_k", "x"):
            inputs[position] = inputs[position].to(dtype)
    return inputs, gate


def check(name, inputs, schedules=chunked_if_any):
    assert_loop_matches(LOOPS[name].function, inputs, schedules)


@pytest.mark.parametrize("name", ["gated_linear", "delta_with_memory"])
def test_strided_matrix_inputs(name, device):
    q, _ = torch.randn(2, 3, 18, 32, device=device).chunk(2, -1)
    k = F.normalize(torch.randn(2, 1, 18, 16, device=device), dim=-1).expand(2, 3, 18, 16)
    v = torch.randn(2, 18, 3, 9, device=device)[..., 1:].transpose(1, 2)
    gates = F.logsigmoid(torch.randn(2, 18, 3, 16, device=device) + 3).transpose(1, 2)
    memory = torch.randn(3, 8, 16, device=device).mT.expand(2, 3, 16, 8)
    check(name, [q, k, v, gates] if name == "gated_linear" else [q, k, v, gates[..., 0], gates[..., 1].exp(), memory])


@pytest.mark.parametrize("name", ["gated_unit", "min_gru", "stabilized_average"])
def test_strided_vector_inputs(name, device):
    _, x = torch.randn(2, 65, 14, device=device).chunk(2, -1)
    step, rate = torch.randn(7, 65, 2, device=device).permute(2, 1, 0), torch.randn(14, device=device)[::2]
    check(name, [x, step, *{"gated_unit": [], "min_gru": [rate.expand(2, 7)], "stabilized_average": [rate]}[name]])


@pytest.mark.parametrize("length", [63, 65, 129])
@pytest.mark.parametrize("name", [*WITH_STATE, "looking_ahead", "reversed_with_residual", "independent_rnn"])
def test_ragged_lengths_read_nothing_past_the_end(name, length, device):
    check(name, [followed_by_nan(x) for x in draw(name, length, device)[0]])


@pytest.mark.parametrize(("key", "value"), [(8, 8), (48, 60), (100, 48), (256, 8), (8, 256)])
@pytest.mark.parametrize("name", ["channel_gates_with_memory", "delta_with_memory"])
def test_odd_widths(name, key, value, device):
    check(name, [followed_by_nan(x) for x in draw(name, 11, device, torch.bfloat16, key=key, value=value)[0]])


@pytest.mark.parametrize(
    ("name", "width"),
    [("selective_scan", 1), ("selective_scan", 33), ("normalised_lms", 1), ("normalised_lms", 257), ("min_gru", 100)],
)
def test_odd_channel_counts(name, width, device):
    check(name, [followed_by_nan(x) for x in draw(name, 11, device, width=width)[0]])


@pytest.mark.parametrize("name", ["bonus_decay", "fixed_decay_time_second", "min_gru"])
def test_equal_sizes(name, device):
    check(name, draw(name, 8, device, batch=8, heads=8, key=8, value=8, width=8)[0])


@pytest.mark.parametrize("log_gate", [-1.4, -20.0, -1e-4, 0.05])
@pytest.mark.parametrize("name", LOG_GATED)
def test_strong_weak_and_negative_decay(name, log_gate, device):
    inputs, gate = draw(name, 140, device, torch.bfloat16)
    gate.fill_(log_gate)
    check(name, inputs)


@pytest.mark.parametrize("name", [name for name in LOG_GATED if name != "gated_delta"])
def test_strong_and_weak_channels_side_by_side(name, device):
    inputs, gate = draw(name, 70, device)
    gate.copy_(-torch.logspace(-4, math.log10(90), gate.shape[-1], device=device))
    check(name, inputs)


@pytest.mark.parametrize("name", LOG_GATED)
def test_a_deep_gate_leaves_the_mild_ones_after_it_exact(name, device):
    """A float32 running sum that has passed -3000 has lost the digits of later gates."""
    inputs, gate = draw(name, 70, device)
    gate[3] = -3000.3
    check(name, inputs)


@pytest.mark.parametrize("reset", [-1e30, -math.inf])
@pytest.mark.parametrize("name", LOG_GATED)
def test_a_log_gate_that_resets(name, reset, device):
    inputs, gate = draw(name, 140, device, torch.bfloat16)
    gate[[0, 37, 63, 128]] = reset
    gate[100, ..., ::2] = reset
    check(name, inputs)


@pytest.mark.parametrize("value", [0.0, -0.9, 1e-30, 1.5])
@pytest.mark.parametrize("name", PLAIN_GATED)
def test_plain_gates_of_any_value(name, value, device):
    inputs, gate = draw(name, 70, device)
    gate[[0, 20, 21, 63, 64]] = value
    gate[40, ..., ::2] = value
    check(name, inputs)


@pytest.mark.parametrize("name", PLAIN_GATED)
def test_gates_of_random_sign(name, device):
    inputs, gate = draw(name, 70, device)
    gate *= torch.randn_like(gate).sign()
    check(name, inputs)


def test_the_same_key_at_every_step(device):
    """The triangle that a chunk must invert is then full of ones."""
    (q, k, v, beta), _ = draw("delta_rule", 70, device)
    check("delta_rule", [q, k[:, :, :1].expand_as(k).contiguous(), v, torch.ones_like(beta)])


@pytest.mark.parametrize("name", WITH_STATE)
def test_sixteen_steps_against_eight_and_eight(name, device):
    function, (*sequences, state) = LOOPS[name].function, draw(name, 16, device, key=8, value=3)[0]
    axis = 1 if name == "log_gated_sum" else 2
    early, late = zip(*(x.chunk(2, axis) for x in sequences))
    for schedule, (first, middle) in loop_results(function, [*early, state]).items():
        second, last = loop_results(function, [*late, middle])[schedule]
        assert_matches([torch.cat([first, second], axis), last], in_float64(function, [*sequences, state]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_a_counter_that_may_wrap_is_refused(dtype):
    def timer(x):
        count, outputs = torch.zeros_like(x[0], dtype=dtype), []
        for x_t in x:
            count = count + 1
            outputs.append(count * x_t)
        return torch.stack(outputs)

    with pytest.raises(Unsupported, match="may overflow"):
        loop_results(timer, [torch.randn(12, 3)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_STATE)
def test_65537_steps(name):
    """These gates forget all within 400 steps, so a loop over a window's own past gives its truth."""
    function, axis, length = LOOPS[name].function, 1 if name == "log_gated_sum" else 2, 65_537
    *sequences, state = inputs = draw(name, length, "cuda", torch.bfloat16, heads=2, key=64, value=64)[0]
    space = stretched_space(function, draw(name, 37, "cuda", torch.bfloat16, heads=2, key=64, value=64)[0], length)
    windows = {
        start: in_float64(function, [*(x.narrow(axis, start, 600).cpu() for x in sequences), state.cpu()])
        for start in (0, 32_300, length - 600)
    }
    for schedule in first_guesses(space):
        output, last = Runner(space.build(schedule), space.region, "cuda")(*inputs)
        assert output.isfinite().all()
        for start, (truth, _) in windows.items():
            assert_matches(output.narrow(axis, start + 400, 200).cpu(), truth.narrow(axis, 400, 200), torch.bfloat16)
        assert_matches(last.cpu(), windows[length - 600][1], torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gated_linear", "gated_delta", "normalised_lms", "gated_unit"])
def test_more_than_65535_heads(name):
    sizes = {"batch": 300, "heads": 256} if name in LOG_GATED else {"batch": 76_800}
    check(
        name, draw(name, 12, "cuda", torch.bfloat16 if name in LOG_GATED else torch.float32, **sizes)[0], first_guesses
    )
