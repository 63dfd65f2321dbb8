"""The LLM's part of a search, through the real client. The judge reads each kernel's time off its first line."""

import json
import random
import re
import textwrap
import threading
import time
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.scripted_server import Hang, Raw, Reply, Reset, ScriptedServer, Status, in_turn
from tests.written import balance, balance_input, balance_kernel, fenced, role_of
from torch_kband.backend.searching import _written_before, entry_of
from torch_kband.lower.space import DerivedSpace
from torch_kband.measure.protocol import Baseline, GateError, Resources, Trial, Verdict
from torch_kband.region.trace import trace_region
from torch_kband.search import turns
from torch_kband.search.bandit import DEFAULT
from torch_kband.search.brief import Brief
from torch_kband.search.journal import Journal
from torch_kband.search.llm import endpoint
from torch_kband.search.rounds import WRITTEN_ROUND_SECONDS
from torch_kband.search.run import search
from torch_kband.search.skills.library import Library
from torch_kband.search.skills.skill import Skill
from torch_kband.search.turns import code_in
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
        self.space = DerivedSpace(self.region)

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


@pytest.fixture
def lab(monkeypatch, tmp_path):
    card = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, gcnArchName="")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    return Lab(tmp_path)


def times(outcome):
    return [turn["milliseconds"] for turn in outcome.consulted.turns]


def test_a_first_kernel_is_tuned_and_then_rewritten_under_one_strategy(lab):
    outcome = lab.search(in_turn(takes(4), takes(3.5)), rounds=2, llm_prices=(3.0, 15.0))
    first, rewrite = lab.prompts
    assert "triton_poi_fused_div" in first and "sigmoid" in first and "wgmma" in first
    assert "takes 4 ms" in rewrite and "ROWS = 8" in rewrite and "GPU time: 3.6 ms" in rewrite
    assert rewrite.count("this strategy: **") == 1
    assert times(outcome) == pytest.approx([3.6, 3.15])
    assert lab.judge.judged == [(outcome.kernel, True)]
    usage = outcome.consulted.usage
    assert usage.requests == 2
    assert usage.dollars == pytest.approx((3 * usage.prompt_tokens + 15 * usage.reply_tokens) / 1e6)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (takes("wrong"), "RMS error 0.5"),
        (fenced("import os\n" + balance_kernel()), "line 1"),
        (fenced("def kernel(:\n"), "line 1"),
        (Reply("```python\n" + balance_kernel()[:-30], finish_reason="length"), "cut off"),
    ],
    ids=["wrong", "forbidden", "garbled", "truncated"],
)
def test_a_failure_is_repaired_from_its_error(lab, reply, words):
    outcome = lab.search(in_turn(reply, takes(4)), rounds=2)
    assert lab.roles == ["first", "repair"]
    assert words in lab.prompts[1].partition("It was refused")[2]
    assert times(outcome) == [None, 3.6]


def test_repairs_end_and_a_new_kernel_is_asked_for(lab):
    outcome = lab.search(lambda prompt: takes("wrong"), rounds=5)
    assert lab.roles == ["first", "repair", "repair", "first", "repair"]
    assert (outcome.kernel, lab.judge.judged) == (None, [])


def test_knobs_that_do_not_fit_are_shrunk_without_the_llm(lab):
    assert times(lab.search(in_turn(takes(4, knobs="tune(64, 16)")), rounds=1)) == [4]


def test_a_setting_that_compiles_slowly_is_left_behind(lab):
    waits = []

    def trials(kernels, deadline):
        waits.append(deadline - time.monotonic())
        return [None if kernel.launches[0].arguments[-1] == "8" else lab.judge.check(kernel) for kernel in kernels]

    lab.judge.trials = trials
    assert times(lab.search(in_turn(takes(4)), rounds=1, seconds=600)) == [4]
    assert max(waits) <= WRITTEN_ROUND_SECONDS


def test_it_stops_asking_when_nothing_is_gained(lab):
    lab.search(lambda prompt: takes(9))
    assert len(lab.prompts) == 1 + DEFAULT.llm_patience


def test_it_stops_at_the_memory_floor(lab):
    lab.region = trace_region(balance, [torch.empty(10**7, 4, 4, device="meta")])
    lab.search(lambda prompt: takes(0.5))
    assert lab.roles == ["first"]


def test_a_tuned_kernel_that_fails_the_gate_yields_to_its_proven_relative(lab):
    lab.judge.verdict_fault = lambda kernel: "wrong" if kernel.launches[0].arguments[-1] == "8" else None
    outcome = lab.search(in_turn(takes(4)), rounds=1)
    assert [kernel.launches[0].arguments[-1] for kernel, _ in lab.judge.judged] == ["8", "4"]
    assert outcome.kernel == lab.judge.judged[1][0]


def test_a_derived_kernel_stands_when_every_written_one_fails_the_gate(lab):
    lab.lift()
    lab.judge.verdict_fault = lambda kernel: "wrong" if "takes" in kernel.source else None
    outcome = lab.search(lambda prompt: takes(4.5), rounds=4)
    assert set(lab.roles) == {"rewrite"}
    assert "def streamed(" in lab.prompts[0]
    assert (outcome.finalist.lowering, outcome.kernel) == ("streamed", lab.judge.judged[-1][0])


def test_requests_are_in_flight_while_a_kernel_is_measured(lab):
    measuring, arrivals, overlapped = threading.Event(), count(), []

    def respond(prompt):
        if next(arrivals):
            overlapped.append(measuring.wait(60))
        return takes(9)

    lab.judge.before_trial = measuring.set
    lab.search(respond, rounds=3, llm_concurrency=3)
    assert overlapped == [True, True]


def test_the_parent_is_profiled_and_only_a_digest_is_sent(lab):
    lab.search(lambda prompt: takes(4), rounds=2, seconds=600, profile=True)
    assert "(measured by Nsight Compute): SM 11, DRAM 22, L2 33." in lab.prompts[1]
    assert len(lab.judge.profiled) == len(set(lab.judge.profiled)) < len(lab.judge.measured)


def test_the_token_budget_ends_the_requests(lab):
    outcome = lab.search(lambda prompt: takes(9), budget_tokens=12_000)
    assert 1 <= len(lab.prompts) <= 3
    assert outcome.consulted.usage.tokens <= 12_000
    assert outcome.consulted.finished


@pytest.mark.parametrize(
    "fault", [Status(500), Status(401), Raw(b"<html>"), Hang()], ids=["500", "401", "html", "hang"]
)
@pytest.mark.slow
def test_an_endpoint_that_fails_leaves_the_derived_kernel(lab, fault):
    lab.lift()
    outcome = lab.search(lambda prompt: fault, seconds=8 if isinstance(fault, Hang) else 60)
    assert outcome.finalist.lowering == "streamed" and outcome.kernel
    assert len(outcome.consulted.troubles) == 1
    assert not outcome.consulted.finished


def learning(fresh_milliseconds):
    kernels = in_turn(takes(8), takes(2), takes(3))

    def respond(prompt):
        if role_of(prompt) == "summarise":
            return SKILL
        return takes(fresh_milliseconds) if "Load once, iterate" in prompt else kernels(prompt)

    return respond


@pytest.mark.parametrize(("fresh", "kept"), [(4, True), (6.6, True), (6.7, False), ("wrong", False)])
def test_a_skill_is_kept_only_if_a_fresh_attempt_gains_a_fifth(lab, fresh, kept):
    lab.search(learning(fresh), rounds=3)
    assert lab.roles == ["first", "rewrite", "summarise", "first", "rewrite"]
    assert not re.search(r"takes \d ms, number", lab.prompts[3])
    skills = [(skill.name, skill.tags, skill.body, skill.speedup) for skill in lab.library.all()]
    assert skills == (
        [("stay-on-chip", ("sum", "div"), "Load once, iterate, store once.", round(8 / fresh, 3))] if kept else []
    )


def test_no_skill_is_drafted_for_a_small_gain_or_with_skills_off(lab):
    lab.search(in_turn(takes(8), takes(7)), rounds=2)
    (lab.folder / "journal").unlink()
    lab.search(learning(4), rounds=2, skills=False)
    assert "summarise" not in lab.roles


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [('I pick ["s4", "S1", "s4", "unknown"]', {1, 4}), ("s0, s2, s3 and s5", {0, 2, 3}), ("[]", set())],
)
def test_the_llm_picks_among_the_recalled_skills(lab, reply, chosen):
    for number in range(25):
        lab.library.add(Skill(f"s{number}", "sum and div" if number < 6 else "other", "", (), f"BODY-{number}.", 2))
    lab.search(in_turn(reply, takes(4)), rounds=1)
    assert lab.roles == ["select", "first"]
    assert len(re.findall(r"(?m)^- s\d+:", lab.prompts[0])) == 20 and "BODY" not in lab.prompts[0]
    assert set(map(int, re.findall(r"BODY-(\d+)", lab.prompts[1]))) == chosen


def test_prompt_files_are_answered_over_several_runs_and_nothing_is_measured_twice(lab):
    folder, respond, runs = lab.folder / "exchange files", learning(4), 0
    while (outcome := lab.search(rounds=3, llm_exchanges=folder)).consulted.waiting:
        runs += 1
        [prompt] = [
            path for path in folder.glob("*/*.prompt.md") if not path.with_suffix("").with_suffix(".reply.md").exists()
        ]
        reply = respond(prompt.read_text())
        prompt.with_suffix("").with_suffix(".reply.md").write_text(reply, encoding="utf-8-sig", newline="\r\n")
    assert (runs, lab.prompts) == (5, [])
    assert times(outcome) == pytest.approx([7.2, 1.8, 3.6, 2.7])
    assert len(lab.judge.measured) == len(set(lab.judge.measured))
    assert len(lab.library.all()) == 1
    rewards = {path.stem.split("-")[0]: json.loads(path.read_text())["reward"] for path in folder.glob("*/[fst]*.json")}
    assert rewards == pytest.approx({"first": 10 / 7.2, "summarise": 2.0, "trial": 10 / 3.6})


def test_a_recording_replays_without_the_endpoint_or_the_journal(lab):
    lab.lift()
    live = lab.search(in_turn(takes(4.9), takes("wrong"), takes(4.8)), rounds=3, llm_exchanges=lab.folder / "tape")
    (lab.folder / "journal").unlink()
    replayed = lab.search(rounds=3, llm_exchanges=lab.folder / "tape")
    assert len(lab.prompts) == 3
    assert (replayed.kernel.source, times(replayed)) == (live.kernel.source, times(live))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_an_interrupted_search_goes_on_and_pays_for_no_reply_twice(lab, seed):
    rng, replies = random.Random(seed), in_turn(*(takes(4.9 - number / 10) for number in range(4)))
    lab.lift()
    stop_at = rng.choice([3, 25, 40, 50, 60])

    def interrupt():
        if len(lab.judge.measured) == stop_at:
            lab.judge.before_trial = lambda: None
            raise KeyboardInterrupt

    lab.judge.before_trial = interrupt
    with pytest.raises(KeyboardInterrupt):
        lab.search(replies, rounds=4, skills=False)
    with (lab.folder / "journal").open("a") as journal:
        journal.write('\n{"format": 1, "kind": "attempt"}\n{"format": 1, "kind": "reply"}\n[]\n{"format": 1, "ki')
    outcome = lab.search(replies, rounds=4, skills=False)
    assert len(lab.prompts) <= 5  # a request in flight is lost
    assert len(outcome.consulted.turns) == 4 and "takes 4.6" in outcome.kernel.source
    assert len(lab.judge.measured) - len(set(lab.judge.measured)) <= 12  # and so is the batch on the GPU


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("def plan(a):\n", "def plan(a):\n"),
        ("```\nsketch\n```\n```py\r\ndef plan(a): 1\r\n```\r\n```text\nnote\n```", "def plan(a): 1\n"),
        ("```python\ndef plan(a): 1\n```\nNo, wait:\n```python\ndef plan(a): 2\n", "def plan(a): 2\n"),
        ("```python\nx = 1\n```", "x = 1\n"),
        ("I cannot help with that.", ""),
        ("1. The file:\n   ```python\n   def plan(a):\n       1\n   ```\n", "def plan(a):\n    1\n"),
        ("Here: ```python\ndef plan(a): 1```\nDone.", "def plan(a): 1"),
        ("~~~python\rdef plan(a): 1\r~~~", "def plan(a): 1\n"),
        ("```\nA stray fence.\n```python\ndef plan(a): 1\n```\n", "def plan(a): 1\n"),
        ("def plan(a):\xa01 # \x1b[2J\ud800\u202e\0\n", "def plan(a): 1 #  [2J   \n"),
    ],
)
def test_the_last_whole_file_of_a_reply_counts(reply, code):
    assert code_in(reply) == code


def test_thinking_is_no_part_of_a_reply(lab):
    kernel = textwrap.indent(takes(4), "  ")
    outcome = lab.search(in_turn(f"<think>\n{takes('wrong')}\n```\n</think>\n{kernel}"), rounds=1)
    assert times(outcome) == [3.6]


def test_a_runaway_reply_is_not_sent_back(lab):
    outcome = lab.search(in_turn(Reply(fenced(balance_kernel() * 4000), usage=(9, 9)), takes(4)), rounds=2)
    assert (lab.roles, times(outcome)) == (["first", "first"], [None, 3.6])


def test_no_control_character_of_a_reply_reaches_the_result(lab):
    lab.judge.verdict_fault = lambda kernel: "it says \x1b[2J\ud800" + "x" * 10**5
    outcome = lab.search(in_turn(takes("4 ms \x1b]0;title\x07 in 4")), rounds=1)
    texts = [outcome.finalist.kernel.source, *outcome.faults, outcome.consulted.turns[0]["idea"]]
    assert all(text.replace("\n", "").isprintable() and len(text) < 3000 for text in texts)


@pytest.mark.parametrize("seed", range(3))
def test_damaged_replies_never_cost_the_derived_kernel(lab, seed):
    rng = random.Random(seed)
    pieces = ["```", "(" * 300, "\0", "\ud800", "9" * 5000, "10**30", "-1", "0", "\n", "</think>", "None", "'\\x1b'"]
    restated = "def restated(in0):\n    return (in0 @ in0.mT * 1).softmax(-1) @ in0\n"

    def respond(prompt):
        words = re.split(r"(\W)", rng.choice([takes(9), fenced(restated)]))
        words[rng.randrange(len(words))] = rng.choice(pieces)
        return "".join(words)

    lab.lift()
    outcome = lab.search(respond, rounds=8)
    assert outcome.kernel and outcome.consulted.finished and len(outcome.consulted.turns) == 8


def break_on(lab, method, words):
    sound = getattr(lab.judge, method)

    def call(kernel, *arguments):
        if words in kernel.source:
            raise GateError("the gate's worker failed")
        return sound(kernel, *arguments)

    setattr(lab.judge, method, call)


def test_a_reply_that_breaks_the_reader_or_the_gate_is_a_refused_turn(lab, monkeypatch):
    def parse(code, region, sound=turns.parse_template):
        return 1 / 0 if "takes 2 ms" in code else sound(code, region)

    monkeypatch.setattr(turns, "parse_template", parse)
    break_on(lab, "check", "takes 1 ms")
    outcome = lab.search(in_turn(takes(1), takes(2), takes(4)), rounds=3)
    first, second, third = (turn["fault"] for turn in outcome.consulted.turns)
    assert "worker failed" in first and "ZeroDivisionError" in second and third is None
    assert outcome.kernel and outcome.consulted.finished and not outcome.consulted.troubles


@pytest.mark.parametrize("lifted", [False, True])
def test_a_gate_that_keeps_failing_ends_the_requests_and_leaves_the_search_unfinished(lab, lifted):
    if lifted:
        lab.lift()
    break_on(lab, "check", "takes")
    outcome = lab.search(lambda prompt: takes(1))
    assert (len(lab.prompts), bool(outcome.kernel), outcome.consulted.finished) == (3, lifted, False)
    assert "worker failed" in outcome.consulted.troubles[0]


def test_a_written_finalist_that_breaks_the_gate_yields_and_is_no_loss(lab):
    break_on(lab, "verdict", "takes")
    with pytest.raises(GateError):
        lab.search(in_turn(takes(4)), rounds=1)
    lab.lift()
    assert lab.search(in_turn(takes(4)), rounds=1).finalist.lowering == "streamed"


def test_a_written_kernel_that_loses_on_its_launches_yields_to_the_derived_one(lab):
    lab.lift()
    lab.judge.verdict = lambda kernel, written: Verdict(None, 1e-3, 12.0 if written else 5.0, 10.0, "inductor")
    outcome = lab.search(in_turn(takes(4.5)), rounds=1)
    assert outcome.kernel and outcome.finalist.lowering == "streamed"


def test_a_failed_endpoint_leaves_the_next_run_its_budget(lab, monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF_SECONDS", 0.001)
    assert not lab.search(in_turn(Reset()), budget_tokens=30_000).consulted.finished
    assert times(lab.search(in_turn(takes(4)), rounds=1, budget_tokens=30_000)) == [3.6]


def places(data):
    for name, value in data.items():
        yield data, name
        yield from places(value) if isinstance(value, dict) else ()


@pytest.mark.parametrize("junk", ["x", [1], {"a": 1}, None, -1, 0, float("nan")], ids=repr)
@pytest.mark.slow
def test_a_journal_with_wrong_values_still_ends_in_a_kernel(lab, junk):
    lab.search(lambda prompt: takes(4), rounds=2)
    journal, damaged = lab.folder / "journal", []
    for line in journal.read_text().split("\n")[1:]:
        for number in range(len(list(places(json.loads(line))))):
            holder, name = list(places(event := json.loads(line)))[number]
            holder[name] = junk
            damaged.append(json.dumps(event))
    random.Random(0).shuffle(damaged)
    journal.write_text("\n".join(damaged))
    outcome = lab.search(lambda prompt: takes(3), rounds=20, skills=False)
    assert outcome.kernel and not outcome.consulted.troubles


@pytest.mark.parametrize("restated", [False, True])
def test_a_later_search_starts_from_the_very_kernel_that_was_cached(lab, restated):
    reply = takes(4)
    if restated:
        lab.lift()
        lab.space, reply = None, fenced("def restated(in0):\n    return (in0 @ in0.mT).softmax(-1) @ in0\n")
        lab.judge.check = lambda kernel: Trial(None, 1e-3, 4.0 if kernel.launches[0].warps == 8 else 5.0)
    entry = entry_of(lab.search(in_turn(reply), rounds=1), {}, lifted=False)
    [family] = _written_before([entry, entry], Brief(lab.region, CUDA, Settings()))
    lab.judge.trials = lambda kernels, deadline: [None] * len(kernels)
    assert search(None, lab.judge, budget_seconds=0, device=CUDA, label="layer", known=[family]).kernel == entry.kernel
