"""Going on from an earlier run: its journal, its recording or its cached kernel."""

import json
import random

import pytest

from tests.scripted_server import Reset, in_turn
from tests.search.lab import CUDA, learning, takes, times
from tests.written import fenced
from torch_kband.backend.searching import _written_before, entry_of
from torch_kband.measure.protocol import Trial
from torch_kband.search.brief import Brief
from torch_kband.search.llm import endpoint
from torch_kband.search.run import search
from torch_kband.settings import Settings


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
