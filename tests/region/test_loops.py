"""Running, unrolling, listing, storing and resizing regions with a loop."""

import json
import random
from dataclasses import replace

import pytest
import torch

from tests.region.loop_parts import LOOPS, loop_and_inputs
from tests.region.test_stored import places
from torch_kband.region.graph import Loop, Ref, Region
from torch_kband.region.listing import listing
from torch_kband.region.resize import resized
from torch_kband.region.restatement import trace_restatement
from torch_kband.region.run import as_module, run
from torch_kband.region.stored import from_json, to_json
from torch_kband.region.trace import Untraceable

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", LOOPS)
def test_every_form_computes_what_the_python_loop_does(name):
    region, inputs = loop_and_inputs(name)
    scope, stored = {}, from_json(json.loads(json.dumps(to_json(region), allow_nan=False, sort_keys=True)))
    exec(listing(region), scope)
    assert stored == region
    for results in (run(region, inputs), as_module(region, CPU)(*inputs), scope["region"](*inputs)):
        torch.testing.assert_close(list(results), LOOPS[name](*inputs))


def test_the_listing_shows_a_for_loop():
    assert listing(loop_and_inputs("network")[0]).splitlines()[9:] == [
        "    state1 = t0  # float32[2, 4]",
        "    rows2 = []  # of float32[2, 4]",
        "    for t in range(9):",
        "        t3 = state1 @ in1  # float32[2, 4]",
        "        t4 = t3 + in0[t]  # float32[2, 4]",
        "        t5 = t4.tanh()  # float32[2, 4]",
        "        rows2.append(t5)",
        "        state1 = t5",
        "    rows2 = torch.stack(rows2)  # float32[9, 2, 4]",
        "    return (state1, rows2)",
    ]


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(("length", "width"), [(9, 4), (8, 8), (4, 8)])
def test_only_time_is_resized_even_where_other_sizes_equal_it(name, length, width):
    other = resized(loop_and_inputs(name, length, width)[0], {length: 13}, CPU)
    expected, inputs = loop_and_inputs(name, 13, width)
    assert (other.inputs, other.output_specs) == (expected.inputs, expected.output_specs)
    torch.testing.assert_close(run(other, inputs), LOOPS[name](*inputs))


def test_a_step_that_reads_a_whole_sequence_is_not_resized():
    parts = replace(
        LOOPS["spikes"], before=lambda x: ([x[0]], [x], [x]), step=lambda s, x, whole: (s + x * whole.sum(0),)
    )
    assert resized(parts.region(parts.inputs()), {9: 13}, CPU) is None


def test_a_loop_is_not_restated():
    with pytest.raises(Untraceable, match="loop cannot be restated"):
        trace_restatement("def restated(in0): return in0[0], in0", loop_and_inputs("spikes")[0], CPU)


def with_loop(region, **changes):
    steps = tuple(replace(step.loop, **changes).step if step.loop else step for step in region.steps)
    return to_json(replace(region, steps=steps))


def test_a_stored_loop_is_flat_fits_its_body_and_names_only_functional_operators():
    region = loop_and_inputs("spikes")[0]
    [loop] = region.loops
    nested = Region(region.inputs, (Loop(region, (), (), (Ref(0),), 2).step,), (Ref(1),))
    mutating = replace(loop.body, steps=(replace(loop.body.steps[0], name="mul_"), *loop.body.steps[1:]))
    for data, reason in [
        (to_json(nested), "holds another loop"),
        (with_loop(region, body=mutating), "not a functional ATen operator"),
        (with_loop(region, length=10), "cannot take 10 steps"),
        (with_loop(region, length=2**40, sequences=(), shared=loop.carries), "cannot take"),
        (with_loop(region, shared=loop.carries), "does not fit"),
        (with_loop(region, carries=(Ref(99),)), "used before it is made"),
    ]:
        with pytest.raises(ValueError, match=reason):
            from_json(data)


def test_any_damage_to_a_stored_loop_is_a_value_error():
    region, rng = loop_and_inputs("spikes")[0], random.Random(0)
    for _ in range(300):
        data = to_json(region)
        holder, key = rng.choice(list(places(data)))
        holder[key] = rng.choice([-7, "load", 0.25, {"dtype": "nn"}, [[[]]], {"float": "x"}])
        with pytest.raises(ValueError, match="not a stored region"):
            from_json(data)
