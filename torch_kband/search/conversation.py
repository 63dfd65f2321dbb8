"""The questions of one search: which are open, which are new, and the replies that earlier runs received."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count

from torch_kband.search.brief import Brief
from torch_kband.search.journal import Journal, amount
from torch_kband.search.llm.messages import Answer, Question, Usage
from torch_kband.search.llm.model import Model

Exchange = tuple[Question, Answer | None]


class Conversation:
    def __init__(self, brief: Brief, journal: Journal, deadline: float) -> None:
        self._settings, self._journal, self._deadline = brief.settings, journal, deadline
        self._paid = self._spent()  # up to the last reply
        self.model = Model(brief.settings, brief.region.key, deadline, brief.share, self._paid)
        self.asked: dict[str, Question] = {}  # by name, in this run or an earlier one
        self.unanswered: list[Question] = []  # prompt files, each of which holds a place until somebody answers it
        self._in_flight: dict[Future[Answer | None], Question] = {}

    @property
    def has_room(self) -> bool:
        return self.model.open and len(self.open_questions) < self._settings.llm_concurrency

    @property
    def open_questions(self) -> list[Question]:
        return [*self._in_flight.values(), *self.unanswered]

    def earlier(self) -> Iterator[Exchange]:
        """Replies hold whole kernels, so they are worth trying whatever the timings make the bandit choose today."""
        recorded = self.model.recorded()
        self.asked |= {question.name: question for question, _ in recorded}
        for event in self._journal.earlier("reply"):
            try:
                question, answer = Question(**event["question"]), Answer(str(event["text"]), event["truncated"], True)
                is_new = self.asked.setdefault(question.name, question) is question
            except (KeyError, TypeError, AttributeError):
                continue
            if is_new:
                yield question, answer
        for question, answer_on_file in recorded:
            if answer_on_file is not None:
                yield question, self.model.ask(question).result()
            elif self._settings.llm_model is None:
                self.unanswered.append(question)
            else:
                self.ask(question)

    def numbered(self, role: str, parent: str | None, strategy: str | None, prompt: str) -> Question:
        questions = (Question(role, parent, strategy, attempt, prompt) for attempt in count())
        return next(question for question in questions if question.name not in self.asked)

    def ask(self, question: Question) -> None:
        self.asked[question.name] = question
        future = self.model.ask(question)
        if future.done() and future.result() is None and self._settings.llm_model is None:
            self.unanswered.append(question)
        else:
            self._in_flight[future] = question
            future.add_done_callback(lambda done: self._keep(question, done.result()))

    def next_reply(self) -> Exchange | None:
        """Waits for it. None once nothing is in flight, or the time is up."""
        while self._in_flight:
            if done := next((future for future in self._in_flight if future.done()), None):
                return self._in_flight.pop(done), done.result()
            if (seconds := self._deadline - time.monotonic()) <= 0:
                break
            wait(self._in_flight, min(seconds, 60.0), FIRST_COMPLETED)
        return None

    def note_usage(self) -> None:
        self._journal.write("usage", usage=asdict(self.model.usage))

    def forgive_failures(self) -> None:
        """Failed requests count as their worst case, which would leave the next run nothing to ask with."""
        self._journal.write("usage", usage=asdict(self._paid))

    def _keep(self, question: Question, answer: Answer | None) -> None:
        """On the client's thread, so that a reply survives even if the process ends before it is measured."""
        if answer is not None and not answer.replayed:
            if self._settings.llm_exchanges is None:
                about = asdict(replace(question, prompt=""))
                self._journal.write("reply", question=about, text=answer.text, truncated=answer.truncated)
            self._paid = self.model.usage
            self.note_usage()

    def _spent(self) -> Usage:
        spent = Usage()
        for event in self._journal.earlier("usage"):
            with suppress(KeyError, TypeError, ValueError):
                usage = Usage(**event["usage"])
                for number in (usage.requests, usage.prompt_tokens, usage.reply_tokens):
                    amount(number)
                spent = replace(usage, dollars=None if usage.dollars is None else amount(usage.dollars))
        # Replaying a folder counts its tokens again.
        return Usage(dollars=spent.dollars) if self._settings.llm_exchanges else spent
