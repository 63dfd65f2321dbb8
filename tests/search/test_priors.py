import json
import random

import pytest

from torch_kband.lower.schedule import Schedule
from torch_kband.measure.protocol import Trial
from torch_kband.search.attempt import Attempt, Candidate
from torch_kband.search.bandit import BUILT_IN, DEFAULT, LLM, PUBLISHED, Bandit
from torch_kband.search.families import Derived
from torch_kband.search.priors import FORMAT, MOST_WEIGHT, Priors
from torch_kband.search.strategies import STRATEGIES


def timed(milliseconds, lowering="streamed"):
    return Attempt(Candidate(Derived(None), Schedule(lowering), None), Trial(None, 0.0, milliseconds))


PARENT = timed(1.0)
START = Priors().reward(BUILT_IN, PARENT, "pipeline")


def new_bandit(policy=DEFAULT, priors=None, seed=0):
    bandit = Bandit(policy, lambda attempt: {"sm": 1, "dram": 1, "l2": 1}, random.Random(seed), priors)
    bandit.add(PARENT)
    return bandit


def pulls(reward, strategy="pipeline", proposer=BUILT_IN, policy=DEFAULT, count=1):
    bandit = new_bandit(policy)
    for _ in range(count):
        bandit.reward(bandit.note(proposer, PARENT, strategy), timed(1 - reward))
    return bandit.pulls


def expected(path):
    return Priors(path).reward(BUILT_IN, PARENT, "pipeline")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a card" / "priors.json"


@pytest.mark.parametrize("proposer", [BUILT_IN, LLM])
def test_the_next_search_begins_with_what_paid(path, proposer):
    assert new_bandit(priors=Priors(path)).pull(proposer).strategy == "algorithm"
    Priors(path).learn(pulls(0.8, proposer=proposer))
    assert new_bandit(priors=Priors(path)).pull(proposer).strategy == "pipeline"
    assert len({new_bandit(PUBLISHED, Priors(path), seed).pull(proposer).strategy for seed in range(40)}) == 7


def test_proposers_and_lowerings_learn_apart(path):
    Priors(path).learn(pulls(0.8))
    for proposer, parent in ((LLM, PARENT), (BUILT_IN, timed(1.0, "chunked"))):
        assert Priors(path).reward(proposer, parent, "pipeline") == Priors().reward(proposer, parent, "pipeline")


def test_a_long_search_counts_once(path):
    Priors(path).learn(pulls(0.5, count=100))
    assert expected(path) == pytest.approx((START + 0.5) / 2)


def test_old_searches_fade_and_close_no_strategy(path):
    for _ in range(50):
        Priors(path).learn(pulls(0.5))
    assert expected(path) == pytest.approx((START + 0.5 * MOST_WEIGHT) / (1 + MOST_WEIGHT))
    bandit = new_bandit(priors=Priors(path))
    assert {bandit.pull().strategy for _ in range(20)} == set(STRATEGIES)
    for _ in range(10):
        Priors(path).learn(pulls(0.0))
    assert expected(path) < 0.03


def test_unmeasured_pulls_and_the_preset_teach_nothing(path):
    Priors(path).learn([new_bandit().pull(LLM), *pulls(0.5, policy=PUBLISHED)])
    assert not path.exists()


def test_searches_that_overlap_both_count(path):
    first, second = Priors(path), Priors(path)
    first.learn(pulls(0.5))
    second.learn(pulls(0.2))
    assert expected(path) == pytest.approx((START + 0.5 + 0.2) / 3)
    assert list(path.parent.iterdir()) == [path]


ENTRIES = ["[NaN, 1]", "[2, 1]", "[0.5, 1000]", "[0.5, -1]", '["a", 1]', "[0.5]", "null"]
DAMAGED = [b"", b"\xff\xfe", b"[]", b"[" * 100_000, b'{"format": "1"}', b'{"format": 1, "arms": 3}', b'{"format": 1']
DAMAGED += [f'{{"format": 1, "arms": {{"built-in/streamed/pipeline": {entry}}}}}'.encode() for entry in ENTRIES]


@pytest.mark.parametrize("content", DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_file_is_replaced(path, content):
    path.parent.mkdir()
    path.write_bytes(content)
    assert expected(path) == START
    Priors(path).learn(pulls(0.5))
    assert expected(path) == pytest.approx((START + 0.5) / 2)


def test_a_file_saved_by_an_editor_is_read(path):
    Priors(path).learn(pulls(0.5))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert expected(path) == pytest.approx((START + 0.5) / 2)


def test_a_newer_file_is_neither_read_nor_replaced(path):
    path.parent.mkdir()
    path.write_text(text := json.dumps({"format": FORMAT + 1, "arms": {"built-in/streamed/pipeline": [0.9, 1]}}))
    Priors(path).learn(pulls(0.5))
    assert (expected(path), path.read_text()) == (START, text)


@pytest.mark.parametrize("name", ["file/priors.json", "folder"])
def test_what_cannot_be_stored_lasts_for_the_process(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    priors = Priors(tmp_path / name)
    priors.learn(pulls(0.5))
    assert priors.reward(BUILT_IN, PARENT, "pipeline") == pytest.approx((START + 0.5) / 2)
    assert {path.name for path in tmp_path.iterdir()} == {"file", "folder"}
