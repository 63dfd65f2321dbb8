"""Kernels for recurrences that are written with cumsum and its like."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_kernels_match, assert_matches, followed_by_nan, kernel_results
from tests.loop_checks import first_guesses, short_chunks, slow_except
from tests.running_formulas import RUNNING, WITH_DECAY, draw_inputs, positions, random_running, read_of_outer_products
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.lift.running import lift_running
from torch_kband.lower.derive import derive
from torch_kband.region.trace import trace_region


def assert_eagers_values(function, inputs, schedules=short_chunks):
    expected = function(*(x.double() for x in inputs))
    assert_kernels_match(function, [followed_by_nan(x) for x in inputs], schedules, expected)


def decays(function, inputs):
    """Whether some carry is changed before its term joins it."""
    form = lift_running(trace_region(function, inputs))
    first_readers = (
        next(node for node in carry.update.walk() if carry.before in node.children) for carry in form.carries
    )
    return any(node is not carry.update and node.name != "maximum" for node, carry in zip(first_readers, form.carries))


@pytest.mark.parametrize("name", slow_except(RUNNING, "mean", "log_space_unit_with_a_start", "moving_average"))
def test_every_lowering_gives_eagers_values(name, device):
    assert_eagers_values(RUNNING[name], draw_inputs(RUNNING[name], device=device))


@pytest.mark.parametrize("name", RUNNING)
def test_growth_that_is_undone_becomes_a_decay(name):
    assert decays(RUNNING[name], draw_inputs(RUNNING[name])) == (name in WITH_DECAY)


@pytest.mark.parametrize("seed", slow_except(range(16), 0))
def test_a_random_formula_gives_eagers_values(seed):
    function = random_running(seed)
    assert_eagers_values(function, draw_inputs(function, length=11 + seed % 3))


@pytest.mark.slow
def test_a_read_of_decayed_outer_products_is_chunked(device):
    inputs = draw_inputs(read_of_outer_products, 37, device=device, batch=1, width=16)
    assert derive(trace_region(read_of_outer_products, inputs)).starts()[0].lowering == "chunked"
    assert_eagers_values(read_of_outer_products, inputs, lambda space: short_chunks(space)[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(dtype, device):
    function = RUNNING["log_space_unit"]
    assert_eagers_values(function, draw_inputs(function, dtype=dtype, device=device))


def unfused(x):
    return x.logcumsumexp(1), x.cumprod(1), x.cumsum(1), x.cummax(1).values


@pytest.mark.slow
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan, 0.0])
def test_special_values_are_eagers(value, device):
    [x] = draw_inputs(unfused, 12, device=device)
    x[0, :3], x[1, 5], x[1, 9, 0] = value, value, -math.inf
    for results in kernel_results(unfused, [x], short_chunks):
        torch.testing.assert_close(list(results), list(unfused(x)), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("gate", [-100.0, -math.inf])
@pytest.mark.parametrize("name", ["product_form", "exponential_form"])
def test_a_reset_that_destroys_the_formula_gives_the_exact_value(name, gate):
    gates, first, second = inputs = draw_inputs(RUNNING[name], 12)
    gates[:, 4] = gate
    state, terms = (second[:, 0], first) if name == "product_form" else (0, second * first.exp())
    rows = [state := (gates[:, t] + 2).sigmoid() * state + terms[:, t] for t in range(12)]
    expected = torch.stack(rows, 1) * (1 if name == "product_form" else gates.tanh())
    assert_kernels_match(RUNNING[name], inputs, short_chunks, expected)


def test_a_quotient_of_totals_outlasts_a_long_gap():
    def average(k, v):
        weights = (k + 8 * positions(k)).exp()
        return (weights * v).cumsum(1) / weights.cumsum(1)

    k, v = draw_inputs(average, 24)
    k[:, 3:] = -math.inf
    assert_eagers_values(average, [k, v], lambda space: first_guesses(space)[:1])


@pytest.mark.slow
@pytest.mark.parametrize("total", [torch.cumsum, torch.logcumsumexp])
def test_steps_keep_terms_that_are_too_small_for_the_total(total):
    x = torch.full((1, 200, 1), 2.0**-25 if total is torch.cumsum else 64 - 13.0)
    x[:, 0] = 1 if total is torch.cumsum else 64
    stepped = lambda space: [replace(x, rows=4) for x in first_guesses(space) if x.lowering == "stepped"]  # noqa: E731
    [[result]] = kernel_results(lambda x: total(x, 1), [x], stepped)
    torch.testing.assert_close(result.double(), total(x.double(), 1), rtol=2.0**-22, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["standardised", "log_space_unit_with_a_start", "likelihood_of_a_ranking"])
def test_first_guesses_compile_for_an_h100(name):
    space = derive(trace_region(RUNNING[name], draw_inputs(RUNNING[name], 4096, width=64)))
    for schedule in first_guesses(space):
        launches = compile_kernel(space.build(schedule), space.region, cuda_target((9, 0)))
        assert max(launch.shared_bytes for launch in launches) <= 227 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mean", "likelihood_of_a_ranking", "log_space_unit", "drawdown"])
def test_a_long_sequence_stays_accurate(name):
    inputs = [x + 0.1 for x in draw_inputs(RUNNING[name], 65537, device="cuda", width=40)]
    expected = RUNNING[name](*(x.double() for x in inputs))
    for result in kernel_results(RUNNING[name], inputs, first_guesses):
        assert_matches(result, expected)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.cumsum(1).cumsum(2), "one axis"),
        (lambda x: x.cumsum(1) + x.flip(1).cumsum(1).flip(1), "one way"),
        (lambda x: x.cumsum(1) / x.cumsum(1)[:, -1:], "one way"),
        (lambda x: x.cumsum(1)[:, ::2] * 2, "one way"),
        (lambda x: x.cumsum(1).amax(1), "one way"),
        (lambda x: x.cummax(1).indices, "no rule"),
        (lambda x: x.long().cumsum(1), "may be large"),
        (lambda x: x.cumsum(1, dtype=torch.float64).float(), "float64"),
        (lambda x: F.relu(x[:, :1]).cumsum(1), "more than one step"),
        (lambda x: sum((x + n).cumsum(1) for n in range(17)), "more than 16"),
    ],
)
def test_what_is_no_recurrence_is_refused(function, words):
    with pytest.raises(Unsupported, match=words):
        lift_running(trace_region(function, [torch.randn(2, 6, 6)]))
