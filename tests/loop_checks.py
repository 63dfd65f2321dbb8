"""Kernels derived from a whole Python loop, against that loop in float64."""

from dataclasses import replace
from functools import lru_cache

import pytest
import torch

from benchmarks.reference import in_float64
from benchmarks.workloads import RECURRENCE
from tests.checks import assert_matches
from tests.recurrences import RECURRENCES, Entry
from torch_kband.backend.loops.parts import Dataflow
from torch_kband.kernel.runner import Runner
from torch_kband.lower.derive import derive
from torch_kband.region.graph import TensorSpec
from torch_kband.region.resize import resized
from torch_kband.region.rolling import rolled
from torch_kband.region.run import run

_NOT_CHUNKED = {
    "selective_scan": "scanned",
    "gated_unit": "scanned",
    "stabilized_average": "stepped",
    "independent_rnn": "stepped",
}
WORKLOADS = {name: Entry(function, _NOT_CHUNKED.get(name, "chunked")) for name, function in RECURRENCE.items()}
LOOPS = WORKLOADS | RECURRENCES


def slow_except(values, *quick):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


@lru_cache(maxsize=16)
def _parts(function, specs, device):
    """What runs before the kernel, if anything, and the kernels for all the rest."""
    program = rolled(function, specs, [device] * len(specs))
    assert program.loops, "the loop was not recovered"
    flow = Dataflow(program)
    # A table of Python numbers that change with the step is an input of the kernel.
    numbers = [ref for ref, step in flow.maker.items() if program.steps[step].name == "tensor"]
    if not numbers:
        return None, derive(program)
    return flow.between(flow.inputs, numbers), derive(flow.between(flow.inputs + numbers, program.outputs))


def _parts_of(function, inputs):
    return _parts(function, tuple(map(TensorSpec.of, inputs)), inputs[0].device)


def space_of(function, inputs):
    return _parts_of(function, inputs)[1]


def stretched_space(function, inputs, length):
    """Without recording that many steps."""
    short = space_of(function, inputs)
    return derive(resized(short.region, short.stretched(length), torch.device("cpu")))


def first_guesses(space):
    """One for each lowering that applies."""
    return list({start.lowering: start for start in reversed(space.starts())}.values())


def chunked_if_any(space):
    """The interpreter takes 10 to 50 times as long over a matrix state in the other lowerings."""
    return [start for start in first_guesses(space) if start.lowering == "chunked"] or first_guesses(space)


def short_chunks(space):
    """The first guesses with their fewest rows, so that a short test still hands the state from chunk to chunk."""
    fewest = [min(space.choices(start.lowering).get("rows", [start.rows])) for start in first_guesses(space)]
    return [replace(start, rows=rows) for start, rows in zip(first_guesses(space), fewest)]


def loop_results(function, inputs, schedules=first_guesses):
    before, space = _parts_of(function, inputs)
    inputs = [*inputs, *(run(before, inputs) if before else ())]
    return {x: Runner(space.build(x), space.region, inputs[0].device)(*inputs) for x in schedules(space)}


def assert_loop_matches(function, inputs, schedules=first_guesses, expected=None):
    expected = in_float64(function, inputs) if expected is None else expected
    results = loop_results(function, inputs, schedules)
    assert results
    for schedule, result in results.items():
        try:
            assert_matches(result, expected, space_of(function, inputs).region.precision)
        except AssertionError as error:
            raise AssertionError(f"wrong under {schedule}") from error
