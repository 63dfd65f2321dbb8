import pytest

from tests.checks import assert_matches, compiled, statuses, truth_of
from tests.formulas import FORMULAS, draw_inputs


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_found_verified_and_replaced(name, interpreted):
    function, lowering = FORMULAS[name]
    inputs = draw_inputs(function)
    assert statuses(function, *inputs) == [("replaced", lowering)]
    assert_matches(compiled(function)(*inputs), truth_of(function, inputs))
