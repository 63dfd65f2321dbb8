"""The architecture page's example rule is all that a new operation needs."""

import re
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.checks import assert_matches, kernel_results, truth_of
from torch_kband.formula.errors import Unsupported
from torch_kband.lift import pointwise
from torch_kband.lift.call import RULES
from torch_kband.lower.schedule import Schedule
from torch_kband.search.strategies import STRATEGIES

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


def test_the_example_rule_gives_a_kernel():
    def attention(q, k, v):
        return ((q @ k.mT).sigmoid() / 2).atanh() @ v

    inputs = list(torch.randn(3, 2, 24, 16))
    with pytest.raises(Unsupported, match="atanh"):
        list(kernel_results(attention, inputs))
    (added,) = re.findall(r"(?ms)^```diff\n(.*?)^```", PAGE.read_text(encoding="utf-8"))
    with mock.patch.dict(RULES):
        exec(re.sub(r"(?m)^\+", "", added), dict(vars(pointwise)))
        first, *_ = kernel_results(attention, inputs)
    assert_matches(first, truth_of(attention, inputs))


def test_every_move_of_a_strategy_names_fields_of_a_schedule():
    moved = {name for strategy in STRATEGIES.values() for move in strategy.moves for name in move}
    assert moved == {field.name for field in fields(Schedule)} - {"lowering"}
