"""What `adopt` does to a model, whatever compiles it."""

import copy
import pickle
import warnings

import pytest
import torch

import torch_kband
from benchmarks.real_models import token_ids
from tests.backend.models.zoo import build
from torch_kband import KbandWarning
from torch_kband.backend.adopt.recurrences import channel_scan

pytestmark = pytest.mark.slow  # importing transformers' models takes most of the time


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("name", ["qwen3_next", "mamba", "rwkv", "xlstm"])
def test_eager_results_and_the_state_dict_stay_and_it_can_be_undone(name):
    model, ids = build(name).eval(), token_ids(1, 9)
    before, keys, result = classes(model), list(model.state_dict()), model(ids)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", KbandWarning)
        assert torch_kband.adopt(model) is model
    adopted = classes(model)
    assert adopted != before and classes(torch_kband.adopt(model)) == adopted
    assert list(model.state_dict()) == keys and torch.equal(model(ids)[0], result)
    assert classes(build(name)) == before
    assert classes(torch_kband.adopt(model, undo=True)) == before


def test_copies_and_pickles_are_adopted_too():
    model, ids = torch_kband.adopt(build("mamba").eval()), token_ids(1, 9)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert classes(other) == classes(model) and torch.equal(other(ids)[0], model(ids)[0])


def test_it_says_what_it_leaves_out():
    class OddMixer(torch.nn.Identity):
        pass

    with pytest.warns(KbandWarning, match="recognises no mixer in Linear"):
        torch_kband.adopt(torch.nn.Linear(2, 2))
    with pytest.warns(KbandWarning, match="OddMixer, whose mixer it does not recognise"):
        torch_kband.adopt(torch.nn.Sequential(OddMixer()))
    model = build("mamba")
    mixer = model.layers[0].mixer
    mixer.forward = mixer.forward
    with pytest.warns(KbandWarning, match="MambaMixer, whose forward was replaced on the object"):
        torch_kband.adopt(model)


def mamba_selective_scan(hidden_states, dt, A, B, C):
    """It has a known mixer's name, and a state that fades a little sooner."""
    return channel_scan(hidden_states, dt, 1.1 * A, B, C)


class Namesake(torch.nn.Module):
    def forward(self, *inputs):
        return mamba_selective_scan(*inputs)


def test_a_mixer_that_differs_from_its_twin_runs_as_it_is(ungated, monkeypatch):
    monkeypatch.delenv("KBAND_STRICT")
    model, (x, B, C) = torch_kband.adopt(Namesake()), torch.randn(3, 1, 4, 12)
    inputs = x, torch.rand(1, 4, 12), -torch.rand(4, 4), B, C
    with pytest.warns(KbandWarning, match="twin is refused"):
        assert torch.equal(ungated.compile(model)(*inputs), model(*inputs))
    ungated.assert_outcomes("twin is refused")


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not function"):
        torch_kband.adopt(lambda x: x)
