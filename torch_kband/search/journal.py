"""What an unfinished search has paid for, in time or in tokens, so that the next run goes on from there."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1


def amount(value: Any, least: float = 0) -> Any:
    """A number from an event. Raises ValueError where the line is damaged."""
    if type(value) not in (int, float) or not least <= value < 1e15:
        raise ValueError(f"{value!r} is no amount")
    return value


class Journal:
    """One line of JSON for each event. It only saves work, so a line that cannot be read or written is skipped."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._earlier: list[dict[str, Any]] = []
        with suppress(OSError):
            for line in path.read_bytes().splitlines() if path else ():
                with suppress(ValueError, TypeError, KeyError, RecursionError):
                    if (event := json.loads(line))["format"] == FORMAT:
                        self._earlier.append(event)

    def earlier(self, kind: str) -> Iterator[dict[str, Any]]:
        """The events of the runs before this one, oldest first."""
        return (event for event in self._earlier if event.get("kind") == kind)

    def write(self, kind: str, **facts: Any) -> None:
        if self._path:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    # The line break comes first, to end whatever a killed writer left.
                    file.write("\n" + json.dumps({"format": FORMAT, "kind": kind, **facts}))

    @property
    def holds_replies(self) -> bool:
        """Whether an earlier run had an LLM, whose part a search without one does not finish."""
        return any(self.earlier("reply")) or any(self.earlier("usage"))

    def finish(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.unlink()
