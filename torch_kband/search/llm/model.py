"""The LLM as one region's search sees it: an endpoint, a folder of exchanges, or both."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any

from torch_kband.search.llm.address import OPENAI_URL, Address
from torch_kband.search.llm.background import Background
from torch_kband.search.llm.budget import Budget
from torch_kband.search.llm.endpoint import Endpoint
from torch_kband.search.llm.exchanges import ExchangeError, Exchanges, region_folder
from torch_kband.search.llm.messages import Answer, Question, Usage, estimate_tokens
from torch_kband.settings import Settings

_NOTHING = Usage()


class Model:
    """A context manager. Leaving it resolves the open questions to None and makes `usage` final, without waiting.

    `deadline` is on `time.monotonic`. `share` scales the token and money budgets, and `spent` is what an interrupted
    run of the same search used of them.
    """

    def __init__(
        self, settings: Settings, region_key: str, deadline: float, share: float = 1.0, spent: Usage = _NOTHING
    ) -> None:
        self._settings, self._deadline = settings, deadline
        self._address = Address.of(settings)
        self._budget = Budget(settings, share, spent)
        self._exchanges: Exchanges | None = None
        self._endpoint: Endpoint | None = None
        self._background: Background | None = None
        self._open_questions: set[Future[Answer | None]] = set()
        self._file_trouble: str | None = None
        self._closed = False
        self._lock = threading.RLock()
        if settings.llm_exchanges is not None:
            folder = region_folder(settings.llm_exchanges, region_key)
            self._exchanges = Exchanges(folder, region_key, self._address.hide)
        if settings.llm_model is not None:
            self._endpoint = Endpoint(
                settings.llm_model, self._address, self._budget, deadline, settings.llm_concurrency
            )

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            unanswered = list(self._open_questions)
        if self._endpoint is not None and unanswered and error_type is None:
            self._endpoint.out_of_time()
        self._budget.close()
        if self._background is not None:
            self._background.stop()
        for future in unanswered:
            self._resolve(future, None)

    @property
    def open(self) -> bool:
        """Whether a new question could still be answered."""
        given_up = self._endpoint is not None and self._endpoint.given_up
        over = self._closed or self._budget.is_spent or time.monotonic() >= self._deadline
        return self._settings.uses_llm and not (given_up or over)

    @property
    def usage(self) -> Usage:
        return self._budget.usage

    @property
    def trouble(self) -> str | None:
        return (self._endpoint.trouble if self._endpoint else None) or self._file_trouble

    @property
    def waiting(self) -> int:
        """The region's prompt files that await a reply, from this run or an earlier one."""
        return self._exchanges.waiting() if self._exchanges else 0

    def ask(self, question: Question) -> Future[Answer | None]:
        """Returns at once. A reply on file is replayed even when the model is no longer `open`."""
        future: Future[Answer | None] = Future()
        answer = None
        with self._lock, self._noting_file_trouble():
            if not self._closed:
                answer = self._replay(question)
                if answer is None and self._endpoint is None and self._exchanges is not None:
                    self._exchanges.pose(question)
                elif answer is None and self._endpoint is not None and self.open:
                    self._start(self._endpoint, question, future)
                    return future
        future.set_result(answer)
        return future

    def recorded(self) -> list[tuple[Question, Answer | None]]:
        """The region's exchanges in the order asked. It costs nothing: `ask` is what counts a replay."""
        if self._exchanges is None:
            return []
        exchanges, problems = self._exchanges.all()
        self._file_trouble = self._file_trouble or next(iter(problems), None)
        return [(exchange.question, exchange.answer) for exchange in exchanges]

    def score(self, question: Question, reward: float, facts: Mapping[str, Any]) -> None:
        if self._exchanges is not None:
            with self._noting_file_trouble():
                self._exchanges.score(question, reward, facts)

    def _replay(self, question: Question) -> Answer | None:
        if self._exchanges is None or (answer := self._exchanges.answer(question.name)) is None:
            return None
        with self._noting_file_trouble():
            self._exchanges.note(question)
        self._budget.add_replay(Usage(1, estimate_tokens(question.prompt), estimate_tokens(answer.text), None, True))
        return answer

    def _start(self, endpoint: Endpoint, question: Question, future: Future[Answer | None]) -> None:
        if self._address.url.startswith(OPENAI_URL) and self._address.authorization is None:
            hint = "set KBAND_LLM_API_KEY, or KBAND_LLM_BASE_URL for another endpoint"
            endpoint.fail(f"needs a key; {hint}", give_up=True)
            future.set_result(None)
            return
        order = self._exchanges.next_order() if self._exchanges else 0
        self._background = self._background or Background(endpoint.close)
        self._open_questions.add(future)
        self._background.start(self._fetch(endpoint, question, order, future))

    async def _fetch(self, endpoint: Endpoint, question: Question, order: int, future: Future[Answer | None]) -> None:
        answer = None
        try:
            seconds = self._deadline - time.monotonic()
            result = await asyncio.wait_for(
                endpoint.complete(question.prompt), None if math.isinf(seconds) else seconds
            )
            if result is not None:
                answer, usage = result
                if self._exchanges is not None and answer.text.strip():
                    with self._noting_file_trouble():
                        self._exchanges.keep(question, order, answer, self._settings.llm_model, usage)
        except asyncio.TimeoutError:
            endpoint.out_of_time()
        except Exception as error:
            endpoint.fail(f"cannot be used ({self._address.quote(f'{type(error).__name__}: {error}')})", give_up=True)
        finally:
            self._resolve(future, answer)

    def _resolve(self, future: Future[Answer | None], answer: Answer | None) -> None:
        with self._lock:
            self._open_questions.discard(future)
        with contextlib.suppress(InvalidStateError):  # cancelled by the caller, or resolved on leaving
            future.set_result(answer)

    @contextlib.contextmanager
    def _noting_file_trouble(self) -> Iterator[None]:
        try:
            yield
        except ExchangeError as error:
            self._file_trouble = self._file_trouble or str(error)
