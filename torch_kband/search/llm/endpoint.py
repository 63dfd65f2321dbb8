"""A prompt's way to its answer: reserve, send, adapt, retry, give up. Runs on one event loop."""

import asyncio
import math
import time
from typing import Any

from torch_kband.search.llm import replies
from torch_kband.search.llm.address import Address
from torch_kband.search.llm.budget import Budget, Reservation
from torch_kband.search.llm.dialect import Dialect
from torch_kband.search.llm.messages import Answer, Usage, estimate_tokens
from torch_kband.search.llm.transport import NoResponse, Response, Transport

REQUEST_SECONDS = 600.0
BACKOFF_SECONDS = 0.5  # doubles with each retry
MAX_TRIES = 3
MAX_RATE_LIMITED_TRIES = 7
MAX_ADAPTATIONS = 12
MAX_FAILED_IN_A_ROW = 3
POLL_SECONDS = 0.05
CHAT_TEMPLATE_TOKENS = 48

_KEY_HINT = "check KBAND_LLM_API_KEY"
_NAME_HINT = "check KBAND_LLM_MODEL and KBAND_LLM_BASE_URL, which usually ends in /v1"
_HOPELESS = {401: _KEY_HINT, 402: "check the account", 403: _KEY_HINT, 404: _NAME_HINT, 405: _NAME_HINT}


class Endpoint:
    def __init__(self, model: str, address: Address, budget: Budget, deadline: float, concurrency: int) -> None:
        self._model, self._address, self._budget, self._deadline = model, address, budget, deadline
        self._slots = asyncio.Semaphore(concurrency)
        self._transport: Transport | None = None
        self._dialect = Dialect()
        self._quiet_until = 0.0
        self._prompt_scale = 1.0  # the most by which the endpoint's count of a prompt has exceeded the estimate
        self._failed_in_a_row = 0
        self._last_fault: str | None = None
        self.answers = 0
        self.given_up = False
        self.trouble: str | None = None

    async def complete(self, prompt: str) -> tuple[Answer, Usage] | None:
        async with self._slots:
            return await self._with_retries(prompt.encode(errors="replace").decode())

    async def close(self) -> None:
        if self._transport is not None:
            await self._transport.close()

    def fail(self, what: str, give_up: bool = False) -> None:
        """A question goes unanswered."""
        if not self.given_up:
            self._failed_in_a_row += 1
            self.trouble = f"the LLM endpoint at {self._address.origin} {what}"
            self.given_up = give_up or self._failed_in_a_row >= MAX_FAILED_IN_A_ROW

    def out_of_time(self) -> None:
        """The search ends with a question open, which is normal unless nothing was ever answered."""
        if not self.answers and self.trouble is None:
            self.fail(self._last_fault or "gave no answer before the search ended; KBAND_BUDGET_SECONDS allows longer")

    async def _with_retries(self, prompt: str) -> tuple[Answer, Usage] | None:
        estimate = estimate_tokens(prompt) + CHAT_TEMPLATE_TOKENS
        answers_before, tries, adaptations = self.answers, 0, 0
        lowered: int | None = None
        while reservation := await self._reserve(estimate, lowered):
            body = self._dialect.body(self._model, prompt, reservation.reply_tokens)
            status, pause = 0, 0.0
            try:
                response = await self._send(body, reservation)
            except NoResponse as error:
                self._budget.settle(reservation, reservation.worst_case if error.reached else Usage(1))
                fault = str(error)
            else:
                status, pause = response.status, replies.retry_after(response)
                answer = replies.answer_in(response) if status < 300 else None
                usage = self._budget.settle(reservation, replies.usage_of(response, answer, reservation))
                if answer is not None:
                    self._succeed(usage.prompt_tokens / estimate if not usage.estimated else 1.0, lowered)
                    return Answer(self._address.hide(answer.text), answer.truncated), usage
                fault = self._describe(response)
                if hint := _why_hopeless(response):
                    self.fail(f"{fault}; {hint}", give_up=True)
                    return None
                if 400 <= status < 500 and status not in (408, 409, 429):
                    complaint, sent = replies.complaint_in(response), reservation.reply_tokens
                    limit = self._dialect.adapt(complaint, body, reservation.prompt_tokens, sent)
                    adaptations += 1
                    if limit is None or adaptations > MAX_ADAPTATIONS:
                        self.fail(fault)
                        return None
                    lowered = limit if limit < sent else lowered
                    continue

            self._last_fault, tries = fault, tries + 1
            if tries >= (MAX_RATE_LIMITED_TRIES if status == 429 else MAX_TRIES):
                self.fail(f"{fault}, {tries} times", give_up=self.answers == answers_before)
                return None
            if time.monotonic() + pause > self._deadline:
                self.fail(f"{fault}; the wait of {pause:.0f} s would pass the time budget", give_up=True)
                return None
            # Shared, since a struggling endpoint is not helped by the other questions either.
            wait = max(pause, BACKOFF_SECONDS * 2 ** (tries - 1))
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        if tries and self._last_fault:
            self.fail(self._last_fault)
        return None

    async def _reserve(self, estimate: int, lowered: int | None) -> Reservation | None:
        if self._transport is None:  # before reserving, since importing openai takes a while
            self._transport = Transport(self._address)
        while not (self.given_up or self._budget.is_spent):
            if time.monotonic() >= self._deadline:
                self.out_of_time()
                return None
            if time.monotonic() >= self._quiet_until:
                prompt_tokens = math.ceil(estimate * self._prompt_scale)
                if reservation := self._budget.reserve(prompt_tokens, lowered or self._dialect.limit(prompt_tokens)):
                    return reservation
            await asyncio.sleep(POLL_SECONDS)
        return None

    async def _send(self, body: dict[str, Any], reservation: Reservation) -> Response:
        assert self._transport is not None
        try:
            return await asyncio.wait_for(self._transport.post(body), REQUEST_SECONDS)
        except asyncio.TimeoutError:
            raise NoResponse(f"gave no answer in {REQUEST_SECONDS:g} s", reached=True) from None
        except asyncio.CancelledError:
            self._budget.settle(reservation, reservation.worst_case)
            raise

    def _succeed(self, prompt_scale: float, lowered: int | None) -> None:
        self.answers += 1
        self._failed_in_a_row = 0
        self._prompt_scale = max(self._prompt_scale, min(prompt_scale, 3.0))  # a token is at least a byte
        if lowered is not None:
            self._dialect.accepted(lowered)

    def _describe(self, response: Response) -> str:
        words = self._address.quote(replies.complaint_in(response))
        what = "sent no chat completion" if response.status < 300 else f"answered HTTP {response.status}"
        return f"{what} ({words})" if words else what


def _why_hopeless(response: Response) -> str | None:
    if 300 <= response.status < 400:
        return "redirects are not followed, so set KBAND_LLM_BASE_URL to the final address"
    if response.status == 429 and "insufficient_quota" in response.text:
        return _HOPELESS[402]
    return _HOPELESS.get(response.status)
