"""Reading a response whose every part may be missing or of the wrong type."""

import math
import time
from email.utils import parsedate_to_datetime
from typing import Any

from torch_kband.search.llm.budget import Reservation
from torch_kband.search.llm.messages import Answer, Usage, estimate_tokens
from torch_kband.search.llm.transport import Response

_GATEWAY_TIMEOUTS = (504, 524)


def answer_in(response: Response) -> Answer | None:
    """None unless it is a chat completion. The text may be empty where reasoning used up the output limit."""
    choice = _at(response.json(), "choices", 0)
    content = _at(choice, "message", "content")
    if isinstance(content, list):
        content = "".join(text for part in content if isinstance(text := _at(part, "text"), str))
    text = content.encode(errors="replace").decode() if isinstance(content, str) else ""
    truncated = _at(choice, "finish_reason") == "length"
    return Answer(text.replace("\r\n", "\n"), truncated) if text.strip() or truncated else None


def usage_of(response: Response, answer: Answer | None, reservation: Reservation) -> Usage:
    """As reported, else an estimate of what may be billed."""
    if response.status in _GATEWAY_TIMEOUTS:  # the model behind the gateway may have run to its end
        return reservation.worst_case
    if response.status >= 500:
        return Usage(1, reservation.prompt_tokens, estimated=True)
    if response.status >= 300:
        return Usage(1)
    reported = _at(response.json(), "usage")
    prompt, reply, total = (_count(_at(reported, f"{part}_tokens")) for part in ("prompt", "completion", "total"))
    if prompt and total:
        reply = max(reply, total - prompt)  # some endpoints count reasoning in the total alone
    if answer is not None and answer.truncated:
        guess = reservation.reply_tokens
    else:
        guess = min(reservation.reply_tokens, estimate_tokens(response.text))
    return Usage(1, prompt or reservation.prompt_tokens, reply or guess, estimated=not (prompt and reply))


def complaint_in(response: Response) -> str:
    data = response.json()
    for path in (("error", "message"), (0, "error", "message"), ("error",), ("message",), ("detail",)):
        if isinstance(message := _at(data, *path), str):
            return message
    return response.text


def retry_after(response: Response) -> float:
    """The seconds that the endpoint asks to be left alone, or 0."""
    value = response.headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return seconds if 0 < seconds < math.inf else 0.0


def _at(data: Any, *path: str | int) -> Any:
    for step in path:
        try:
            data = data[step]
        except (LookupError, TypeError):
            return None
    return data


def _count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 10**9 else 0
