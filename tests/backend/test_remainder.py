"""What is left to Inductor must not be quadratic, or it would cost more than the kernel."""

import pytest
import torch

from benchmarks import workloads
from tests.checks import assert_matches, truth_of
from tests.formulas import FORMULAS, draw_inputs
from torch_kband.backend import dynamo, entry

LENGTH = 37


def _log_decay(log_gate):
    total, length = log_gate.cumsum(-1), log_gate.shape[-1]
    return (total[..., :, None] - total[..., None, :]).masked_fill(
        torch.ones(length, length).triu(1).bool(), -torch.inf
    )


def decay_over_its_sum(q, k, v, log_gate):
    decay = _log_decay(log_gate).exp()
    return (q @ k.mT * (decay / decay.sum(-1, keepdim=True).sqrt())) @ v


def stabilised_by_values(q, k, v, log_gate, logit):
    log_weight = _log_decay(log_gate) + logit[..., None, :]
    peak = log_weight.max(-1).values.clamp(min=-5)[..., None]
    return (torch.einsum("bhjd,bhid->bhij", k, q) * (log_weight - peak).exp()) @ v


def decay_over_its_column_sum(q, k, v, log_gate):
    decay = _log_decay(log_gate).exp()
    return (q @ k.mT * (decay / decay.sum(-2, keepdim=True))) @ v


def peak_returned(q, k, v, log_gate, logit):
    log_weight = _log_decay(log_gate) + logit[..., None, :]
    peak = log_weight.amax(-1, keepdim=True)
    return (q @ k.mT * (log_weight - peak).exp()) @ v, peak


def squares_left(function, inputs, monkeypatch):
    left, replace_regions = [], entry.replace_regions

    def looking(job):
        regions = replace_regions(job)
        tensors = (node for node in job.module.graph.nodes if node.op.startswith("call") and dynamo.is_tensor(node))
        squares = (node for node in tensors if dynamo.example(node).shape[-2:] == (LENGTH, LENGTH))
        given = set(map(dynamo.memory_of, job.module.graph.find_nodes(op="placeholder")))
        left.extend(node.name for node in squares if dynamo.memory_of(node) not in given)
        return regions

    monkeypatch.setattr(entry, "replace_regions", looking)
    assert_matches(torch.compile(function, backend="kband", dynamic=False)(*inputs), truth_of(function, inputs))
    return left


@pytest.mark.parametrize("function", [decay_over_its_sum, stabilised_by_values])
def test_a_row_reduction_of_the_decay_is_part_of_the_region(ungated, monkeypatch, function):
    assert squares_left(function, draw_inputs(function, time=LENGTH), monkeypatch) == []
    ungated.assert_outcomes("replaced")


@pytest.mark.parametrize("function", [decay_over_its_column_sum, peak_returned])
def test_a_reduction_of_columns_or_one_that_others_need_stays_outside(ungated, monkeypatch, function):
    assert squares_left(function, draw_inputs(function, time=LENGTH), monkeypatch)
    ungated.assert_outcomes("replaced")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*workloads.ATTENTION, *FORMULAS])
def test_no_score_matrix_is_left(ungated, monkeypatch, name):
    if name in FORMULAS:
        function, inputs = FORMULAS[name][0], draw_inputs(FORMULAS[name][0], time=LENGTH)
    else:
        function = workloads.ATTENTION[name]
        inputs = workloads.make_inputs(function, 1, 4, LENGTH, 16, torch.float32, "cpu")
    assert squares_left(function, inputs, monkeypatch) == []
