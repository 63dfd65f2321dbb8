"""What each strategy is expected to earn before a search has tried it, carried over from earlier searches."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch_kband.files import read_text, write_text
from torch_kband.search.attempt import Attempt

if TYPE_CHECKING:
    from torch_kband.search.bandit import Pull

FORMAT = 1
UNKNOWN_REWARD = 0.05
MOST_WEIGHT = 4  # of all earlier searches together, against 1 for the starting value
_MOST_BYTES = 1 << 20

# The built-in proposer has swept tiles, warps and stages already, so an LLM earns most by changing the work itself.
_LLM = {"algorithm": 0.3, "fusion": 0.15, "reordering": 0.15}
# Mean rewards on the development tables of `benchmarks/ablation`.
_BUILT_IN = {
    "streamed": {
        "tiling": 0.005,
        "pipeline": 0.003,
        "access layout": 0.003,
        "vectorization": 0.001,
        "reordering": 0.001,
        "fusion": 0.001,
    },
    "chunked": {"pipeline": 0.008, "fusion": 0.006, "tiling": 0.002, "vectorization": 0.001},
}

Learnt = dict[str, tuple[float, int]]  # a mean reward and its weight


class Priors:
    """The file only saves trials, so one that cannot be read or written is passed over."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._learnt = self._read() or {}

    def reward(self, proposer: str, parent: Attempt, strategy: str) -> float | None:
        """None where nothing is known."""
        start = (_LLM if proposer == "llm" else _BUILT_IN.get(parent.candidate.lowering, {})).get(strategy)
        mean, weight = self._learnt.get(_key(proposer, parent, strategy), (0.0, 0))
        return ((start or UNKNOWN_REWARD) + weight * mean) / (1 + weight) if weight else start

    def learn(self, pulls: Sequence["Pull"]) -> None:
        """Take in one search. It counts once however long it was, and older searches fade."""
        rewards = defaultdict(list)
        for pull in pulls:
            if pull.teaches:
                rewards[_key(pull.proposer, pull.parent, pull.strategy)].append(pull.reward)
        stored = self._read()  # other processes may have learnt meanwhile
        self._learnt |= stored or {}
        for key, seen in rewards.items():
            mean, weight = self._learnt.get(key, (0.0, 0))
            weight = min(weight + 1, MOST_WEIGHT)
            self._learnt[key] = (mean + (fmean(seen) - mean) / weight, weight)
        if self._path and rewards and stored is not None:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_text(self._path, json.dumps({"format": FORMAT, "arms": self._learnt}, indent=1))

    def _read(self) -> Learnt | None:
        """None for the file of a newer release, which is left as it is."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            data = json.loads(read_text(self._path, _MOST_BYTES)) if self._path else {}
            if data["format"] > FORMAT:
                return None
            if data["format"] == FORMAT:
                return {key: (entry[0], entry[1]) for key, entry in data["arms"].items() if _is_sound(entry)}
        return {}


def _key(proposer: str, parent: Attempt, strategy: str) -> str:
    return f"{proposer}/{parent.candidate.lowering}/{strategy}"


def _is_sound(entry: Any) -> bool:
    match entry:
        case [float() | int() as mean, int() as weight]:
            return 0 <= mean <= 1 and 0 < weight <= MOST_WEIGHT
    return False
