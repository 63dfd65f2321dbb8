"""Replies that are odd, damaged or harmful to the gate."""

import random
import re
import textwrap

import pytest

from tests.scripted_server import Reply, in_turn
from tests.search.lab import takes, times
from tests.written import balance_kernel, fenced
from torch_kband.measure.protocol import GateError
from torch_kband.search import turns
from torch_kband.search.turns import code_in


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
