"""A twin, or the loop that stands for a tree of scans, must have the original's gradients too."""

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch.utils.checkpoint import checkpoint

from tests.backend.marked import decayed, sequence
from tests.backend.test_twins import closed_form
from tests.backend.training import assert_trains_like, loop_inputs, smooth
from tests.loop_checks import slow_except
from torch_kband import op


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming.clamp(-1, 1)


def half_the_gradient(x):
    return (x + x.detach()) / 2


TWINS = {
    "equal": (closed_form, decayed, "replaced"),
    "equally stopped": (
        lambda x: closed_form(half_the_gradient(x)),
        lambda x: decayed(half_the_gradient(x)),
        "replaced",
    ),
    "weaker": (closed_form, lambda x: decayed(half_the_gradient(x)), "the gradient of input 0"),
    "constant": (closed_form, lambda x: decayed(x.detach()), "in only one of the two"),
    "clipped": (lambda x: closed_form(Clipped.apply(x)), decayed, "the gradient of input 0"),
}


@pytest.mark.filterwarnings("ignore:kband")
@pytest.mark.parametrize("name", slow_except(TWINS, "weaker", "constant"))
def test_a_twin_with_a_loop(name, in_eager, monkeypatch):
    original, twin, outcome = TWINS[name]
    monkeypatch.delenv("KBAND_STRICT")
    assert_trains_like(in_eager.compile(op(original, same_as=twin)), original, [sequence(requires_grad=True)])
    in_eager.assert_outcomes(outcome)


@pytest.mark.filterwarnings("ignore:kband")
def test_a_twin_that_stops_one_inputs_gradient(in_eager, monkeypatch):
    monkeypatch.delenv("KBAND_STRICT")
    marked = op(smooth, same_as=lambda x, gate: smooth(x, gate.detach()))
    assert_trains_like(in_eager.compile(marked), smooth, loop_inputs())
    in_eager.assert_outcomes("from the original alone")


def test_a_twin_without_a_loop(in_eager):
    marked = op(lambda x: x.sin(), same_as=lambda x: half_the_gradient(x).sin())
    with pytest.warns(UserWarning, match="the gradient of input 0"):
        assert_trains_like(in_eager.compile(marked), torch.sin, [sequence(requires_grad=True)])


@pytest.mark.slow
def test_the_check_saves_nothing_into_a_checkpoint(in_eager):
    variant = in_eager.compile(op(closed_form, same_as=lambda x: decayed(x)))
    inputs = [sequence(requires_grad=True)]
    assert_trains_like(lambda x: checkpoint(variant, x, use_reentrant=False), closed_form, inputs)
    in_eager.assert_outcomes("replaced")


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "outcome"), [(torch.clone, "replaced"), (half_the_gradient, "or its gradient")])
def test_a_tree_of_scans(stop, outcome, in_eager):
    def combine(left, right):
        return left[0] * right[0], right[0] * stop(left[1]) + right[1]

    def function(x, gate):
        return associative_scan(combine, (gate, x), 1, combine_mode="generic")[1]

    ours = in_eager.compile(function)
    assert_trains_like(ours, torch.compile(function, backend="eager"), loop_inputs())
    in_eager.assert_outcomes(outcome)


@pytest.mark.slow
def test_a_scan_whose_first_state_needs_no_gradient(in_eager):
    def step(state, rows):
        state = rows[1] * state + rows[0]
        return state, state.clone()

    def function(x, gate):
        state, rows = scan(step, torch.zeros(2, 4), (x.transpose(0, 1), gate.transpose(0, 1)))
        return rows.transpose(0, 1), state

    assert_trains_like(in_eager.compile(function), smooth, loop_inputs())
    in_eager.assert_outcomes("replaced")
