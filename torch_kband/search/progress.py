"""Tells the user on stderr why compiling takes a while."""

import importlib.util
import sys
import time
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text


class Progress:
    """A live line on a terminal or in a notebook. Elsewhere, one plain line at the start and one at the end."""

    def __init__(self, label: str, budget_seconds: float) -> None:
        self.trials = 0
        self.best_milliseconds: float | None = None
        self.status = "searching"
        self._label = "".join(character if character.isprintable() else " " for character in label)
        self._budget_seconds = budget_seconds
        self._began = time.monotonic()
        self._live: Live | None = None

    def __enter__(self) -> "Progress":
        console = Console(stderr=True)
        # In a notebook, Rich redraws through ipywidgets.
        if importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_interactive:
            self._live = Live(
                console=console,
                get_renderable=lambda: Text(self._line()),
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)
        else:
            say(f"kband: {self._label}: searching for up to {self._budget_seconds:g} s")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            self.status = "stopped"
        if self._live:
            self._live.stop()
        else:
            say(self._line())

    def _line(self) -> str:
        best = "" if self.best_milliseconds is None else f", best {self.best_milliseconds:.4g} ms"
        trials = f"{self.trials} trial{'' if self.trials == 1 else 's'}"
        return f"kband: {self._label}: {self.status} ({time.monotonic() - self._began:.0f} s, {trials}{best})"


def say(line: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError, ValueError):  # a closed stderr must not cost the search
            print(line, file=sys.stderr, flush=True)
