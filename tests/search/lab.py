"""A search with an LLM, through the real client. The judge reads each kernel's time off its first line."""

import re
from dataclasses import replace
from itertools import count

import torch

from tests.scripted_server import ScriptedServer, in_turn
from tests.written import balance, balance_input, balance_kernel, fenced, role_of
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.measure.protocol import Baseline, Resources, Trial, Verdict
from torch_kband.region.trace import trace_region
from torch_kband.search.bandit import DEFAULT
from torch_kband.search.brief import Brief
from torch_kband.search.journal import Journal
from torch_kband.search.run import search
from torch_kband.search.skills.library import Library
from torch_kband.settings import Settings

CUDA = torch.device("cuda")
SKILL = """Two thoughts first.
## Skill: `Stay On Chip`
description: Keep every iteration in registers
scope: small matrices
tags: sum, div
Load once, iterate, store once.
"""
_serial = count()


def takes(milliseconds, **options):
    return fenced(balance_kernel(f"takes {milliseconds} ms, number {next(_serial)}", **options))


class Judge:
    """Derived kernels take 5 ms and Inductor 10. ROWS = 8 saves a tenth."""

    def __init__(self):
        self.measured, self.judged, self.profiled, self.before_trial = [], [], [], lambda: None
        self.verdict_fault = lambda kernel: None

    def check(self, kernel):
        self.before_trial()
        self.measured.append(kernel)
        claimed = re.search(r"takes (\S+) ms", kernel.source)
        rows = kernel.launches[0].arguments[-1]
        if claimed and claimed[1] == "wrong":
            return Trial("on fresh inputs: out0 has RMS error 0.5")
        if rows == "64":
            return Trial("balanced needs too much shared memory")
        milliseconds = float(claimed[1]) * (0.9 if rows == "8" else 1) if claimed else 5.0
        return Trial(None, 1e-3, milliseconds, Resources(64, 1024, 128, 0.5))

    def trials(self, kernels, deadline):
        return [self.check(kernel) for kernel in kernels]

    def verdict(self, kernel, written=False):
        self.judged.append((kernel, written))
        claimed = re.search(r"takes (\S+) ms", kernel.source)
        return Verdict(self.verdict_fault(kernel), 1e-3, float(claimed[1]) if claimed else 5.0, 10.0, "inductor")

    def baseline(self):
        return Baseline(10.0, "inductor", "def triton_poi_fused_div(): ...")

    def profile(self, kernels):
        self.profiled += kernels
        return [{"sm": 11.0, "dram": 22.0, "l2": 33.0} for _ in kernels]


class Lab:
    def __init__(self, folder):
        self.folder, self.judge, self.prompts = folder, Judge(), []
        self.region, self.space = trace_region(balance, [balance_input()]), None

    def lift(self):
        """The judge never runs a kernel, so any of the right signature will do for this region too."""
        self.region = trace_region(lambda x: (x @ x.mT).softmax(-1) @ x, [torch.randn(2, 64, 16)])
        self.space = PairwiseSpace(self.region)

    def search(self, respond=None, rounds=20, seconds=60, profile=False, **options):
        def recording(prompt):
            self.prompts.append(prompt)
            return respond(prompt)

        with ScriptedServer(recording) as server:
            endpoint = {"llm_model": "scripted", "llm_base_url": server.url} if respond else {}
            settings = Settings(cache_dir=self.folder, **{"llm_concurrency": 1} | endpoint | options)
            return search(
                self.space,
                self.judge,
                budget_seconds=seconds,
                device=CUDA,
                label="layer",
                policy=replace(DEFAULT, llm_rounds=rounds),
                brief=Brief(self.region, CUDA, settings, None if self.space else "it has no rule"),
                journal=Journal(self.folder / "journal"),
                profile=profile,
            )

    @property
    def roles(self):
        return [role_of(prompt) for prompt in self.prompts]

    @property
    def library(self):
        return Library(self.folder / "skills")


def times(outcome):
    return [turn["milliseconds"] for turn in outcome.consulted.turns]


def learning(fresh_milliseconds):
    kernels = in_turn(takes(8), takes(2), takes(3))

    def respond(prompt):
        if role_of(prompt) == "summarise":
            return SKILL
        return takes(fresh_milliseconds) if "Load once, iterate" in prompt else kernels(prompt)

    return respond
