"""The stepped and scanned lowerings, on loops that are built from one step."""

import math
import random
import re
from dataclasses import replace

import pytest
import torch

from tests.checks import assert_matches
from tests.steps import STEPS, Case
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.compiler import compile_kernel, cuda_target
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive

QUICK = ("shift_register", "automaton", "scalar_state")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in STEPS]


def first_guess(space, lowering):
    return next(start for start in space.starts() if start.lowering == lowering)


def short_blocks(space):
    """So that 11 steps hold whole blocks, a remainder and an empty segment."""
    stepped = first_guess(space, "stepped")
    yield replace(stepped, rows=4, unroll=True, values=32)
    yield replace(stepped, rows=1, unroll=False, values=1, hoist=False)
    if space.choices("stepped").keys() & {"unroll", "columns"}:
        yield replace(stepped, rows=2, unroll=False, values=16, columns=16)
    if "scanned" not in space.refusals:
        yield from (replace(first_guess(space, "scanned"), rows=4, segments=count) for count in (1, 4))


def check(case, inputs, schedules=short_blocks):
    region, truth = case.region(inputs), case.truth(inputs)
    space = derive(region)
    for schedule in schedules(space):
        results = Runner(space.build(schedule), region, inputs[0].device)(*inputs)
        for result, expected in zip(results, truth, strict=True):
            if expected.is_floating_point():
                assert_matches(result, expected, region.precision)
            else:
                assert torch.equal(result, expected), schedule
    return space


@pytest.mark.parametrize("name", NAMES)
def test_step(name, device):
    space = check(STEPS[name], STEPS[name].inputs(11, device=device))
    assert ("scanned" not in space.refusals) == STEPS[name].scans, space.refusals


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", "read_out", "gru"])
def test_16_bit_inputs_with_time_innermost(name, device):
    inputs = STEPS[name].inputs(9, torch.bfloat16, device)
    check(STEPS[name], [x.movedim(0, -1).contiguous().movedim(-1, 0) if len(x) == 9 else x for x in inputs])


@pytest.mark.parametrize("gate", [0.0, -1.0, 1e20])
def test_hard_gates(gate, device):
    case = Case(lambda h, a, x: (a * h + x,) * 2, [(2,)], [(2,), (2,)], [], True)
    h, a, x = case.inputs(11, device=device)
    a[2:8] = gate
    if gate > 1:  # together they overflow, but the state is 0 until they have passed
        h[:], x[:8] = 0, 0
    check(case, [h, a, x])


def test_a_reset_clears_nan(device):
    h, x, weight, reset = STEPS["blended_with_resets"].inputs(11, device=device)
    h[0], x[1, 1], reset[:] = math.nan, math.nan, False
    reset[6] = True
    check(STEPS["blended_with_resets"], [h, x, weight, reset])


def test_a_large_state_is_refused():
    case = Case(lambda h, x: (h / h.sum() + x,), [(300, 300)], [(300, 300)], [], False)
    with pytest.raises(Unsupported, match="the limit is 32768"):
        derive(case.region(case.inputs(2)))


def test_offsets_within_a_block_are_wide_where_they_must_be():
    inputs = [torch.empty(shape, device="meta") for shape in ((2**28,), (128, 2**28))]
    space = derive(Case(lambda h, x: (h + x,) * 2, [()], [()], [], True).region(inputs))
    for lowering in ("stepped", "scanned"):
        source = space.build(first_guess(space, lowering)).source
        assert re.search(r"step(_int64|\.to\(tl\.int64\)) \* in1_stride0", source)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_random_schedule(seed, device):
    rng, case = random.Random(seed), list(STEPS.values())[seed]

    def schedules(space):
        for lowering in sorted({start.lowering for start in space.starts()} - {"chunked"}):
            choices = {field: rng.choice(values[:4]) for field, values in space.choices(lowering).items()}
            yield replace(first_guess(space, lowering), **choices)

    check(case, case.inputs(rng.choice([2, 3, 9, 17]), device=device), schedules)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blended_with_resets", "rotation", "plate", "automaton", "chosen_entry"])
def test_compiles_for_hopper(name):
    region = STEPS[name].region(STEPS[name].inputs(11))
    space = derive(region)
    for schedule in short_blocks(space):
        launches = compile_kernel(space.build(schedule), region, cuda_target((9, 0)))
        assert max(launch.shared_bytes for launch in launches) <= 227 * 1024


@pytest.mark.slow
def test_inputs_are_copied_ahead_and_a_step_stays_in_its_thread():
    inputs = [torch.empty(4, 2048, device="meta"), *torch.empty(2, 4096, 4, 2048, dtype=torch.bfloat16, device="meta")]
    region = STEPS["gated"].region(inputs)
    space = derive(region)
    [launch] = compile_kernel(space.build(first_guess(space, "stepped")), region, cuda_target((9, 0)))
    assert "cp.async" in launch.ptx and "shfl" not in launch.ptx and "st.shared" not in launch.ptx
    assert launch.spills == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gated", "triangle", "gru", "ring"])
def test_first_guesses_on_a_long_loop(name):
    check(STEPS[name], STEPS[name].inputs(301, device="cuda"), lambda space: space.starts()[:4])
