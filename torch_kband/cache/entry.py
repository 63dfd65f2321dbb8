"""The result of one search, and which compiles it settles."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch_kband.cache.fingerprint import installed_version
from torch_kband.kernel.plan import Kernel
from torch_kband.settings import Settings

Options = Mapping[str, Any] | Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Loss:
    kind: Literal["gate", "slower", "llm"]
    text: str


def current_release() -> str:
    return installed_version("torch-kband")


@dataclass(frozen=True)
class Entry:
    kernel: Kernel | None  # None if the search lost
    schedule: dict[str, Any] | None = None
    lowering: str | None = None
    loss: Loss | None = None
    error: float | None = None
    milliseconds: float | None = None
    baseline_milliseconds: float | None = None
    baseline: str | None = None
    inductor_options: Options = ()  # what the baseline was compiled with; kept as plain JSON data
    budget_seconds: float = 0.0
    thorough: bool = False
    trials: int = 0
    release: str = field(default_factory=current_release)
    gpu_milliseconds: float | None = None
    text: str | None = None  # what an LLM or a person wrote, if the kernel comes from that
    llm: str | None = None  # identifies the LLM that the search consulted to the end
    budget_tokens: int = 0
    consulted: dict[str, Any] | None = None  # the LLM's part, as the report gives it
    budget_dollars: float | None = None  # None for no limit
    withdrawn: bool = False  # its kernel failed or lost in a later search, so only its text is still of use
    sized: dict[str, Any] | None = None  # for a family of regions: a `SizedKernel`, whose first kernel is `kernel`
    subject: dict[str, str] | None = None  # the region in words: its line, and the parts of its key
    searched_on: dict[str, Any] | None = None  # the fingerprint of its search, if it was verified again under another
    search: dict[str, Any] | None = None  # its trials and arms, only to be shown: a `search.summary.Summary`

    def __post_init__(self) -> None:
        if (self.kernel is None) == (self.loss is None):
            raise ValueError("an entry holds either a kernel or a loss")
        object.__setattr__(self, "inductor_options", _plain(self.inductor_options))

    @property
    def time(self) -> float | None:
        """What entries are compared by."""
        return self.gpu_milliseconds or self.milliseconds

    def answers(self, settings: Settings, inductor_options: Options = (), llm: str | None = None) -> bool:
        """Whether a compile with these settings and this LLM should use this result instead of searching."""
        if not settings.search:
            return True
        if llm is not None:
            if llm != self.llm or settings.budget_tokens > self.budget_tokens:
                return False
            if settings.budget_seconds > self.budget_seconds or _limit(settings) > _limit(self):
                return False
        return self.settles(settings.budget_seconds, settings.thorough, inductor_options)

    def settles(self, budget_seconds: float, thorough: bool, inductor_options: Options) -> bool:
        """Whether such a search and race would be no harder than the ones behind this entry."""
        raced, asked = dict(self.inductor_options), _plain(inductor_options)
        if self.loss is not None and self.release != current_release():
            return False  # this release may derive a better kernel
        if self.loss is None and self.thorough and asked.items() <= raced.items():
            # It beat a baseline that was tuned at least as much.
            return not thorough or self.budget_seconds >= budget_seconds
        same_race = raced == asked or (self.loss is not None and self.loss.kind == "gate")
        return same_race and self.thorough >= thorough and self.budget_seconds >= budget_seconds


def _limit(owner: Settings | Entry) -> float:
    return math.inf if owner.budget_dollars is None else owner.budget_dollars


def _plain(options: Options) -> dict[str, Any]:
    return json.loads(json.dumps(dict(options), default=_stand_in, skipkeys=True))


def _stand_in(value: Any) -> Any:
    """What is stored for an option that JSON cannot hold, such as a custom pass. It is equal in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if " at 0x" not in repr(value):
        return repr(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"
