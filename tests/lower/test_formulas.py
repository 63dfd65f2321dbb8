from dataclasses import replace

import pytest
import torch

from benchmarks import workloads
from tests.checks import assert_kernels_match, small_tiles, split_in_time
from tests.formulas import FORMULAS, draw_inputs
from tests.loop_checks import slow_except
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.trace import trace_region


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_gets_its_lowering(name):
    function, lowering = FORMULAS[name]
    assert PairwiseSpace(trace_region(function, draw_inputs(function))).starts()[0].lowering == lowering


@pytest.mark.parametrize("name", slow_except(FORMULAS, *list(FORMULAS)[::6]))
def test_formula_in_float32(name, device):
    function, _ = FORMULAS[name]
    assert_kernels_match(function, draw_inputs(function, batch=1, device=device), small_tiles)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_in_16_bits(name, dtype, device):
    function, _ = FORMULAS[name]
    assert_kernels_match(function, draw_inputs(function, time=150, dtype=dtype, device=device))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, lowering) in FORMULAS.items() if lowering == "chunked"])
def test_time_split_over_programs(name, device):
    function, _ = FORMULAS[name]
    inputs = draw_inputs(function, batch=1, device=device)
    assert_kernels_match(function, inputs, split_in_time)


@pytest.mark.parametrize("name", workloads.ATTENTION)
@pytest.mark.slow
def test_every_choice_of_the_search_is_right(name, device):
    def one_move_each(space):
        for start in {start.lowering: start for start in space.starts()}.values():
            start = replace(start, rows=32, columns=32, warps=4, stages=2)
            flags = {field: True for field, values in space.choices(start.lowering).items() if values == (False, True)}
            yield replace(start, **flags, rows=16, segments=2)
            yield replace(start, **dict.fromkeys(flags, False), columns=16)

    function = workloads.ATTENTION[name]
    assert_kernels_match(function, workloads.make_inputs(function, 1, 2, 50, 16, torch.bfloat16, device), one_move_each)
