"""A model with markup in its name and its source, and a GPU whose times are made up."""

import random
from contextlib import nullcontext
from dataclasses import astuple
from types import SimpleNamespace

import torch

from tests.offline.models import kband, saved
from torch_kband.backend import searching
from torch_kband.lower.schedule import Work
from torch_kband.measure.protocol import Resources, Trial, Verdict
from torch_kband.page import content
from torch_kband.search import families, rounds, run
from torch_kband.search.roofline import Peaks

MARKUP = "</code></pre></title></style><script>window.ran = 1</script><img src=x onerror='ran = 1'> &amp; {{ 7 * 7 }}"
NAME = "<img src=x onerror=ran=1>&lt;'{{ 7 }}:1: é.py"
MODEL = f'''
import torch

length = 32


def mix(q, k, v, gate):
    """{MARKUP}
    <!-- a second line"""
    total = torch.nn.functional.logsigmoid(gate).cumsum(-1)
    scores = q @ k.mT  # {MARKUP}
    return (scores * (total[..., :, None] - total[..., None, :]).tril().exp().tril()) @ v


def nearest(x):
    return (x @ x.mT).sort(-1).values[..., :16] * x


class Model(torch.nn.Module):
    def forward(self, q, k, v, gate):
        return nearest(mix(q, k, v, gate))


def get_inputs():
    return [*torch.randn(3, 2, length, 16), torch.randn(2, length)]


def get_init_inputs():
    return []
'''


class MadeUpGate:
    """A kernel's time follows from its digest. About one in eight fails."""

    def __init__(self, task):
        self.scale = 3.0 if task.region.gradient else 1.0

    def trial(self, kernel):
        rng = random.Random(kernel.digest)
        if rng.random() < 0.12:
            return Trial("it needs too much shared memory")
        return Trial(None, 2e-3, self.scale * rng.uniform(0.3, 0.6) ** 2, Resources(128, 1 << 15, 128, 0.25))

    def trials(self, kernels, deadline):
        return [*map(self.trial, kernels)]

    def profile(self, kernels):
        return [None] * len(kernels)

    def verdict(self, kernel, written=False):
        return Verdict(None, 2e-3, self.trial(kernel).milliseconds + 0.005, 1.5 * self.scale, "inductor")


def make_up_a_gpu(patch):
    def search(*arguments, **options):
        return run.search(*arguments, **options | {"device": torch.device("cuda")})

    def larger(family, setting, work=families.Derived.work):
        return Work(*(1500 * amount for amount in astuple(work(family, setting))))

    patch.setattr(searching, "Gate", lambda task, **_: nullcontext(MadeUpGate(task)))
    patch.setattr(searching, "other_lengths", lambda *_: ())
    patch.setattr(searching, "search", search)
    patch.setattr(families.Derived, "work", larger)
    patch.setattr(run, "estimate_peaks", lambda device: Peaks(3e12, 7e12, 9e14, 3e13))
    patch.setattr(rounds, "batch_size", lambda: 6)
    card = SimpleNamespace(type="cuda")
    patch.setattr(content, "torch", SimpleNamespace(cuda=SimpleNamespace(get_device_name=lambda _: "a made-up GPU")))
    page_of = content.page_of
    patch.setattr(content, "page_of", lambda name, report, facts, _, more: page_of(name, report, facts, card, more))


def explained(folder, *options, text=MODEL, name=NAME, code=0):
    """The page's file, and the report."""
    page = folder / "page.html"
    return page, kband("explain", saved(folder, text, name), "--html", page, "--json", *options, code=code)
