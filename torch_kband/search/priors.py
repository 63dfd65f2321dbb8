"""What each strategy is expected to earn before a search has tried it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_kband.search.attempt import Attempt

# The built-in proposer has swept tiles, warps and stages already, so an LLM earns most by changing the work itself.
_LLM = {"algorithm": 0.3, "fusion": 0.15, "reordering": 0.15}


class Priors:
    def __init__(self, path: Path | None = None) -> None:
        self._path = path

    def reward(self, proposer: str, parent: Attempt, strategy: str) -> float | None:
        return _LLM.get(strategy) if proposer == "llm" else None

    def learn(self, pulls: Sequence[Any]) -> None:
        pass
