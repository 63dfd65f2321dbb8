"""daVinci's cycle for one region (arXiv 2606.16497): select skills, summarise new ones, keep those that pass a gate."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torch_kband.cache.fingerprint import fingerprint
from torch_kband.region.graph import Region, dtype_name
from torch_kband.search.brief import Brief
from torch_kband.search.llm.messages import Question
from torch_kband.search.prompts import Prompts
from torch_kband.search.skills import skill as limits
from torch_kband.search.skills.library import Library
from torch_kband.search.skills.skill import Skill, SkillError
from torch_kband.search.turns import TRIAL, Turn

SELECT, SUMMARISE = "select", "summarise"
RECALLED, PICKED, DRAFTED = 20, 3, 2
GATE = 1.2

_FIELD = re.compile(r"(?im)^[*\- ]*(description|scope|tags)\**:\**[ \t]*(.*)$\n?")
_HEADING = re.compile(r"(?im)^#+ *skill:[ \t]*(.*)$")
_SUMMARISE = f"""\
# Request
Say what made the faster kernel faster, as at most {DRAFTED} skills that would help on other functions too. Each is \
then given to a writer who has seen neither this kernel nor any other attempt, and is kept only if that writer's \
kernel is {GATE} times as fast as the first attempt and the baseline. Reply in exactly this form:

## skill: a-short-lower-case-name
description: one line of at most {limits.MAX_DESCRIPTION} characters
scope: one line of at most {limits.MAX_LINE} characters on where it applies
tags: up to 8 words, with commas, among them the PyTorch operations that it concerns
Then the motivation, the idea and a short example, in at most 1,800 characters together.
"""


@dataclass
class Draft:
    skill: Skill
    speedup: float | None = None  # of the fresh attempt, over the faster of the first turn and the baseline

    @property
    def passed(self) -> bool:
        return self.speedup is not None and self.speedup >= GATE


def recalled(brief: Brief) -> list[Skill]:
    return Library(brief.settings.skills_folder).recall(_query(brief.region), RECALLED) if brief.settings.skills else []


class Learner:
    def __init__(self, brief: Brief, prompts: Prompts) -> None:
        self._brief, self._prompts = brief, prompts
        self._library = Library(brief.settings.skills_folder)
        self._recalled = recalled(brief)
        self.chosen: list[Skill] | None = None if len(self._recalled) > PICKED else self._recalled  # None until known
        self.drafts: list[Draft] = []
        self.trouble: str | None = None

    def selection(self) -> Question:
        offered = "\n".join(f"- {skill.name}: {skill.description}" for skill in self._recalled)
        request = f"Pick the {PICKED} that would help most with its kernel. Reply with their names as a JSON list."
        prompt = f"{self._prompts.task()}\n\n# Skills\n{offered}\n\n# Request\n{request}\n"
        return Question(SELECT, None, None, 0, prompt)

    def select(self, reply: str) -> None:
        """Where the reply names no skill and does not say so, BM25's order stands."""
        by_name = {skill.name: skill for skill in self._recalled}
        listed = next(reversed(re.findall(r"\[[^\[\]]*\]", reply)), reply)
        named = [by_name[word] for word in dict.fromkeys(re.findall(r"[\w-]+", listed.lower())) if word in by_name]
        with suppress(ValueError, RecursionError):
            if json.loads(listed) == []:
                self.chosen = []
                return
        self.chosen = (named or self._recalled)[:PICKED]

    def summary(self, turns: Sequence[Turn], baseline: float | None) -> Question | None:
        """The request for new skills, once a turn has earned one."""
        own = _timed(turns)
        if not (self._brief.settings.skills and own and baseline):
            return None
        first, best = own[0], min(own, key=lambda turn: turn.milliseconds)
        if GATE * best.milliseconds > min(first.milliseconds, baseline):
            return None
        assert first.result and best.result
        kernels = (
            self._prompts.current(first.result, "The first attempt"),
            self._prompts.current(best.result, "The faster kernel"),
        )
        return Question(SUMMARISE, None, None, 0, "\n\n".join([self._prompts.task(), *kernels, _SUMMARISE]))

    def draft(self, reply: str) -> None:
        _, *parts = _HEADING.split(reply.replace("\r\n", "\n"))
        for name, text in zip(parts[::2], parts[1::2]):
            fields = {key.lower(): value.strip() for key, value in reversed(_FIELD.findall(text))}
            with suppress(SkillError):
                skill = Skill(
                    name=re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_")[: limits.MAX_NAME],
                    description=fields.get("description", "")[: limits.MAX_DESCRIPTION],
                    scope=fields.get("scope", "")[: limits.MAX_LINE],
                    tags=tuple(filter(None, map(str.strip, fields.get("tags", "").split(","))))[: limits.MAX_TAGS],
                    body=_FIELD.sub("", text, count=3).strip()[: limits.MAX_BODY_TOKENS * limits.CHARACTERS_PER_TOKEN],
                    speedup=1.0,
                )
                if len(self.drafts) < DRAFTED and all(draft.skill.name != skill.name for draft in self.drafts):
                    self.drafts.append(Draft(skill))

    def judge(self, trial: Turn, turns: Sequence[Turn], baseline: float | None) -> None:
        """The gate: `trial` is a fresh attempt whose writer saw the skill."""
        draft = next((draft for draft in self.drafts if draft.skill.name == trial.question.parent), None)
        own = _timed(turns)
        if draft is None or not (own and baseline):
            return
        draft.speedup = min(own[0].milliseconds, baseline) / trial.milliseconds
        if draft.passed and all(known.body != draft.skill.body for known in self._library.all()):
            card, key = fingerprint(self._brief.device).card, self._brief.region.key
            try:
                self._library.add(replace(draft.skill, speedup=round(draft.speedup, 3), card=card, region_key=key))
            except SkillError as error:
                self.trouble = f"a new skill was not stored: {error}"


def _timed(turns: Sequence[Turn]) -> list[Turn]:
    """The first of these counts as the first turn: against a failure, any skill would pass."""
    return [turn for turn in turns if turn.result and turn.result.timed and turn.question.role != TRIAL]


def _query(region: Region) -> str:
    words = [step.name for step in region.forward.steps] + [dtype_name(spec.dtype) for spec in region.inputs]
    words += ["backward gradient"] if region.gradient else []
    words += ["matmul dot"] if any(word.endswith("mm") for word in words) else []
    return " ".join(dict.fromkeys(words))
