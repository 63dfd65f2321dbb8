import json
import random
from dataclasses import replace

import pytest

from tests.region.regions import NAMES, region_and_inputs
from torch_kband.region.graph import Ref
from torch_kband.region.stored import from_json, to_json


@pytest.mark.parametrize("name", NAMES)
def test_a_round_trip_through_strict_json_keeps_the_key(name):
    region, _ = region_and_inputs(name)
    assert from_json(json.loads(json.dumps(to_json(region), allow_nan=False, sort_keys=True))).key == region.key


@pytest.mark.parametrize(
    "operator",
    [
        *("add_.Tensor", "add.out", "rand_like.default", "from_file.default", "_print.default", "nothing.default"),
        *("__class__.__init__", "add.op", "add.", "_local_scalar_dense.default"),
    ],
)
def test_only_functional_operators_are_read(operator):
    region, _ = region_and_inputs("ranks")
    name, overload = operator.split(".")
    steps = (replace(region.steps[0], name=name, overload=overload), *region.steps[1:])
    with pytest.raises(ValueError, match="not a functional ATen operator"):
        from_json(to_json(replace(region, steps=steps)))


def test_a_tensor_is_made_before_it_is_used():
    region, _ = region_and_inputs("ranks")
    with pytest.raises(ValueError, match="used before it is made"):
        from_json(to_json(replace(region, outputs=(Ref(99),))))


def test_another_format_is_named():
    with pytest.raises(ValueError, match="format 2"):
        from_json(to_json(region_and_inputs("ranks")[0]) | {"format": 2})


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def test_any_damage_is_a_value_error():
    region, rng = region_and_inputs("odd_numbers")[0], random.Random(0)
    for junk in (None, [], "region", 3):
        with pytest.raises(ValueError):
            from_json(junk)
    for _ in range(300):
        data = to_json(region)
        holder, key = rng.choice(list(places(data)))
        if rng.random() < 0.3:
            del holder[key]
        else:
            holder[key] = rng.choice([-7, "load", 0.25, {"dtype": "nn"}, [[[]]], {"float": "x"}])
        with pytest.raises(ValueError, match="not a stored region"):
            from_json(data)
