"""Attention as it stands inside modules."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kband
from benchmarks.transformer import Transformer
from benchmarks.workloads import ATTENTION
from tests.checks import assert_matches
from torch_kband.backend import meaning

WIDTH, HEADS, DIM = 32, 2, 16


class Attention(nn.Module):
    """One projection for q, k and v, and a mask in a buffer that is longer than the input."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.fused, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("allowed", torch.ones(1, 1, 64, 64).tril())

    def scores(self, q, k):
        return q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))

    def finish(self, mixed, x):
        return mixed

    def forward(self, x):
        batch, time, _ = x.shape
        q, k, v = (part.view(batch, time, HEADS, DIM).transpose(1, 2) for part in self.fused(x).split(WIDTH, dim=2))
        scores = self.scores(q, k).masked_fill(self.allowed[:, :, :time, :time] == 0, -math.inf)
        mixed = self.dropout(F.softmax(scores, dim=-1)) @ v
        return x + self.output(self.finish(mixed.transpose(1, 2).contiguous().view(batch, time, WIDTH), x))


class Rotary(Attention):
    def scores(self, q, k):
        angles = torch.outer(torch.arange(q.shape[2]), 100 ** -torch.linspace(0, 1, DIM // 2)).repeat(1, 2)
        q, k = (
            x * angles.cos() + torch.cat([-x[..., DIM // 2 :], x[..., : DIM // 2]], -1) * angles.sin() for x in (q, k)
        )
        return super().scores(q, k)


class ComplexRotary(Attention):
    def scores(self, q, k):
        angles = torch.outer(torch.arange(q.shape[2]), 100 ** -torch.linspace(0, 1, DIM // 2))
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(3) for x in (q, k))
        return super().scores(q, k)


class Normed(Attention):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(DIM), nn.LayerNorm(DIM)

    def scores(self, q, k):
        return super().scores(self.q_norm(q), self.k_norm(k))


class Cosine(Attention):
    def __init__(self, shape=(HEADS, 1, 1)):
        super().__init__()
        self.log_temperature = nn.Parameter(torch.rand(shape))

    def scores(self, q, k):
        return F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.log_temperature.clamp(max=4).exp()


class Gated(Attention):
    def __init__(self):
        super().__init__()
        self.gate, self.norm = nn.Linear(WIDTH, WIDTH), nn.GroupNorm(HEADS, WIDTH)

    def finish(self, mixed, x):
        return F.silu(self.gate(x)) * self.norm(mixed.flatten(0, 1)).view_as(x)


class RelativeBias(Attention):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, HEADS)

    def scores(self, q, k):
        position = torch.arange(q.shape[2])
        return super().scores(q, k) + self.table((position[:, None] - position).clamp(-4, 4) + 4).permute(2, 0, 1)


def perceptron():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH), nn.Softmax(-1))


MODULES = {
    "plain": Attention,
    "idle dropout": lambda: Attention(dropout=0.5),
    "rotary": Rotary,
    "complex rotary": ComplexRotary,
    "normed": Normed,
    "temperature for each head": Cosine,
    "one temperature": lambda: Cosine(()),
    "gated": Gated,
    "relative bias": RelativeBias,
}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def tokens(time=24, batch=2):
    return torch.randn(batch, time, WIDTH)


@pytest.mark.parametrize("time", [24, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODULES)
def test_attention_is_one_replaced_region(name, time, ungated):
    model, x = MODULES[name]().eval(), tokens(time)
    assert_matches(ungated.compile(model)(x), model(x))
    ungated.assert_outcomes("replaced")


def test_ordinary_layers_are_no_attention(ungated):
    model, x = perceptron(), tokens()
    assert_matches(ungated.compile(model)(x), model(x))
    ungated.assert_outcomes("replaced")
    assert sum(step.name == "addmm" for step in ungated.requests[0].region.steps) == 1


def test_buffers_and_parameters_may_change_after_the_compile(ungated):
    model, x = Cosine(()), tokens()
    variant = ungated.compile(model)
    first = variant(x)
    model.allowed.fill_(1)
    model.log_temperature.add_(1)
    assert not torch.allclose(first, model(x), atol=1e-3)
    assert_matches(variant(x), model(x))
    ungated.assert_outcomes("replaced")


def test_training_dropout_is_kept_and_draws_what_eager_draws(ungated):
    model, x = Attention(dropout=0.5), tokens()
    torch.manual_seed(1)
    actual = ungated.compile(model)(x)
    torch.manual_seed(1)
    assert_matches(actual, model(x))
    ungated.assert_outcomes("random")


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_are_updated_once(norm, ungated):
    model, x = nn.Sequential(norm(24, track_running_stats=True), Attention()), tokens()
    twin = copy.deepcopy(model)
    assert_matches(ungated.compile(model)(x), twin(x))
    assert_matches(list(model.buffers()), list(twin.buffers()))
    ungated.assert_outcomes("replaced")


def test_a_training_step_has_eagers_gradients(ungated):
    model, x = Gated(), tokens()
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(variant(x).square().sum(), list(model.parameters()))
            for variant in (ungated.compile(model), model)
        )
    assert_matches(actual, expected)
    ungated.assert_outcomes("replaced")
    assert ungated.regions[0].backward.status == "replaced"


def test_equal_layers_are_read_once(ungated, monkeypatch):
    traces, trace = [], meaning.trace
    monkeypatch.setattr(meaning, "trace", lambda *arguments: traces.append(1) or trace(*arguments))
    counts = []
    for depth in (1, 4):
        traces.clear()
        ungated.compile(nn.Sequential(*(Rotary() for _ in range(depth))))(tokens())
        counts.append(len(traces))
    ungated.assert_outcomes(*["replaced"] * 5)
    assert counts[0] == counts[1] > 0
    assert len(set(ungated.keys)) == 1


@pytest.mark.slow
def test_equal_layers_cost_one_search(interpreted):
    model, x = nn.Sequential(Attention(), perceptron(), Attention(), Attention()), tokens()
    regions = torch_kband.explain(model, x).regions
    assert [(x.status, x.cached) for x in regions] == [("replaced", False), ("replaced", True), ("replaced", True)]
    assert_matches(torch.compile(model, backend="kband")(x), model(x))


@pytest.mark.slow
def test_every_block_of_the_benchmark_transformer_is_replaced(ungated):
    model, x = Transformer(heads=4, dim=16), torch.randn(1, 40, 64)
    assert_matches(ungated.compile(model)(x), model(x))
    ungated.assert_outcomes(*["replaced"] * len(ATTENTION))
