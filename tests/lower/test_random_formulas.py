import random
from dataclasses import replace

import pytest

from tests.checks import assert_kernels_match
from tests.random_formulas import random_formula


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 300))])
def test_random_formula_under_a_random_schedule(seed, device):
    rng = random.Random(seed)

    def schedules(space):
        for start in {start.lowering: start for start in space.starts()}.values():
            flags = {name: rng.random() < 0.5 for name in ("survey", "heads_first")}
            sizes = {"rows": rng.choice([16, 32, 64]), "columns": rng.choice([16, 32]), "segments": rng.choice([1, 2])}
            if start.lowering == "chunked":
                switches = sorted({"hoist", "transposed", "scan_by_dot"} & set(space.choices("chunked")))
                flags |= {name: rng.random() < 0.5 for name in switches}
                sizes["segments"] *= rng.choice([1, 3, 4])
            yield replace(start, **flags, **sizes, values=16, warps=4, stages=2)

    assert_kernels_match(*random_formula(seed, device), schedules)
