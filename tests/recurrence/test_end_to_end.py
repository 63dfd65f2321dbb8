"""Token loops through `torch.compile`, unrolled by Dynamo and marked as ops."""

import math

import pytest
import torch

import torch_kband
from benchmarks.reference import in_float64
from tests.checks import assert_matches, compiled, followed_by_nan, statuses
from tests.loop_checks import LOOPS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kband_here")]


@pytest.fixture
def kband_here(request, device):
    request.getfixturevalue("on_gpu" if device == "cuda" else "interpreted")


def assert_replaced_and_right(function, plain, inputs):
    assert [status for status, _ in statuses(function, *inputs)] == ["replaced"]
    result, eager = compiled(function)(*inputs), plain(*inputs)
    assert_matches(result, in_float64(plain, inputs))
    for ours, theirs in zip(result, eager) if isinstance(eager, tuple) else [(result, eager)]:
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())


@pytest.mark.parametrize("name", ["delta_values_first", "gated_unit", "saturated_pid"])
def test_an_unrolled_loop_is_replaced(name, device):
    function = LOOPS[name].function
    assert_replaced_and_right(function, function, LOOPS[name].inputs(20, device=device, batch=2, heads=1))


@pytest.mark.parametrize("name", ["mamba2_grouped", "discounted_returns", "holt_winters", "adam"])
def test_a_marked_loop_is_replaced(name, device):
    function = LOOPS[name].function
    assert_replaced_and_right(torch_kband.op(function), function, LOOPS[name].inputs(20, device=device, heads=1))


@pytest.mark.parametrize("length", [0, 1, 2])
@pytest.mark.parametrize("name", ["delta_with_memory", "log_gated_sum"])
def test_the_shortest_lengths(name, length, device):
    function = LOOPS[name].function
    inputs = [followed_by_nan(x) for x in LOOPS[name].inputs(length, device=device, heads=1)]
    assert_matches(compiled(torch_kband.op(function))(*inputs), in_float64(function, inputs))


def test_no_steps_to_stack_is_the_error_that_eager_raises(device):
    with pytest.raises(RuntimeError, match="non-empty"):
        compiled(torch_kband.op(LOOPS["min_gru"].function))(*LOOPS["min_gru"].inputs(0, device=device))


def test_extreme_gates_after_compiling_on_zeros(device):
    entry = LOOPS["channel_gates_with_memory"]
    inputs, marked = entry.inputs(70, device=device, heads=1), torch_kband.op(entry.function)
    zeros, fast = [torch.zeros_like(x) for x in inputs], compiled(marked)
    assert [status for status, _ in statuses(marked, *zeros)] == ["replaced"]
    assert_matches(fast(*zeros), entry.function(*zeros))
    for steps, log_gate in [(slice(None), -20.0), (slice(None), -1e-4), (30, -1e30), (64, -math.inf)]:
        inputs[3][:, :, steps] = log_gate
        assert_matches(fast(*inputs), in_float64(entry.function, inputs))


def _decayed_sum(x, decay, special):
    h, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = special(t, decay[:, t] * h + x[:, t], x)
        outputs.append(h)
    return torch.stack(outputs, 1)


NEARLY_REGULAR = {
    "a reset every 64 steps": lambda t, h, x: torch.zeros_like(h) if t % 64 == 63 else h,
    "a factor every 64 steps": lambda t, h, x: h * (0.0 if t % 64 == 63 else 1.0),
    "a special first step": lambda t, h, x: h.tanh() if t == 0 else h,
    "a special last step": lambda t, h, x: -h if t == x.shape[1] - 1 else h,
    "another step from 50 on": lambda t, h, x: h.sin() if t >= 50 else h.tanh(),
    "a window that starts to move": lambda t, h, x: h - 0.5 * x[:, max(t - 40, 0)],
    "a table of numbers": lambda t, h, x: h + math.cos(0.7 * t),
    "another step in long inputs": lambda t, h, x: h / (2 if x.shape[1] > 64 else 1),
}


@pytest.mark.parametrize("special", NEARLY_REGULAR)
def test_a_nearly_regular_loop_is_right_at_a_later_length(special, device):
    rule = NEARLY_REGULAR[special]

    def function(x, decay):
        return _decayed_sum(x, decay, rule)

    fast = compiled(torch_kband.op(function))
    for length in (12, 70):
        inputs = LOOPS["channels_first_gates"].inputs(length, device=device)
        assert_matches(fast(*inputs), in_float64(function, inputs))
