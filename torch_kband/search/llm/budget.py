"""Token and money budgets. A request reserves its worst case before it is sent."""

import math
import threading
from dataclasses import dataclass, replace

from torch_kband.search.llm.messages import Usage
from torch_kband.settings import Settings

MIN_REPLY_TOKENS = 128  # a request with less room than this is not worth its prompt


@dataclass(frozen=True, eq=False)
class Reservation:
    prompt_tokens: int
    reply_tokens: int

    @property
    def worst_case(self) -> Usage:
        return Usage(1, self.prompt_tokens, self.reply_tokens, estimated=True)


class Budget:
    """Safe across threads."""

    def __init__(self, settings: Settings, share: float, spent: Usage) -> None:
        self._tokens = settings.budget_tokens * share
        self._dollars = math.inf if settings.budget_dollars is None else settings.budget_dollars * share
        self._prices = settings.llm_prices
        self._held: set[Reservation] = set()
        self._refused = False
        self._lock = threading.Lock()
        self.usage = spent + self._priced(Usage())

    @property
    def is_spent(self) -> bool:
        return self._refused or self._room(self.usage, 0) < MIN_REPLY_TOKENS

    def reserve(self, prompt_tokens: int, reply_tokens: int) -> Reservation | None:
        """None means that the budget is spent, or else that requests in flight hold it and the caller should wait."""
        with self._lock:
            if self._refused:
                return None
            committed = sum((self._priced(held.worst_case) for held in self._held), self.usage)
            room = self._room(committed, prompt_tokens)
            # Replies are mostly far shorter than their limit, so waiting beats a limit that would cut this one off.
            if room < reply_tokens and self._held:
                return None
            if room < MIN_REPLY_TOKENS:
                self._refused = True
                return None
            reservation = Reservation(prompt_tokens, int(min(room, reply_tokens)))
            self._held.add(reservation)
            return reservation

    def settle(self, reservation: Reservation, usage: Usage) -> Usage:
        """Replace the reservation by what the request used, which is returned with its price."""
        priced = self._priced(usage)
        with self._lock:
            if reservation in self._held:
                self._held.remove(reservation)
                self.usage += priced
        return priced

    def add_replay(self, usage: Usage) -> None:
        with self._lock:
            self.usage += replace(usage, dollars=None)

    def close(self) -> None:
        """Requests in flight are dropped, but may be billed."""
        with self._lock:
            self.usage = sum((self._priced(held.worst_case) for held in self._held), self.usage)
            self._held.clear()
            self._refused = True

    def _priced(self, usage: Usage) -> Usage:
        if self._prices is None:
            return usage
        prompt_price, reply_price = self._prices
        return replace(usage, dollars=(usage.prompt_tokens * prompt_price + usage.reply_tokens * reply_price) / 1e6)

    def _room(self, used: Usage, prompt_tokens: int) -> float:
        """The reply tokens that both budgets still allow after such a prompt."""
        prompt_price, reply_price = self._prices or (0.0, 0.0)
        microdollars = (self._dollars - (used.dollars or 0.0)) * 1e6 - prompt_tokens * prompt_price
        if microdollars < 0:
            return 0
        affordable = microdollars / reply_price if reply_price else math.inf
        return min(self._tokens - used.tokens - prompt_tokens, affordable)
