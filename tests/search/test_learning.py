"""Selecting skills, and their gate."""

import re

import pytest

from tests.scripted_server import in_turn
from tests.search.lab import learning, takes
from torch_kband.search.skills.skill import Skill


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
