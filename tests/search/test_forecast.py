import math
import random
from types import SimpleNamespace

import pytest

from torch_kband.kernel.plan import Kernel
from torch_kband.measure.protocol import Trial
from torch_kband.search.attempt import Attempt
from torch_kband.search.built_in import BuiltIn
from torch_kband.search.families import Written
from torch_kband.search.forecast import forecast
from torch_kband.search.strategies import STRATEGIES


def test_the_effect_of_a_field_carries_to_other_settings():
    tried = [{"rows": rows, "swap": swap} for rows in (16, 32) for swap in (False, True)]
    untried = [{"rows": 64, "swap": False}, {"rows": 64, "swap": True}]
    plain, swapped = forecast(tried, [2.0, 1.1, 1.9, 1.0], untried)
    assert swapped < plain


def test_no_limit_is_next_to_the_largest():
    tried = [{"registers": 128}, {"registers": 168}]
    unlimited, smallest = forecast(tried, [3.0, 1.0], [{"registers": None}, {"registers": 96}])
    assert unlimited < smallest


@pytest.mark.parametrize("seed", range(20))
def test_forecasts_are_finite_and_scale_with_the_times(seed):
    rng = random.Random(seed)
    fields = {"a": (1, 2, 4), "b": (False, True), "c": (None, 128), "d": (-1, 0, 1), "e": ("streamed",)}
    kept = rng.sample(sorted(fields), rng.randint(0, 5))
    settings = [{name: rng.choice(fields[name]) for name in kept} for _ in range(rng.randint(3, 40))]
    times = [10 ** rng.uniform(-6, 4) for _ in settings[2:]]
    hopes = forecast(settings[2:], times, settings[:2])
    assert all(0 < hope < math.inf for hope in hopes)
    assert forecast(settings[2:], [7 * time for time in times], settings[:2]) == pytest.approx([7 * h for h in hopes])


def test_the_knobs_of_a_written_kernel_follow_their_forecasts():
    template = SimpleNamespace(text="", knobs={"A": (2, 1, 4), "B": (2, 1, 4)})
    template.kernel = lambda values=None: Kernel(repr(values), ())
    family, proposer = Written(template, "mine", None), BuiltIn(random.Random(0))
    history = []
    for a, b, milliseconds in ((2, 2, 1.0), (1, 1, 3.0), (4, 1, 1.1), (1, 4, 3.0)):
        candidate = proposer.first_new(family, [family.from_dict({"A": a, "B": b})])
        history.append(Attempt(candidate, Trial(None, 0.0, milliseconds)))
    proposer.study(history)
    assert {name for name in STRATEGIES if proposer.outlook(history[0], name)} == {"tiling", "vectorization"}
    hopes, moves = [], []
    while hope := proposer.outlook(history[0], "tiling"):
        hopes.append(hope)
        moves.append(proposer.improve(history[0], "tiling"))
    assert hopes == sorted(hopes)
    assert dict(moves[0].setting)["A"] == 4
