"""Which request parameters an endpoint accepts, learnt from its refusals."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_kband.search.llm.budget import MIN_REPLY_TOKENS

MAX_REPLY_TOKENS = 16_384
# In this order, since servers that don't know the second ignore it, while those that don't take the first say so.
_LIMITS = ("max_tokens", "max_completion_tokens")
_TOO_LONG = re.compile(
    r"context.(length|size|window|limit)|too (large|long|big|many tokens)|at most|less than|valid range|exceed"
    r"|maximum|<=|\d > \d"
)
_CONTEXT = re.compile(r"(?:context.(?:length|size|window)(?: is| of|:)?|\+ \S+ must be <=) (?:only )?\(?(\d{3,9})")
_BOUND = re.compile(r"(?:at most|<=|>|less than|equal to|limit(?: is| of)?|\[1,) `?(\d{3,9})")


@dataclass
class Dialect:
    refused: set[str] = field(default_factory=set)
    reply_tokens: int = MAX_REPLY_TOKENS
    context_tokens: int | None = None

    def body(self, model: str, prompt: str, limit: int) -> dict[str, Any]:
        body: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        if "temperature" not in self.refused:
            body["temperature"] = 1
        if accepted := [name for name in _LIMITS if name not in self.refused]:
            body[accepted[0]] = limit
        return body

    def limit(self, prompt_tokens: int) -> int:
        if self.context_tokens is None:
            return self.reply_tokens
        # The prompt's size is an estimate, so the endpoint decides whether it fits at all.
        return max(MIN_REPLY_TOKENS, min(self.reply_tokens, self.context_tokens - prompt_tokens))

    def adapt(self, complaint: str, body: Mapping[str, Any], prompt_tokens: int, limit: int) -> int | None:
        """The output limit with which to ask again, or None if no change would help."""
        complaint = complaint.lower()
        sent = [name for name in _LIMITS if name in body]
        if sent and _TOO_LONG.search(complaint) and re.search("token|context", complaint):
            if context := _CONTEXT.search(complaint):
                self.context_tokens = int(context[1])
                smaller = self.limit(prompt_tokens)
            else:
                smaller = int(bound[1]) if (bound := _BOUND.search(complaint)) else limit
            smaller = smaller if smaller < limit else limit // 2
            return smaller if smaller >= MIN_REPLY_TOKENS else None
        # A complaint names the parameter at fault first, and may go on to suggest another.
        blamed = [name for name in (*sent, "temperature") if name in body and name in complaint]
        if not blamed:
            return None
        self.refused.add(min(blamed, key=complaint.index))
        return limit

    def accepted(self, limit: int) -> None:
        """Remember a lowered limit only once it has worked: a prompt that is too long fails under every limit."""
        if self.context_tokens is None:
            self.reply_tokens = min(self.reply_tokens, limit)
