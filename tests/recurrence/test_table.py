"""Every lowering that applies, on the workloads, the table and random steps."""

import random
from dataclasses import replace

import pytest
import torch

from tests.loop_checks import (
    LOOPS,
    WORKLOADS,
    assert_loop_matches,
    chunked_if_any,
    first_guesses,
    short_chunks,
    slow_except,
    space_of,
)
from tests.random_recurrences import random_recurrence

WITH_FLOAT32_STATE = [*WORKLOADS, "mamba2_grouped", "delta_with_memory", "log_gated_sum", "slstm", "integrate_and_fire"]


def assert_gets(lowering, function, inputs):
    space = space_of(function, inputs)
    assert lowering in {start.lowering for start in space.starts()}, space.refusals


@pytest.mark.parametrize("name", slow_except(LOOPS, "gated_delta", "gated_unit", "independent_rnn", "biquad"))
def test_loop_in_float32(name, device):
    function, lowering = LOOPS[name]
    inputs = LOOPS[name].inputs(18, device=device, key=8, value=3)
    assert_loop_matches(function, inputs, short_chunks)
    assert_gets(lowering, function, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in [*WITH_FLOAT32_STATE, "householder_with_eye", "mlstm", "min_gru", "lstm"]]
    + [(name, torch.float16) for name in ("gated_linear", "channel_gated_delta", "stabilized_average")],
    ids=str,
)
def test_loop_in_16_bits(name, dtype, device):
    inputs = LOOPS[name].inputs(18, dtype, device, batch=2, heads=1, value=2)
    if name in WORKLOADS:  # as in the benchmark, where mixed products need them in float32
        names = LOOPS[name].function.__code__.co_varnames
        wide = ("log_gate", "log_gates", "beta", "bonus", "rate", "log_a")
        inputs = [x.float() if parameter in wide else x for parameter, x in zip(names, inputs)]
    assert_loop_matches(LOOPS[name].function, inputs, short_chunks)


@pytest.mark.parametrize("seed", slow_except(range(100), 0, 1, 3))
def test_random_step_under_a_random_schedule(seed, device):
    rng = random.Random(seed)

    def schedules(space):
        for start in first_guesses(space) if seed < 24 else chunked_if_any(space):
            choices = space.choices(start.lowering)
            flags = {field: rng.choice(values) for field, values in choices.items() if set(values) == {False, True}}
            sizes = {
                field: rng.choice(sorted(choices[field])[:2]) for field in ("rows", "segments") if field in choices
            }
            yield replace(start, **flags, **sizes)

    function, inputs, lowering = random_recurrence(seed, device)
    assert_loop_matches(function, inputs, schedules)
    assert_gets(lowering, function, inputs)
