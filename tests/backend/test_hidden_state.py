"""Nothing that a marked function reads is frozen in, and a function with side effects is not hidden."""

import gc
import math
import random
import sys
import types
import weakref
from dataclasses import dataclass

import pytest
import torch

from tests.backend.marked import decayed, sequence, watched_fixture  # noqa: F401
from torch_kband import op

RATE, SHIFT, CALLS = 0.5, torch.ones(4), 0
TABLE = {"scales": [1.0, 2.0]}
THIS = sys.modules[__name__]


def helper(x):
    return x * TABLE["scales"][1] + SHIFT


@dataclass
class Config:
    width: int = 4
    sign = 1


class Base(torch.nn.Module):
    def prepare(self, x):
        return helper(x) * type(self).factor

    factor = 1.5


class Mixer(Base):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        self.register_buffer("mask", torch.ones(4))
        self.config, self.unread, self.gate0 = Config(), 0, torch.rand(4)

    @property
    def scale(self):
        return self.mask / math.sqrt(self.config.width)

    def prepare(self, x):
        return super().prepare(x) * getattr(self, "optional", 1) * self.config.sign

    @op
    def forward(self, x):
        x = self.inner(self.prepare(x)) * self.scale * getattr(self, f"gate{0}")
        return decayed(x, RATE if self.training else -RATE)


CHANGES = {
    "a global number": lambda m, patch: patch.setattr(THIS, "RATE", 0.25),
    "a global tensor": lambda m, patch: patch.setattr(THIS, "SHIFT", torch.rand(4)),
    "a global table": lambda m, patch: patch.setitem(TABLE, "scales", [1.0, 3.0]),
    "a helper": lambda m, patch: patch.setattr(THIS, "helper", lambda x: -x),
    "training": lambda m, patch: m.eval(),
    "a replaced parameter": lambda m, patch: setattr(m.inner[0], "weight", torch.nn.Parameter(torch.rand(4, 4))),
    "an overwritten parameter": lambda m, patch: m.inner[0].bias.data.add_(1),
    "a removed parameter": lambda m, patch: setattr(m.inner[0], "bias", None),
    "a buffer": lambda m, patch: m.mask[:2].zero_(),
    "a submodule": lambda m, patch: m.inner.append(torch.nn.ReLU()),
    "a hook": lambda m, patch: m.inner[0].register_forward_hook(lambda module, args, y: 2 * y),
    "a new attribute": lambda m, patch: setattr(m, "optional", 3),
    "a computed name": lambda m, patch: setattr(m, "gate0", torch.rand(4)),
    "a nested object": lambda m, patch: setattr(m.config, "width", 9),
    "a class attribute": lambda m, patch: patch.setattr(Config, "sign", -1),
    "a base's attribute": lambda m, patch: patch.setattr(Base, "factor", 0.1),
    "a base's method": lambda m, patch: patch.setattr(Base, "prepare", lambda self, x: x),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_gives_eagers_values(watched, monkeypatch, change):
    mixer, x = Mixer(), sequence()
    compiled = watched.compile(mixer)
    before = compiled(x)
    CHANGES[change](mixer, monkeypatch)
    watched.assert_same(compiled, mixer, x)
    assert not torch.allclose(before, mixer(x))


@torch.no_grad()
def test_a_second_instance_and_unread_values_reuse_the_graph(watched):
    for number in range(3):
        mixer = Mixer()
        mixer.unread = number
        watched.assert_same(watched.compile(mixer), mixer, sequence())
    assert len(watched.graphs) == 1
    weight = weakref.ref(mixer.inner[0].weight)
    del mixer
    gc.collect()
    assert weight() is None


def test_closures_and_defaults(watched):
    rate, shift = 0.5, torch.ones(4)

    def plain(x, scale=torch.ones(4)):  # noqa: B008
        return decayed(x * scale + shift, rate)

    compiled, x = watched.compile(op(plain)), sequence()
    watched.assert_same(compiled, plain, x)
    rate = 0.1
    watched.assert_same(compiled, plain, x)
    shift, plain.__defaults__ = torch.rand(4), (torch.rand(4),)
    watched.assert_same(compiled, plain, x)


@pytest.mark.parametrize("what", ["attribute", "tensor", "buffer", "global", "list", "cell", "contents", "unread"])
@torch.no_grad()
def test_what_the_compiled_code_changes_before_the_call(watched, monkeypatch, what):
    rate = 0.5
    scaled = op(lambda mixer, x: decayed(mixer(x), rate))

    def model(mixer, x):
        global RATE
        nonlocal rate
        if what == "attribute":
            mixer.config.width = 16
        elif what == "tensor":
            mixer.gate0 = x[0, 0]
        elif what == "buffer":
            mixer.mask = x[0, 0]
        elif what == "global":
            RATE = 0.1
        elif what == "list":
            TABLE["scales"][1] = 5.0
        elif what == "cell":
            rate = 0.1
        elif what == "contents":
            mixer.mask.copy_(x[0, 0])
        else:
            mixer.unread = 1
        return scaled(mixer, x)

    monkeypatch.setattr(THIS, "RATE", 0.5)
    monkeypatch.setitem(TABLE, "scales", [1.0, 2.0])
    mixer, x = Mixer(), sequence()
    torch.testing.assert_close(watched.compile(model)(mixer, x), model(mixer, x))
    assert bool(watched.reasons) == (what not in ("contents", "unread"))


def sets_attribute(x, box):
    try:  # noqa: SIM105
        box.last = x.sum()
    except:  # noqa: E722
        pass
    return decayed(x)


def appends(x, box):
    box.cache.append(x.sum())
    return decayed(x)


def counts(x, box):
    global CALLS
    CALLS += 1
    return decayed(x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (sets_attribute, "SimpleNamespace.last"),
        (appends, "changes something outside itself: a list"),
        (counts, "the global CALLS"),
        (lambda x, box: decayed(x.mul_(2)), "input"),
        (lambda x, box: decayed(x + torch.rand_like(x)), "random"),
        (lambda x, box: decayed(x * random.random()), "uses random"),
        (lambda x, box: (decayed(x), x[0]), "returns an input"),
        (lambda x, box: decayed(x * (2 if torch.is_grad_enabled() else 1)), "is_grad_enabled"),
        (lambda x, box: decayed(Doubled.apply(x)), "calls Doubled"),
    ],
)
def test_what_cannot_be_hidden_is_traced_as_usual(watched, function, words):
    def outcome(callee):
        torch.manual_seed(0)
        random.seed(0)
        x, box, calls = sequence(), types.SimpleNamespace(cache=[]), CALLS
        return callee(x, box), x, vars(box), CALLS - calls

    compiled = outcome(watched.compile(op(function), fullgraph=False))
    assert watched.nodes == [] and words in watched.reasons[0], watched.reasons
    if words != "uses random":  # Dynamo draws once more while it traces
        torch.testing.assert_close(compiled, outcome(function))


@pytest.mark.parametrize("holder", ["self", "an attribute"])
@torch.no_grad()
def test_a_module_whose_guards_dynamo_would_skip(watched, monkeypatch, holder):
    """It skips those of a module that holds only plain things, while the dicts that it knows of are untouched."""

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate, self.inner, self.loop = 0.5, torch.nn.Linear(4, 4), op(lambda x: decayed(x, RATE))

        @op
        def method(self, x):
            return decayed(self.inner(x), self.rate * RATE)

        def forward(self, x):
            return self.method(x) if holder == "self" else self.loop(x)

    module = Plain()
    compiled = watched.compile(module)
    for change in (
        lambda: None,
        lambda: monkeypatch.setattr(THIS, "RATE", 0.25),
        lambda: setattr(module, "rate", 0.9),
        lambda: module.inner.register_forward_hook(lambda module, args, y: 2 * y),
    ):
        change()
        for _ in range(2):
            watched.assert_same(compiled, module, sequence())
