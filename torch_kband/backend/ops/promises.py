"""What kband's own twins promise beyond their test. A user's twin promises nothing."""

from dataclasses import dataclass
from typing import Any, TypeVar

_Twin = TypeVar("_Twin")
_ATTRIBUTE = "_kband_promise"


@dataclass(frozen=True)
class Promise:
    """It decorates a twin."""

    # If it passes at one length, it holds at all. Only for a function of its arguments alone.
    any_length: bool = False
    # It relies on how these tensors of a module go together, so its test does not draw them anew.
    real: tuple[str, ...] = ()

    def __call__(self, twin: _Twin) -> _Twin:
        setattr(twin, _ATTRIBUTE, self)
        return twin


def promise_of(twin: Any) -> Promise:
    return getattr(twin, _ATTRIBUTE, Promise())
