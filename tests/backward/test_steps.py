"""The stepped and scanned backward kernels, against autograd in float64."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests import running_formulas
from tests.checks import assert_matches, followed_by_nan
from tests.gradient_checks import assert_gradients_match, cotangents_for, gradient_of, true_gradients
from tests.loop_checks import LOOPS, slow_except
from tests.random_recurrences import random_recurrence
from tests.steps import STEPS, Case, small
from torch_kband.backend.loops.repeats import MIN_STEPS
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Load, Tensor
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.kernel.runner import Runner
from torch_kband.lift.faithful import faithful
from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.lower.backward import space as backward_space
from torch_kband.lower.backward.steps import stepped
from torch_kband.lower.derive import derive
from torch_kband.lower.frame import Frame
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.steps.stepped import block_steps
from torch_kband.lower.writer import KernelDraft
from torch_kband.region.graph import Gradient


@pytest.fixture(autouse=True)
def _short_blocks_without_tensor_cores(monkeypatch):
    monkeypatch.setattr(stepped, "block_steps", lambda walk: min(block_steps(walk), 4))  # long ones are slow to write
    lowerings = {name: make for name, make in backward_space.OF_RECURRENCES.items() if name != "chunked"}
    monkeypatch.setattr(backward_space, "OF_RECURRENCES", lowerings)


def shortened(schedule):
    """So that a short test has several blocks in a chunk, and several chunks in a segment."""
    assert schedule.lowering in ("stepped", "scanned")
    return replace(schedule, side_rows=min(schedule.side_rows, 2), columns=4)


def every_start(space):
    return list(map(shortened, space.starts()))


def the_first(space):
    return [shortened(space.starts()[0])]


def in_tiles(space):
    return [next(shortened(start) for start in space.starts() if not start.unroll)]


def assert_step_matches(case, length=5, schedules=the_first, device="cpu"):
    inputs = case.inputs(length, device=device)
    forward = case.region(inputs)
    floats = ([n for n, x in enumerate(xs) if x.dtype.is_floating_point] for xs in (inputs, forward.output_specs))
    gradient = Gradient(forward, *map(tuple, floats))
    space, cotangents = derive(gradient.region), cotangents_for(gradient, device)
    expected = true_gradients(lambda *xs: case.truth(xs), inputs, gradient, cotangents)
    for schedule in schedules(space):
        assert_matches(Runner(space.build(schedule), gradient.region, inputs[0].device)(*inputs, *cotangents), expected)


# The first two need a table of Python numbers as an input, and eager cannot differentiate the third.
_LEFT_OUT = ("driven_pendulum", "adam", "normalised_lms")
# These are enough for a last resort.
_MATRICES = ("gated_delta", "bonus_decay", "mamba2_grouped", "delta_product_of_two", "mlstm", "norm_inside_the_step")
_LOOPS = [*_MATRICES, *(name for name, x in LOOPS.items() if x.lowering != "chunked" and name not in _LEFT_OUT)]


@pytest.mark.parametrize("name", slow_except(_LOOPS, "min_gru", "independent_rnn", "heat_on_a_ring"))
def test_a_loop_has_the_gradients_of_eager(name):
    entry = LOOPS[name]
    inputs = entry.inputs(length=13 if name in ("holt_winters", "biquad") else 11, heads=1, key=5, value=3)
    assert_gradients_match(entry.function, inputs, in_tiles if inputs[0].dim() == 4 else the_first)


@pytest.mark.parametrize("name", slow_except(STEPS, "gated", "shift_register"))
def test_every_way_to_read_a_state_is_undone(name):
    assert_step_matches(STEPS[name])


def _allocation(used, x):
    free = (1 - used.sigmoid()) * (x > -0.5)
    return 0.5 * used + free.cumprod(1) + x.flip(1).cumprod(1).flip(1).tanh(), used


def _wide_ring(h, x):
    return (h.roll(3, 1) / 2 + F.pad(h[:, 2:], (0, 2)) / 4 + h.flip(1) / 4).tanh() + x, h


def _wide_weights(h, x, weights):
    return ((h @ weights + x).tanh(),)


_MORE_STEPS = {
    "running_products": Case(_allocation, ((2, 19),), ((2, 19),), (), False),
    "wide_ring": Case(_wide_ring, ((1, 700),), ((1, 700),), (), False),
    "wide_weights": Case(_wide_weights, ((3, 200),), ((3, 200),), (small(200, 200),), False),
}


@pytest.mark.parametrize("name", slow_except(_MORE_STEPS, "running_products"))
def test_states_that_no_thread_holds_alone(name):
    assert_step_matches(_MORE_STEPS[name], 3, every_start)


def test_weights_whose_gradient_does_not_fit_on_chip_are_refused():
    with pytest.raises(Unsupported):
        assert_step_matches(Case(_wide_weights, ((2, 600),), ((2, 600),), (small(600, 600),), False), 2)


@pytest.mark.parametrize("seed", slow_except([0, 2, *range(1, 16, 2)], 1))
def test_random_recurrences(seed):
    drawn = random_recurrence(seed)
    assert_gradients_match(drawn.function, drawn.inputs, in_tiles if drawn.lowering == "chunked" else the_first)


@pytest.mark.parametrize("name", slow_except(running_formulas.RUNNING, "transmittance", "log_space_unit"))
def test_running_operations(name):
    function = running_formulas.RUNNING[name]
    assert_gradients_match(function, running_formulas.draw_inputs(function, 11, batch=1), the_first)


@pytest.mark.parametrize("seed", slow_except(range(6), 0))
def test_random_running_operations(seed):
    function = running_formulas.random_running(seed)
    assert_gradients_match(function, running_formulas.draw_inputs(function, 11, batch=1), the_first)


def _truncated(x, y):
    h, rows = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = torch.relu(0.5 * h + x[:, t]) * y[:, t] + h.detach() * y[:, t] / 2
        rows.append(h)
    return torch.stack(rows, 1)


def _half_detached(x, y):
    total = (y / 4).cumsum(1)
    return total.detach().exp() * (x * (-total).exp()).cumsum(1) + total + (x - total).cummax(1).values.detach()


_KINKS = {
    "ties": lambda x, y: x.cummax(1).values * y.cummin(1).values + x.logcumsumexp(1),
    "zero_factors": lambda x, y: x.cumprod(1) * y,
    "past_the_end": lambda x, y: (x.cumsum(1), ((y + 2) / (x + 2))[:, :-3].log1p().div(y[:, 3:] + 2).cumprod(1)),
    "no_number_past_the_end": lambda x, y: (x.cumsum(1), (y.abs() + 1 / (x + 2)[:, :1])[:, :-3].cumprod(1)),
    "detached_state": _truncated,
    "detached_growth": _half_detached,
}


@pytest.mark.parametrize("name", slow_except(_KINKS, "zero_factors"))
def test_ties_zeros_and_detached_values_have_the_slopes_of_eager(name):
    inputs = torch.randint(-1, 2, (2, 1, 11, 8), generator=torch.Generator().manual_seed(1)).float().unbind()
    assert_gradients_match(_KINKS[name], [x.clone() for x in inputs], the_first)


def _bounded_unit(x, decay, rate, h0):
    """At the zeros that lanes and steps past the end read, its values and slopes are not finite."""
    h, rows = h0.exp(), []
    for t in range(x.shape[1]):
        h = decay[:, t].sqrt() * h + (x[:, t] / decay[:, t] * rate).abs().log1p()
        rows.append(h.log())
    return torch.stack(rows, 1), h.square()


def _inputs(function, **sizes):
    return LOOPS["min_gru"]._replace(function=function).inputs(**sizes)


@pytest.mark.parametrize("length", slow_except([12, 13, 18], 13))
def test_every_division_of_time(length):
    def divisions(space):
        sizes = [(1, 1, 1, 2), (4, 4, 8, 4), (2, 8, 1, 2), (4, 4, 4, 8)]
        starts = list({(x.lowering, x.hoist, x.sink): x for x in space.starts()}.values())
        return [
            replace(start, rows=rows, columns=columns, side_rows=side, segments=min(start.segments**3, segments))
            for number, start in enumerate(starts)
            for rows, columns, side, segments in [sizes[(number + length) % 4]]
        ]

    assert_gradients_match(_bounded_unit, _inputs(_bounded_unit, length=length), divisions)


def assert_each_channel_matches(function, inputs, schedules):
    """Under strong decay a channel's gradients are too small to show beside the others."""
    gradient = gradient_of(function, inputs)
    space, cotangents = derive(gradient.region), cotangents_for(gradient)
    expected = true_gradients(function, inputs, gradient, cotangents)
    for schedule in schedules(space):
        results = Runner(space.build(schedule), gradient.region, inputs[0].device)(*inputs, *cotangents)
        assert_matches([x.unbind(-1) for x in results], [x.unbind(-1) for x in expected])


def _each_kind(space):
    return list({(x.lowering, x.hoist, x.sink): x for x in reversed(every_start(space))}.values())


@pytest.mark.parametrize("is_log", slow_except([True, False], True))
def test_strong_and_weak_decay_and_resets(is_log):
    def gated(x, gate, h):
        rows = []
        for t in range(x.shape[1]):
            h = (gate[:, t].exp() if is_log else gate[:, t]) * h + x[:, t]
            rows.append(h)
        return torch.stack(rows, 1), h

    x, gate = followed_by_nan(torch.randn(1, 13, 10)).chunk(2, -1)
    gate[:] = torch.tensor([-1.4, -20.0, -1e-4, -0.1, -0.1] if is_log else [-0.9, 1e-9, 1.0, 0.9, 1.5])
    gate[0, [3, 8], 3:] = torch.tensor([-1e30, -math.inf] if is_log else [0.0, -0.5])
    assert_each_channel_matches(gated, [x, gate, followed_by_nan(torch.randn(1, 5))], _each_kind)


@pytest.mark.slow
def test_keys_whose_exponentials_overflow():
    entry = LOOPS["stabilized_average"]
    x, step, rate = entry.inputs(11)
    assert_gradients_match(entry.function, [x, step + 100 * (torch.arange(11)[:, None] % 7 < 3), rate], _each_kind)


@pytest.mark.slow
def test_transposed_and_expanded_inputs_with_equal_sizes():
    x, step, h0 = torch.randn(11, 11, 11).mT, torch.randn(1, 11, 1), torch.randn(11)
    assert_gradients_match(LOOPS["min_gru"].function, [x, step.expand_as(x), h0.expand(11, 11)], the_first)


@pytest.mark.parametrize("length", [2, MIN_STEPS])
def test_the_shortest_loops(length):
    assert_step_matches(STEPS["gated"], length, _each_kind)


@pytest.mark.slow
def test_whole_blocks_in_sixteen_bits_are_right_and_compile(monkeypatch):
    def compiled_first(space):
        launches = compile_kernel(space.build(replace(*the_first(space), rows=2)), space.region, cuda_target((9, 0)))
        assert not any(launch.spills for launch in launches)
        return space.starts()[:1]

    monkeypatch.setattr(stepped, "block_steps", block_steps)
    entry = LOOPS["gated_unit"]
    assert_gradients_match(entry.function, entry.inputs(65, torch.bfloat16), compiled_first)


@pytest.mark.slow
@pytest.mark.parametrize(("wanted", "given"), [((0,), (1,)), ((3,), (0,)), ((2,), (0, 1))])
def test_some_gradients_from_some_results(wanted, given):
    assert_gradients_match(_bounded_unit, _inputs(_bounded_unit, length=11), the_first, wanted, given)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normalised_linear", "gated_delta"])
def test_programs_that_share_a_state_add_up_their_parts(name):
    inputs = LOOPS[name].inputs(length=11, heads=1, key=5, value=3)
    assert_gradients_match(LOOPS[name].function, inputs, lambda space: [replace(*in_tiles(space), values=2, rows=2)])


@pytest.mark.slow
def test_a_row_that_all_channels_read_is_summed_by_a_product():
    def selective(x, b, c):
        state, rows = x.new_zeros(1, x.shape[2], 16), []
        for t in range(x.shape[1]):
            state = x[:, t, :, None].sigmoid() * state + b[:, t, None]
            rows.append((state * c[:, t, None]).sum(-1))
        return torch.stack(rows, 1)

    def by_product(space):
        assert "tl.dot" in space.build(*the_first(space)).source
        return the_first(space)

    assert_gradients_match(
        selective, [torch.randn(1, 11, 20), torch.randn(1, 11, 16), torch.randn(1, 11, 16)], by_product
    )


def _stepped(function, inputs):
    gradient = gradient_of(function, inputs)
    form = lift_recurrence(faithful(gradient.forward, gradient.wanted))
    return gradient, stepped.SteppedBackward(form, backward_space.wiring_of(gradient), Arithmetic(False, False, False))


def test_the_frugal_schedule_keeps_few_states_and_no_shares():
    def shared_by_heads(x, b, c):
        state, rows = x.new_zeros(1, 4, 8, 16), []
        for t in range(x.shape[1]):
            state = 0.9 * state + x[:, t, :, :, None] * b[:, t, None, None]
            rows.append((state * c[:, t, None, None]).sum(-1))
        return torch.stack(rows, 1)

    _, lowering = _stepped(shared_by_heads, [torch.randn(1, 40, 4, 8), *torch.randn(2, 1, 40, 16)])
    draft = KernelDraft(lowering.arithmetic)
    lowering.write(draft, lowering.frugal())
    assert not any("share" in buffer.name for buffer in draft.buffers)
    assert lowering.frugal().columns == 32


def test_a_skipped_kernel_stores_nothing():
    inputs = _inputs(_bounded_unit, length=11)
    gradient, lowering = _stepped(_bounded_unit, inputs)
    flag = Load(Tensor("in0", gradient.region.inputs[0]), (Const(0),) * 3, torch.float32)
    draft = KernelDraft(lowering.arithmetic)
    lowering.write(draft, lowering.frugal(), lambda writer: writer.tiles("lt", Frame(writer, {})(flag), 9.0))
    for function in draft.functions:
        kinds = [type(statement).__name__ for statement in function.body.statements]
        assert set(kinds[: kinds.index("Exit")]) == {"Value"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["gated_unit", "independent_rnn", "gated_delta", "gru"])
def test_on_a_gpu(name, dtype, monkeypatch):
    monkeypatch.setattr(stepped, "block_steps", block_steps)
    inputs = LOOPS[name].inputs(150, dtype, "cuda", batch=2, key=64, value=64, width=48)
    assert_gradients_match(LOOPS[name].function, inputs)
