"""The LLM proposer: what to ask next, and what to do with each reply. Requests run while the GPU measures."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_kband.kernel.template import MOST_TEXT_CHARACTERS
from torch_kband.measure.protocol import Baseline
from torch_kband.region.graph import PRODUCTS, Region, TensorSpec
from torch_kband.search.attempt import Attempt
from torch_kband.search.bandit import LLM, Policy, Pull
from torch_kband.search.brief import Brief
from torch_kband.search.conversation import Conversation
from torch_kband.search.families import OWN, Family
from torch_kband.search.llm.messages import Answer, Question, Usage
from torch_kband.search.prompts import Prompts
from torch_kband.search.roofline import memory_floor
from torch_kband.search.rounds import GAIN, HOPELESS_LAG, Rounds
from torch_kband.search.signatures import Signatures
from torch_kband.search.skills.learning import SELECT, SUMMARISE, Learner
from torch_kband.search.skills.skill import Skill
from torch_kband.search.strategies import STRATEGIES
from torch_kband.search.techniques.pack import Pack, PackError, pack_for
from torch_kband.search.text import shown, without_thinking
from torch_kband.search.turns import FIRST, REPAIR, RESTATE, REWRITE, TRIAL, WRITING, Refused, Turn, code_in, family_of

MOST_REPAIRS = 2  # in a row, of one kernel
MOST_MISHAPS = 3  # failures of the gate or of kband, after which more replies are not worth paying for
NEAR_FLOOR = 1.2  # times the memory floor; no card streams at its peak rate
_SCORE_GROWTH = 4  # a product this much larger than its operands is a score matrix


@dataclass(frozen=True)
class Consulted:
    usage: Usage
    troubles: tuple[str, ...] = ()
    waiting: int = 0  # prompt files without a reply
    finished: bool = True  # False if the endpoint or the gate failed, so that another run could get further
    ending: str = ""  # why nothing more was asked
    turns: list[dict[str, Any]] = field(default_factory=list)
    skills: dict[str, float | None] = field(default_factory=dict)  # each draft's speed-up at its gate
    baseline_milliseconds: float | None = None  # GPU time of the built-in search's best, else of Inductor


class Consultation:
    def __init__(self, brief: Brief, rounds: Rounds, signatures: Signatures, policy: Policy) -> None:
        self._brief, self._rounds, self._signatures, self._policy = brief, rounds, signatures, policy
        self._turns: list[Turn] = []
        self._pulls: dict[str, Pull] = {}
        self._troubles: list[str | None] = []
        self._inductor = Baseline()
        with rounds.shielded():
            self._inductor = rounds.judge.baseline()
        self._prompts = Prompts(brief, self._pack(), self._inductor, signatures)
        self._learner = Learner(brief, self._prompts)
        self._talk = Conversation(brief, rounds.journal, rounds.deadline)

    def run(self, known: Sequence[Family]) -> Consulted:
        talk, rounds = self._talk, self._rounds
        completed = survived = False
        try:
            with talk.model, rounds.shielded():
                self._converse(known)
                completed, survived = len(rounds.mishaps) < MOST_MISHAPS, talk.model.open and bool(self._turns)
        finally:
            talk.note_usage()
            self._refresh()
            self._score()
        model = talk.model
        answered = survived or model.trouble is None
        if not answered:
            talk.forgive_failures()
        if broken := bool(rounds.mishaps) and not (completed and rounds.best()):
            self._troubles.append(f"the LLM's part of the search ended early: {_described(rounds.mishaps[-1])}")
        return Consulted(
            model.usage,
            tuple(filter(None, [model.trouble, self._learner.trouble, *self._troubles])),
            len(talk.unanswered),
            answered and not broken,
            "the baseline is near the memory floor" if self._is_good_enough() else "the budget allowed no reply",
            [self._facts(turn) for turn in self._turns],
            {draft.skill.name: draft.speedup for draft in self._learner.drafts},
            self._baseline(),
        )

    def _converse(self, known: Sequence[Family]) -> None:
        talk, rounds = self._talk, self._rounds
        for exchange in talk.earlier():
            if time.monotonic() < rounds.deadline or rounds.best() is None:
                self._take(*exchange)
        for family in known:  # only now, so that a reply that is also cached counts as its turn
            with rounds.shielded():
                rounds.adopt(family)
        with rounds.shielded():
            rounds.settle()
        self._ask_all()
        while not self._is_over() and (reply := talk.next_reply()):
            self._take(*reply)
            self._ask_all()
            with rounds.shielded():
                rounds.settle()

    def _is_over(self) -> bool:
        return len(self._rounds.mishaps) >= MOST_MISHAPS or self._is_good_enough()

    def _pack(self) -> Pack | None:
        settings = self._brief.settings
        try:
            return pack_for(self._brief.device, settings.packs) if settings.techniques else None
        except PackError as error:
            self._troubles.append(f"the packs in KBAND_PACKS are not used: {error}")
            return pack_for(self._brief.device)

    def _baseline(self) -> float | None:
        """What the user would have without the LLM."""
        own = self._rounds.best(OWN)
        return min(filter(None, [self._inductor.milliseconds, own.trial.milliseconds if own else None]), default=None)

    def _is_good_enough(self) -> bool:
        best = self._rounds.best()
        if best and not best.timed:
            return True  # the interpreter cannot tell a better kernel
        fastest = min(best.milliseconds if best else math.inf, self._inductor.milliseconds or math.inf)
        return fastest <= NEAR_FLOOR * memory_floor(self._brief.region, self._signatures.peaks)

    def _ask_all(self) -> None:
        self._rounds.progress.status = "asking the LLM"
        self._refresh()
        while self._talk.has_room and not self._is_over() and (question := self._next_question()):
            self._talk.ask(question)

    def _refresh(self) -> None:
        """The built-in proposer goes on tuning what a turn wrote."""
        for turn in self._turns:
            turn.result = turn.result and self._rounds.best(turn.result.candidate.family.name)

    def _next_question(self) -> Question | None:
        talk, learner = self._talk, self._learner
        if learner.chosen is None:
            return None if learner.selection().name in talk.asked else learner.selection()
        summary = learner.summary(self._turns, self._baseline())
        if summary and summary.name not in talk.asked:
            return summary
        for draft in learner.drafts:
            if not self._was_asked(TRIAL, draft.skill.name):
                return Question(TRIAL, draft.skill.name, None, 0, self._fresh_prompt(draft.skill))
        return self._kernel_question(learner.chosen) if self._may_write() else None

    def _may_write(self) -> bool:
        asked = sum(question.role in WRITING and question.role != TRIAL for question in self._talk.asked.values())
        best, since_gain = self._baseline() or math.inf, 0
        for turn in self._turns:
            since_gain = 0 if turn.milliseconds < best * (1 - GAIN) else since_gain + 1
            best = min(best, turn.milliseconds)
        patient = self._brief.settings.thorough or since_gain < self._policy.llm_patience
        return asked < self._policy.llm_rounds and patient

    def _kernel_question(self, skills: list[Skill]) -> Question | None:
        talk, prompts = self._talk, self._prompts
        if failed := next((turn for turn in self._turns if self._deserves_repair(turn)), None):
            return talk.numbered(REPAIR, failed.name, None, prompts.repair(failed))
        if self._brief.unlifted and _has_scores(self._brief.region.forward) and not self._was_asked(RESTATE, None):
            return talk.numbered(RESTATE, None, None, prompts.restate())
        if self._rounds.best() is None:
            return talk.numbered(FIRST, None, None, prompts.first(skills, self._turns))
        if (pull := self._rounds.bandit.pull(LLM)) is None:
            return None
        self._signatures.profile([pull.parent], urgent=True)
        prompt = prompts.rewrite(pull.parent, pull.strategy, skills, self._turns)
        question = talk.numbered(REWRITE, pull.parent.name, pull.strategy, prompt)
        self._pulls[question.name] = pull
        return question

    def _was_asked(self, role: str, parent: str | None) -> bool:
        return any((question.role, question.parent) == (role, parent) for question in self._talk.asked.values())

    def _deserves_repair(self, turn: Turn) -> bool:
        if turn.result or not turn.code or turn.question.role == TRIAL or self._was_asked(REPAIR, turn.name):
            return False
        # A runaway reply would take the whole token budget as a prompt.
        return len(turn.code) <= MOST_TEXT_CHARACTERS and len(self._lineage(turn.question)) <= MOST_REPAIRS

    def _lineage(self, question: Question) -> list[Question]:
        """The question, then the one whose reply it repairs, and so on."""
        lineage = [question]
        for turn in reversed(self._turns):
            if (lineage[-1].role, lineage[-1].parent) == (REPAIR, turn.name):
                lineage.append(turn.question)
        return lineage

    def _fresh_prompt(self, skill: Skill) -> str:
        """The task as the first turn had it, with the skill and with nothing else that was learnt since."""
        if (own := self._rounds.best(OWN)) is None:
            return self._prompts.first([skill], [])
        strategies = (turn.question.strategy for turn in self._turns if turn.question.strategy in STRATEGIES)
        return self._prompts.rewrite(own, next(strategies, None) or "algorithm", [skill], [])

    def _take(self, question: Question, answer: Answer | None) -> None:
        if question.role == SELECT:
            self._learner.select(without_thinking(answer.text) if answer else "")
        elif answer and question.role == SUMMARISE:
            self._learner.draft(without_thinking(answer.text))
        elif answer and question.role in WRITING:
            self._rounds.progress.status = "measuring the LLM's kernel"
            pull = self._pull_behind(question)
            self._turns.append(turn := self._measured(question, answer, pull.parent if pull else None))
            if pull and turn.result:
                self._rounds.bandit.reward(pull, turn.result)
            if question.role == TRIAL:
                self._refresh()
                self._learner.judge(turn, self._turns, self._baseline())

    def _pull_behind(self, question: Question) -> Pull | None:
        origin = self._lineage(question)[-1]
        if origin.name not in self._pulls and origin.strategy in STRATEGIES:  # an earlier run asked it
            parents = (attempt for attempt in self._rounds.history if attempt.timed and attempt.name == origin.parent)
            if parent := next(parents, None):
                self._pulls[origin.name] = self._rounds.bandit.note(LLM, parent, origin.strategy)
        return self._pulls.get(origin.name)

    def _measured(self, question: Question, answer: Answer, parent: Attempt | None) -> Turn:
        code = code_in(without_thinking(answer.text)) or code_in(answer.text)
        cut_off = "the reply was cut off at its length limit, so be briefer: " if answer.truncated else ""
        if not code:
            return Turn(question, fault=f"{cut_off}the reply holds no code")
        try:
            family = family_of(code, question.name, self._brief)
        except Refused as refusal:
            return Turn(question, code, fault=f"{cut_off}{refusal}")
        lag = math.inf if question.role == TRIAL else HOPELESS_LAG  # a skill is judged against a tuned first turn
        with self._rounds.shielded():
            attempt = self._rounds.adopt(family, parent, lag) or self._same_as(family)
            if attempt is None:
                return Turn(question, fault="the same kernel was proposed before")
            return Turn(question, code, attempt if attempt.correct else None, attempt.trial.fault)
        result = self._rounds.best(family.name)  # the mishap may have come only while it was tuned
        return Turn(question, code, result, None if result else _described(self._rounds.mishaps[-1]))

    def _same_as(self, family: Family) -> Attempt | None:
        """What became of this kernel when it was first proposed."""
        kernel = family.build(family.starts()[0])
        same = next((attempt for attempt in self._rounds.history if attempt.candidate.kernel == kernel), None)
        return same and (self._rounds.best(same.candidate.family.name) or same)

    def _speedup(self, turn: Turn) -> float:
        """0 for a failure, and 1 for a correct kernel that the interpreter cannot time."""
        if turn.result and not turn.result.timed:
            return 1.0
        return (self._baseline() or 0.0) / turn.milliseconds

    def _facts(self, turn: Turn) -> dict[str, Any]:
        question, result = turn.question, turn.result
        facts = {"name": question.name, "role": question.role, "strategy": question.strategy, "idea": turn.idea}
        return facts | {"milliseconds": result and result.trial.milliseconds, "fault": turn.fault}

    def _score(self) -> None:
        """Each role's reward, for the export of trajectories."""
        model, drafts = self._talk.model, self._learner.drafts
        for turn in self._turns:
            model.score(turn.question, self._speedup(turn), self._facts(turn))
        for question in self._talk.asked.values():
            if question.role == SELECT and self._turns:
                chosen = [skill.name for skill in self._learner.chosen or ()]
                model.score(question, max(map(self._speedup, self._turns)), {"chosen": chosen})
            elif question.role == SUMMARISE:
                reward = max((draft.speedup or 0.0 for draft in drafts if draft.passed), default=0.0)
                model.score(question, reward, {draft.skill.name: draft.speedup for draft in drafts})


def _described(error: Exception) -> str:
    return shown(f"{type(error).__name__}: {error}")


def _has_scores(region: Region) -> bool:
    def size(spec: TensorSpec) -> int:
        return math.prod(spec.shape)

    return any(
        all(size(step.results[0]) >= _SCORE_GROWTH * size(region.specs[ref.number]) for ref in list(step.refs())[-2:])
        for step in region.steps
        if step.name in PRODUCTS
    )
