"""Steps with calls that torch fuses on a GPU, and traces otherwise on a CPU."""

import pytest
import torch
import torch.nn.functional as F

import torch_kband
from benchmarks.reference import in_float64
from tests.checks import assert_matches, compiled

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_gpu")]


def normed(x, weight):
    state, rows = torch.zeros_like(x[:, 0]), []
    for row in x.unbind(1):
        rows.append(state := F.logsigmoid(0.5 * F.rms_norm(state + row, row.shape[-1:], weight[0])))
    return torch.stack(rows, 1)


def lstm(x, weight):
    state, rows = (torch.zeros_like(x[:, 0]),) * 2, []
    for row in x.unbind(1):
        state = torch.lstm_cell(row, state, *(0.1 * weight).chunk(2), *weight[:8].view(2, 64))
        rows.append(state[0])
    return torch.stack(rows, 1)


@pytest.mark.parametrize("function", [normed, lstm])
def test_they_are_replaced(function):
    inputs = [torch.randn(4, 200, 16, device="cuda"), torch.randn(128, 16, device="cuda")]
    report = torch_kband.explain(torch_kband.op(function), *inputs)
    assert [region.status for region in report.regions] == ["replaced"], report
    assert_matches(compiled(torch_kband.op(function))(*inputs), in_float64(function, inputs))
